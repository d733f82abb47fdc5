"""What a run folder says about its model. docs/format.md specifies it."""

import json
from pathlib import Path
from typing import Any

from kdcache.errors import KdcacheError, reason
from kdcache.models.model import Architecture
from kdcache.specs import Preprocessing, Spec, TaskName

RUN_FORMAT = 1
RUN_FILE = "run.json"
MAX_RUN_FILE_BYTES = 64 << 20


class RunInfo(Spec):
    format: int = RUN_FORMAT
    task: TaskName
    architecture: Architecture
    preprocessing: Preprocessing
    classes: tuple[str, ...]  # the name of each logit; empty if the model has none
    cache: str | None = None
    teacher: dict[str, Any] | None = None  # its size, latency and score, copied from the cache
    finished: bool = False

    @property
    def kind(self) -> Any:
        return {"segmentation": "segmenter", "detection": "detector"}.get(self.task, "classifier")


def is_run(path: Path) -> bool:
    return (path / RUN_FILE).is_file()


def read_run(folder: Path) -> RunInfo:
    path = folder / RUN_FILE
    if not is_run(folder):
        raise KdcacheError(f"There is no run at {folder}: it has no {RUN_FILE}. Check the path.")
    if path.stat().st_size > MAX_RUN_FILE_BYTES:
        raise KdcacheError(f"{path} is over the limit of {MAX_RUN_FILE_BYTES:,} bytes.")
    try:
        body = json.loads(path.read_bytes())
        if body["format"] > RUN_FORMAT:
            raise KdcacheError(
                f"{path} has format version {body['format']}, and this kdcache reads up to "
                f"{RUN_FORMAT}. Upgrade kdcache."
            )
        return RunInfo.model_validate(body)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise KdcacheError(
            f"{path} is damaged ({reason(error)}). Restore it from a copy."
        ) from None
