"""Images that come from Python: well-known data sets, and the user's own Dataset."""

import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from kdcache.errors import KdcacheError, reason
from kdcache.inputs.image.decoding import Array, UnreadableError, to_8_bit
from kdcache.inputs.source import Listing, Source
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


class ArraySource(Source):
    """A data set that is held in memory, with a training and a test split."""

    def __init__(self, kind: str, folder: str, split: str = "train") -> None:
        self.kind, self._folder, self._split = kind, folder, split
        self.location = f"{kind}:{folder}"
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

    def validation(self) -> "ArraySource | None":
        return ArraySource(self.kind, self._folder, "test") if self._split == "train" else None


class DatasetSource(Source):
    """A map-style Dataset of images, or of (image, label) pairs."""

    # A user's Dataset may hold a file handle that two threads must not share.
    _lock = threading.Lock()

    def __init__(self, dataset: Any, kind: str, location: str) -> None:
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise KdcacheError(f"{location} is not a Dataset: it needs __getitem__ and __len__.")
        self.kind, self.location, self._dataset = kind, location, dataset

    def _list(self) -> Listing:
        count = len(self._dataset)
        for index in range(_REPEATED_READS if count else 0):
            if not np.array_equal(self._item(index % count)[0], self._item(index % count)[0]):
                raise KdcacheError(
                    f"{self} gives different pixels each time that index {index % count} is read. "
                    "Remove its random transforms: --augment makes the views."
                )
        keys = [str(index) for index in range(count)]
        labels = [self._item(index)[1] for index in range(count)]
        if any(isinstance(label, str) for label in labels):
            return Listing.from_names(keys, labels, numbered=True)
        numbers = np.array([UNLABELLED if n is None else n for n in labels], np.int64).clip(-1)
        needed = int(numbers.max(initial=-1)) + 1
        inner = getattr(self._dataset, "dataset", self._dataset)  # a Subset hides the names
        classes = [str(name) for name in getattr(inner, "classes", [])]
        if len(classes) < needed:
            classes = [str(number) for number in range(needed)]
        return Listing(keys, numbers, classes if needed else [])

    def read(self, key: str) -> Array:
        if not key.isdecimal() or int(key) >= len(self._dataset):
            raise UnreadableError("is missing")
        return self._item(int(key))[0]

    def _item(self, index: int) -> tuple[Array, Any]:
        try:
            with self._lock:
                item = self._dataset[index]
            if isinstance(item, dict):
                item = (item["image" if "image" in item else "img"], item.get("label"))
            image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
            if label is not None and not isinstance(label, str):
                label = int(label)
            return _pixels(image), label
        except Exception as error:  # the user's code can raise anything
            problem = str(error) if isinstance(error, UnreadableError) else f"gave {reason(error)}"
            raise KdcacheError(f"Index {index} of {self} {problem}.") from error


def _pixels(image: Any) -> Array:
    if isinstance(image, Image.Image):
        image = to_8_bit(image)
    pixels = image.numpy(force=True) if isinstance(image, torch.Tensor) else np.asarray(image)
    image_is_3d = pixels.ndim == 3
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    expects_channels_first = isinstance(image, torch.Tensor) or pixels.shape[-1] not in (1, 3)
    if image_is_3d and expects_channels_first and len(pixels) in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise UnreadableError(f"has shape {pixels.shape}, not that of a grey or RGB image")
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "f" or not 0 <= pixels.min() <= pixels.max() <= 1:
        raise UnreadableError(
            "has values outside [0, 1]. Return PIL images, uint8 pixels or floats in [0, 1], and "
            "leave normalisation to --normalize"
        )
    return np.asarray((pixels * 255).round(), np.uint8)
