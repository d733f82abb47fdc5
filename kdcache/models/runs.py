"""What a run folder says about its model. docs/format.md specifies it."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from kdcache.errors import KdcacheError, reason
from kdcache.models.model import Architecture
from kdcache.reading import LabelKind, Reading
from kdcache.specs import AnyPreprocessing, ModelKind, Place, Spec
from kdcache.upgrade import upgrade_run

RUN_FORMAT = 2
RUN_FILE = "run.json"
MAX_RUN_FILE_BYTES = 64 << 20


class RunInfo(Spec):
    format: int = RUN_FORMAT
    task: str
    kind: ModelKind
    labels: LabelKind
    architecture: Architecture
    preprocessing: AnyPreprocessing
    reading: Reading = Field(default_factory=Reading)
    classes: tuple[str, ...]  # the name of each logit; empty if the model has none
    label_map: dict[str, int] = Field(default_factory=dict)  # the logit of each label trained on
    cache: Place | None = None
    data: Place | None = None
    val: Place | None = None
    teacher: dict[str, Any] | None = None  # its size, latency and scores, copied from the cache
    finished: bool = False


def is_run(path: Path) -> bool:
    """Other tools write a run.json too."""
    try:
        if (path / RUN_FILE).stat().st_size > MAX_RUN_FILE_BYTES:
            return False
        body = json.loads((path / RUN_FILE).read_bytes())
        return bool(body.keys() >= {"format", "task", "architecture", "preprocessing"})
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def parse_run(body: dict[str, Any]) -> RunInfo:
    """From run.json, or from the copy of it in a weights file."""
    if body["format"] > RUN_FORMAT:
        raise KdcacheError(
            f"The run has format version {body['format']}, and this kdcache reads up to "
            f"{RUN_FORMAT}. Upgrade kdcache."
        )
    return RunInfo.model_validate(upgrade_run(body) if body["format"] == 1 else body)


def read_run(folder: Path) -> RunInfo:
    path = folder / RUN_FILE
    if not path.is_file():
        raise KdcacheError(f"There is no run at {folder}: it has no {RUN_FILE}. Check the path.")
    if path.stat().st_size > MAX_RUN_FILE_BYTES:
        raise KdcacheError(f"{path} is over the limit of {MAX_RUN_FILE_BYTES:,} bytes.")
    try:
        return parse_run(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise KdcacheError(
            f"{path} is damaged, or is another tool's ({reason(error)}). Check the path, or "
            "restore it from a copy."
        ) from None
