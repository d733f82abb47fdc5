"""What an exported file says about itself, so that it can be used without its run."""

import json
from collections.abc import Mapping

from pydantic import BaseModel, Field, Json

from kdcache.errors import KdcacheError, reason
from kdcache.models.runs import RunInfo
from kdcache.reading import FULL_RANGE, LabelKind, Reading
from kdcache.specs import AnyPreprocessing, Preprocessing


class ExportNotes(BaseModel):
    task: str
    classes: Json[list[str]]
    preprocessing: Json[AnyPreprocessing]
    labels: LabelKind | None = None
    label_map: Json[dict[str, int]] = Field(default_factory=dict)
    reading: Json[Reading] = Field(default_factory=Reading)


def write_notes(info: RunInfo, outputs: Mapping[str, str]) -> dict[str, str]:
    """`outputs` says in words what each output holds."""
    notes = {
        "task": info.task,
        "labels": info.labels,
        "classes": json.dumps(info.classes),
        "label_map": json.dumps(info.label_map),
        "reading": info.reading.model_dump_json(),
        "preprocessing": info.preprocessing.model_dump_json(),
        "outputs": json.dumps(dict(outputs)),
    }
    decoding = {
        "filter_to_shrink": "bicubic",
        "filter_to_enlarge": "bilinear",
        "exif_orientation": "applied",
        "background": "white",
        "range_of_16_bits": info.reading.pixel_range or FULL_RANGE,
    }
    takes_images = isinstance(info.preprocessing, Preprocessing)
    return notes | ({"decoding": json.dumps(decoding)} if takes_images else {})


def read_notes(metadata: Mapping[str, str], origin: object) -> ExportNotes | None:
    """None for a file that kdcache did not write."""
    if not metadata.keys() >= {"task", "classes", "preprocessing"}:
        return None
    try:
        return ExportNotes.model_validate(metadata)
    except ValueError as error:
        raise KdcacheError(
            f"The metadata of {origin} is damaged ({reason(error)}). Export it again."
        ) from None
