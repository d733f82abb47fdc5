"""From a DATA argument to the reader of its format."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kdcache import usercode
from kdcache.errors import KdcacheError, some
from kdcache.inputs import splits, tables
from kdcache.inputs.image.sources import yolo
from kdcache.inputs.image.sources.coco import ROBOFLOW_FILE, CocoSource
from kdcache.inputs.image.sources.datasets import DEMO_PARTS, KNOWN, ArraySource, DatasetSource
from kdcache.inputs.image.sources.files import (
    child,
    entries,
    find_files,
    find_images,
    find_splits,
    image_folders,
    is_image,
    stem,
)
from kdcache.inputs.image.sources.folder import FolderSource
from kdcache.inputs.image.sources.lists import ListSource
from kdcache.inputs.image.sources.masks import MaskSource
from kdcache.inputs.image.sources.parquet import ParquetSource
from kdcache.inputs.image.sources.voc import VocSource
from kdcache.inputs.source import Request, Source, split_location
from kdcache.inputs.table_labels import is_label_heading
from kdcache.reading import LabelKind, Reading

_FOLDER_LISTS = ("metadata.csv", "metadata.jsonl", "_classes.csv")
_UNPACK = "Unpack it, and give the folder"
_WRAP = "Give a Dataset that reads it, as file.py:factory"
_NOT_READ = {
    (".zip",): ("a zip archive", _UNPACK),
    (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"): ("a tar archive", _UNPACK),
    (".7z", ".rar"): ("an archive", _UNPACK),
    (".gz", ".bz2", ".xz", ".zst"): ("a compressed file", "Decompress it, and give the result"),
    (".xlsx", ".xls", ".ods"): ("a workbook", "Save the sheet as 'CSV UTF-8', and give that"),
    (".npy", ".npz", ".h5", ".hdf5", ".pt", ".pkl"): ("a file of arrays", _WRAP),
    (".tfrecord", ".tfrecords", ".arrow", ".mdb"): ("a file of records", _WRAP),
}
_PLACED = {
    "masks": "a folder that holds images/ and masks/",
    "boxes": "a Pascal VOC folder, a COCO JSON file or a YOLO data.yaml",
}


def open_source(
    data: Any, labels: LabelKind = "class", reading: Reading | None = None, run_code: bool = True
) -> Source:
    """`run_code` is False for a location that a cache or a run names, and the user did not."""
    if isinstance(data, Source):
        return data
    is_named = isinstance(data, str | os.PathLike)
    spec, split = (
        split_location(os.fspath(data)) if is_named else (f"the {type(data).__name__} object", None)
    )
    request = Request(
        spec, labels, reading or Reading(), split, open=partial(open_source, run_code=False)
    )
    if is_named and (path := _absolute(spec)).exists():
        return _open_path(replace(request, place=str(path)), path)
    if labels in _PLACED:
        raise KdcacheError(f"There are no {labels} at {spec}. Give {_PLACED[labels]}.")
    if not is_named:
        return DatasetSource(request, data, "object")
    kind, colon, folder = spec.partition(":")
    if (kind == "demo" and folder in DEMO_PARTS) or (colon and kind in KNOWN):
        if labels != "class":
            raise KdcacheError(f"{spec} has one class for each image. Leave out --task.")
        # torchvision unpickles CIFAR files, but only after it has checked their published MD5.
        place = spec if kind == "demo" else f"{kind}:{_absolute(folder)}"
        return ArraySource(replace(request, place=place))
    if run_code and usercode.names_code(spec):
        splits.refuse_split(request)
        return DatasetSource(request, usercode.call(usercode.load_function(spec), spec), "factory")
    raise KdcacheError(
        f"There is no data at {spec}. Give --data a folder of images, a CSV file, file.py:factory "
        f"or one of {', '.join(f'{name}:DIR' for name in KNOWN)}."
    )


def open_held_out(data: Any, labels: LabelKind, reading: Reading | None = None) -> Source:
    """The validation split of data that has one, or else all of it."""
    source = open_source(data, labels, reading)
    if not (locations := source.held_out_locations()):
        return source
    try:
        held_out = source.validation()
    except splits.NoTrainingSplitError:
        return open_source(locations[0], labels, reading, run_code=False)
    if held_out is None:
        raise KdcacheError(
            f"There are no labels to score against in {some(locations)}. Give labelled images."
        )
    return held_out


def _absolute(path: str) -> Path:
    try:
        return Path(path).expanduser().resolve()
    except (RuntimeError, OSError, ValueError) as error:
        raise KdcacheError(f"{path!r} is not a usable path ({error}).") from None


def _open_path(request: Request, path: Path) -> Source:
    if not path.is_dir():
        _refuse_unread(path)
        return _open_file(request, path)
    if not any(find_images(path)):
        if request.labels not in _PLACED and (files := list(find_files(path, tables.PARQUET))):
            return ParquetSource(request, path, files)
        for entry in entries(path):
            _refuse_unread(Path(entry.path))
    if not request.reading.format_1 and (described := _open_described(request, path)):
        return described
    train, held_out = find_splits(path, request.reading)
    request = replace(request, held_out=[str(folder.resolve()) for folder in held_out])
    if (
        not request.reading.format_1
        and train != path
        and (described := _open_described(request, train))
    ):
        return described
    if request.labels == "masks":
        return MaskSource(request, train)
    if request.labels == "boxes":
        _refuse_other_annotations(train)
        return VocSource(request, train)
    return FolderSource(request, train)


def _open_file(request: Request, path: Path) -> Source:
    suffix = path.suffix.lower()
    if request.labels == "boxes":
        if suffix in (".yaml", ".yml"):
            return yolo.YoloSource(request, path)
        if suffix != ".txt":
            return CocoSource(request, path)
        if path.parent.parent.name.lower() == "imagesets":
            return VocSource(request, path.parents[2], path)
        raise KdcacheError(
            f"{path} is not a list in a VOC folder's ImageSets/Main. For YOLO's boxes, write a "
            f"data.yaml beside it with 'train: {path.name}' and 'names: [cat, dog]', and give that."
        )
    if request.labels == "masks":
        raise KdcacheError(f"{path} is a file. For masks, give {_PLACED['masks']}.")
    if suffix in (".yaml", ".yml", ".json"):
        raise KdcacheError(
            f"{path} is not a list of images. If it describes boxes, pass --task detection. "
            "Otherwise save it as CSV, or as JSON Lines with the extension .jsonl."
        )
    if is_image(path.name):
        raise KdcacheError(f"{path} is one image. Give a folder of images, or a list of them.")
    if suffix in tables.PARQUET and tables.has_bytes(path):
        return ParquetSource(request, path.parent, [path.name])
    return ListSource(request, path)


def _open_described(request: Request, folder: Path) -> Source | None:
    """The reader for a file in the folder that describes its images."""
    if request.labels == "boxes":
        if file := child(folder, "data.yaml", "data.yml", "dataset.yaml"):
            return yolo.YoloSource(request, file)
        return _open_coco_folder(request, folder)
    if request.labels == "masks" or not (file := child(folder, *_FOLDER_LISTS)):
        return None
    source = ListSource(request, file)
    is_sorted = request.labels == "class" and len(image_folders(folder)) > 1
    if (
        is_sorted
        and not request.reading.label_column
        and not any(map(is_label_heading, source.table.header))
    ):
        return None  # notes on images that class folders label
    return source


def _open_coco_folder(request: Request, folder: Path) -> Source | None:
    if file := child(folder, ROBOFLOW_FILE, "annotations.json"):
        return CocoSource(request, file)
    notes = child(folder, "annotations")
    names = [entry.name for entry in entries(notes)] if notes and notes.is_dir() else []
    names = [name for name in names if name.startswith("instances_") and name.endswith(".json")]
    training = names if len(names) == 1 else list(filter(splits.is_training, names))
    if not notes or len(training) != 1:
        return None
    held_out = [str(notes / name) for name in splits.held_out_names(set(names) - {*training})]
    return CocoSource(replace(request, held_out=held_out or request.held_out), notes / training[0])


def _refuse_unread(path: Path) -> None:
    for endings, (what, advice) in _NOT_READ.items():
        if path.name.lower().endswith(endings):
            raise KdcacheError(f"{path} is {what}, which kdcache does not read. {advice}.")


def _refuse_other_annotations(folder: Path) -> None:
    """Boxes that were passed over would leave the images unlabelled without a word."""
    if any(find_files(folder, (".xml",))):
        return
    if file := next(find_files(folder, (".json",)), None):
        raise KdcacheError(
            f"If {folder / file} holds COCO boxes, give that file. Otherwise move it out."
        )
    names = {Path(name).stem for name in find_images(folder)}
    if any(stem(Path(file).name) in names for file in find_files(folder, (".txt",))):
        raise KdcacheError(
            f"{folder} looks like YOLO data. Give its data.yaml, or write one, with lines such as "
            f"{yolo.EXAMPLE}."
        )
