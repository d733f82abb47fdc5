"""Images that come from Python: well-known data sets, and the user's own Dataset."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kdcache.errors import KdcacheError, reason
from kdcache.inputs import spelling, splits
from kdcache.inputs.image.decoding import as_pillow, to_pixels
from kdcache.inputs.image.sources.base import ImageSource
from kdcache.inputs.source import Array, Listing, Request, UnreadableError
from kdcache.specs import UNLABELLED, PresetName

KNOWN: dict[str, tuple[str, PresetName]] = {
    "mnist": ("MNIST", "shift"),
    "fashion-mnist": ("FashionMNIST", "shift-flip"),
    "cifar10": ("CIFAR10", "shift-flip"),
    "cifar100": ("CIFAR100", "shift-flip"),
}
DEMO_FILE = Path(__file__).parent / "demo" / "fashion-mnist.npz"
DEMO_PARTS = {"all": 4500, "few": 1000}  # demo:PART has this many of the training images
_REPEATED_READS = 32
_SPLITS = ("train", "test")


class ArraySource(ImageSource):
    """A data set that is held in memory, with a training and a test split."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        kind, _, self._folder = request.place.partition(":")
        self.kind, self._split = kind, splits.chosen_names(request, _SPLITS)[0]
        self.default_augment = KNOWN[kind][1] if kind in KNOWN else "shift"

    @cached_property
    def _content(self) -> tuple[Array, Array, list[str]]:
        if self.kind == "demo":
            with np.load(DEMO_FILE) as archive:
                images, labels = archive[f"{self._split}_images"], archive[f"{self._split}_labels"]
                kept = slice(DEMO_PARTS[self._folder] if self._split == "train" else None)
                return images[kept, ..., None], labels[kept], archive["classes"].tolist()
        import torchvision

        dataset_class = getattr(torchvision.datasets, KNOWN[self.kind][0])
        try:
            dataset = dataset_class(self._folder, train=self._split == "train")
        except (RuntimeError, OSError) as error:
            name = dataset_class.__name__
            raise KdcacheError(
                f"No {name} under {self._folder}. Check the path, or download it: python -c "
                f"\"import torchvision; torchvision.datasets.{name}('{self._folder}', "
                'download=True)"'
            ) from error
        images = np.asarray(dataset.data)
        classes = [name.split(" - ")[0] for name in dataset.classes]  # MNIST has "0 - zero"
        return images.reshape(*images.shape[:3], -1), np.asarray(dataset.targets), classes

    def _list(self) -> Listing:
        images, labels, classes = self._content
        return Listing([str(i) for i in range(len(images))], labels.astype(np.int64), classes)

    def read(self, key: str) -> Array:
        try:
            return self._content[0][int(key)]  # type: ignore[no-any-return]
        except (IndexError, ValueError):
            raise UnreadableError("is missing") from None

    def held_out_locations(self) -> Sequence[str]:
        return splits.held_out_locations(self.request, _SPLITS)


class DatasetSource(ImageSource):
    """A map-style Dataset of images, or of (image, label) pairs."""

    numbers_are_meant = True
    # A user's Dataset may hold a file handle that two threads must not share.
    _lock = threading.Lock()

    def __init__(self, request: Request, dataset: Any, kind: str) -> None:
        super().__init__(request)
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise KdcacheError(f"{self} is not a Dataset: it needs __getitem__ and __len__.")
        self.kind, self._dataset = kind, dataset

    def _list(self) -> Listing:
        count = len(self._dataset)
        for index in range(_REPEATED_READS if count else 0):
            if not np.array_equal(self._pixels(index % count), self._pixels(index % count)):
                raise KdcacheError(
                    f"{self} gives different pixels each time that index {index % count} is read. "
                    "Remove its random transforms: --augment makes the views."
                )
        keys = [str(index) for index in range(count)]
        labels = [self._item(index)[1] for index in range(count)]
        inner = getattr(self._dataset, "dataset", self._dataset)  # a Subset hides the names
        classes = [str(name) for name in getattr(inner, "classes", [])]
        if all(label is None for label in labels):
            return Listing.unlabelled(keys, self.request.labels)
        if self.request.labels != "class":
            values = self._values(labels)
            if len(classes) != values.shape[1]:
                classes = [str(number) for number in range(values.shape[1])]
            return Listing.from_values(keys, values, classes)
        if any(isinstance(label, str) for label in labels):
            written = ["" if label is None else str(label) for label in labels]
            names = spelling.class_names(written, self.reading, self._where)
            return Listing.from_names(keys, names, numbered=True)
        numbers = self._class_numbers(labels)
        needed = int(numbers.max(initial=-1)) + 1
        if len(classes) < needed:
            classes = [str(number) for number in range(needed)]
        return Listing(keys, numbers, classes if needed else [])

    def _where(self, index: int) -> str:
        return f"Index {index} of {self}"

    def _vectors(self, labels: list[Any]) -> Array:
        """A row of numbers for each label, NaN where it is None."""
        rows: dict[int, Array] = {}
        width = 0
        for index, label in enumerate(labels):
            if label is not None:
                try:
                    row = np.asarray(label.tolist() if hasattr(label, "tolist") else label, float)
                except (TypeError, ValueError):
                    raise KdcacheError(
                        f"{self._where(index)} has the label {label!r:.60}. Return numbers."
                    ) from None
                rows[index], width = row.ravel(), width or row.size
                if row.size != width or not width or np.isinf(row).any():
                    raise KdcacheError(
                        f"{self._where(index)} has the label {label!r:.60}. Return as many finite "
                        "numbers for every image."
                    )
        values = np.full((len(labels), width), np.nan)
        values[list(rows)] = list(rows.values())
        return values

    def _values(self, labels: list[Any]) -> Array:
        values = self._vectors(labels)
        is_odd = ~(np.isnan(values) | (values == 0) | (values == 1)).all(axis=1)
        if self.request.labels == "classes" and is_odd.any():
            raise KdcacheError(
                f"{self._where(int(is_odd.argmax()))} has the label {values[is_odd][0].tolist()}. "
                "For --task multi-label, return a vector with a 0 or a 1 for each class."
            )
        return values

    def _class_numbers(self, labels: list[Any]) -> Array:
        values = np.nan_to_num(self._vectors(labels), nan=UNLABELLED)
        if values.shape[1] > 1 or (values % 1 != 0).any():
            raise KdcacheError(
                f"The labels of {self} are not one whole number each. Pass --task regression for "
                "measurements, or --task multi-label for vectors of 0s and 1s."
            )
        return values[:, 0].astype(np.int64).clip(UNLABELLED)

    def read(self, key: str) -> Array:
        if not key.isdecimal() or int(key) >= len(self._dataset):
            raise UnreadableError("is missing")
        return self._pixels(int(key))

    def _original(self, key: str) -> Image.Image | None:
        return as_pillow(self._item(int(key))[0])

    def _pixels(self, index: int) -> Array:
        image, _ = self._item(index)
        try:
            with self._lock:  # a Pillow image may not have been read yet
                return to_pixels(image, self.reading.pixel_range)
        except Exception as error:
            problem = str(error) if isinstance(error, UnreadableError) else f"gave {reason(error)}"
            raise KdcacheError(f"{self._where(index)} {problem}.") from error

    def _item(self, index: int) -> tuple[Any, Any]:
        try:
            with self._lock:
                item = self._dataset[index]
            if isinstance(item, dict):
                item = (item["image" if "image" in item else "img"], item.get("label"))
        except Exception as error:  # the user's code can raise anything
            raise KdcacheError(f"{self._where(index)} gave {reason(error)}.") from error
        image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
        return image, label
