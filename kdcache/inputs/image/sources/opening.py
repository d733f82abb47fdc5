"""From a DATA argument to a source."""

import os
from pathlib import Path
from typing import Any

from kdcache import usercode
from kdcache.errors import KdcacheError
from kdcache.inputs.image.sources.annotated import open_annotated
from kdcache.inputs.image.sources.csv_list import CsvSource
from kdcache.inputs.image.sources.datasets import DEMO_PARTS, KNOWN, ArraySource, DatasetSource
from kdcache.inputs.image.sources.folder import FolderSource
from kdcache.inputs.source import Source
from kdcache.reading import LabelKind, Reading

CODE_KINDS = ("factory", "object")


def open_source(
    data: Any, labels: LabelKind = "class", reading: Reading | None = None, run_code: bool = True
) -> Source:
    """`run_code` is False for a location that a cache or a run names, and the user did not."""
    if isinstance(data, Source):
        return data
    if not isinstance(data, str | os.PathLike):
        return DatasetSource(data, "object", f"the {type(data).__name__} object")
    spec = os.fspath(data)
    path = Path(spec).expanduser().resolve()
    kind, colon, folder = spec.partition(":")
    if labels in ("masks", "boxes"):
        return open_annotated(path, labels)
    if path.is_dir():
        return FolderSource(path)
    if path.is_file():
        return CsvSource(path)
    if kind == "demo" and folder in DEMO_PARTS:
        return ArraySource(kind, folder)
    if colon and kind in KNOWN:
        # torchvision unpickles CIFAR files, but only after it has checked their published MD5.
        return ArraySource(kind, str(Path(folder).expanduser().resolve()))
    if run_code and usercode.names_code(spec):
        return DatasetSource(usercode.call(usercode.load_function(spec), spec), "factory", spec)
    raise KdcacheError(
        f"There is no data at {spec}. Give --data a folder of images, a CSV file, file.py:factory "
        f"or one of {', '.join(f'{name}:DIR' for name in KNOWN)}."
    )


def open_held_out(data: Any, labels: LabelKind, reading: Reading | None = None) -> Source:
    """The validation split of data that has one, or else all of it."""
    source = open_source(data, labels, reading)
    return source.validation() or source
