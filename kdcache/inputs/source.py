"""What every kind of data provides."""

import stat
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from kdcache.inputs.image.decoding import MAX_FILE_BYTES, Array, Content, UnreadableError
from kdcache.specs import UNLABELLED, PresetName


@dataclass(frozen=True)
class Listing:
    keys: list[str]
    labels: Array  # an index into `classes`, or UNLABELLED
    classes: list[str]

    @staticmethod
    def from_names(keys: list[str], names: Sequence[str | None], numbered: bool) -> "Listing":
        """Classes are sorted as torchvision's ImageFolder sorts them, or by value if `numbered`."""
        clean = {name: unicodedata.normalize("NFC", name) for name in set(names) if name}
        classes = sorted(set(clean.values()))
        if numbered and all(name.isdecimal() for name in classes):
            classes.sort(key=int)
        position = {name: number for number, name in enumerate(classes)}
        labels = [position[clean[name]] if name else UNLABELLED for name in names]
        return Listing(keys, np.array(labels, np.int64), classes)


class Source(ABC):
    """Images by key. Opening one is cheap: nothing is listed until `listing` is used."""

    kind: str
    location: str
    default_augment: PresetName = "crop"
    # Whether reading is worth threads: true of files, whose decoders release the GIL.
    threaded = False

    def __str__(self) -> str:
        return self.location

    @cached_property
    def listing(self) -> Listing:
        return self._list()

    @abstractmethod
    def _list(self) -> Listing: ...

    @abstractmethod
    def read(self, key: str) -> Content:
        """Raises UnreadableError."""

    def name_of(self, key: str) -> str:
        return f"image {key} of {self}"

    def labels_of(self, keys: list[str]) -> list[str | None] | None:
        """The current class of each image, unless its key already says it."""
        listing = self.listing
        names = [*listing.classes, None]  # UNLABELLED indexes the last
        current = dict(zip(listing.keys, listing.labels.tolist(), strict=True))
        return [names[current.get(key, UNLABELLED)] for key in keys]

    def annotations(self, key: str, size: tuple[int, int]) -> dict[str, Array]:
        """A sample's mask or boxes on a canvas of `size`. Every sample gives the same shapes."""
        return {}

    def validation(self) -> "Source | None":
        """The split that the data itself sets aside for validation."""
        return None


class FileSource(Source):
    """Keys are paths from `root`."""

    threaded = True
    root: Path

    def name_of(self, key: str) -> str:
        return str(self.root / key)

    def read(self, key: str) -> bytes:
        return read_file(self.root / key)


def read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableError(f"is over the limit of {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except FileNotFoundError:
        raise UnreadableError("is missing") from None
    except OSError as error:
        raise UnreadableError(f"cannot be read ({error.strerror})") from None
