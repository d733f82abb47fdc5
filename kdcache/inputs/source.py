"""What every kind of data provides."""

import os
import stat
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from kdcache.config import read_text
from kdcache.errors import KdcacheError
from kdcache.progress import say
from kdcache.reading import LabelKind, Reading
from kdcache.specs import UNLABELLED, Location, PresetName

MAX_FILE_BYTES = 512 << 20
CODE_KINDS = ("factory", "object")  # of sources that only the user may name again
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b\u200e\u200f\u2060"))

Array = NDArray[Any]
Content = bytes | Array  # a sample as it is stored, or already decoded


class UnreadableError(Exception):
    """Why one sample cannot be used. Whoever catches it adds the sample's name."""


def are_worth_threads(sizes: Array) -> bool:
    """Decoding small samples is mostly Python, so threads would only fight over the GIL."""
    return bool(sizes.prod(axis=1).mean() >= 96 * 96)


def content_hash(content: Content) -> int:
    """A signed 64-bit digest."""
    if isinstance(content, bytes):
        value = xxhash.xxh3_64_intdigest(content)
    else:
        value = xxhash.xxh3_64_intdigest(content.tobytes(), seed=content.shape[0])
    return value - (value >> 63 << 64)


def tidy(name: str) -> str:
    """Without the differences that cannot be seen: kinds of space, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", name).translate(_INVISIBLE).split())


def read_names(path: Location) -> list[str]:
    """One name a line. Blank lines do not count."""
    return [name for line in read_text(path).splitlines() if (name := tidy(line))]


def split_location(location: str) -> tuple[str, str | None]:
    """The two parts of PATH#SPLIT. A path that exists is whole, whatever its name holds."""
    path, mark, split = location.rpartition("#")
    is_whole = not mark or "/" in split or os.path.exists(os.path.expanduser(location))  # noqa: PTH110, PTH111
    return (location, None) if is_whole else (path, split)


@dataclass(frozen=True)
class Listing:
    keys: list[str]
    # An index into `classes` where a sample has one class, and 0 for any other target.
    labels: Array  # UNLABELLED where it has none
    classes: list[str]
    values: Array | None = None  # several classes, or numbers: (samples, classes), NaN if unknown

    @staticmethod
    def from_names(keys: list[str], names: Sequence[str | None], numbered: bool) -> "Listing":
        classes = sort_classes({name for name in names if name}, numbered)
        position = {name: number for number, name in enumerate(classes)}
        labels = [position[name] if name else UNLABELLED for name in names]
        return Listing(keys, np.array(labels, np.int64), classes)

    @staticmethod
    def from_values(keys: list[str], values: Array, classes: list[str]) -> "Listing":
        labels = np.where(np.isnan(values).all(axis=1), UNLABELLED, 0)
        return Listing(keys, labels, classes, values.astype(np.float32))

    @staticmethod
    def from_presence(keys: list[str], present: Sequence[bool], classes: list[str]) -> "Listing":
        return Listing(keys, np.where(present, 0, UNLABELLED), classes)

    @staticmethod
    def unlabelled(keys: list[str], kind: LabelKind) -> "Listing":
        values = np.zeros((len(keys), 0), np.float32) if kind in ("classes", "numbers") else None
        return Listing(keys, np.full(len(keys), UNLABELLED), [], values)

    @property
    def has_targets(self) -> bool:
        return bool((self.labels != UNLABELLED).any())


def sort_classes(names: set[str], numbered: bool) -> list[str]:
    """As torchvision's ImageFolder sorts them, or by value if `numbered`."""
    classes = sorted(names)
    return sorted(classes, key=int) if numbered and all(map(str.isdecimal, classes)) else classes


@dataclass(frozen=True)
class Request:
    """What a source was asked to be."""

    place: str
    labels: LabelKind
    reading: Reading
    split: str | None = None
    held_out: Sequence[str] = ()  # the locations of splits that lie beside this one
    open: "Callable[[str, LabelKind, Reading], Source] | None" = None  # opens another split


class Source(ABC):
    """Samples by key. Opening one is cheap: nothing is listed until `listing` is used."""

    kind: str
    unit = "samples"
    default_augment: PresetName = "crop"
    # Whether reading is worth threads: true of files, whose decoders release the GIL.
    threaded = False
    # Whether forked processes may read it: it keeps no open handle, and loads nothing large.
    forkable = False
    # Whether classes named 0, 1, ... are a model's output numbers, and not mere names.
    numbers_are_meant = False
    labels_are_in_keys = False
    truncated = 0  # how many of its samples are too long for the model, and are cut

    def __init__(self, request: Request) -> None:
        self.request, self.reading = request, request.reading
        self.location = request.place + (f"#{request.split}" if request.split else "")

    def __str__(self) -> str:
        return self.location

    @property
    def is_always_embedded(self) -> bool:
        """An object cannot be named again later, so a cache keeps its samples."""
        return self.kind == "object"

    @cached_property
    def listing(self) -> Listing:
        return self._list()

    @abstractmethod
    def _list(self) -> Listing: ...

    @abstractmethod
    def read(self, key: str) -> Content:
        """Raises UnreadableError."""

    @abstractmethod
    def measure(self, content: Content) -> tuple[int, int, int]:
        """Height, width and channels. Raises UnreadableError."""

    def check(self, key: str, size: tuple[int, int]) -> None:  # noqa: B027
        """Raise UnreadableError unless the annotations suit a sample of this height and width."""

    def check_together(self) -> None:  # noqa: B027
        """Raise KdcacheError for a fault that no one sample shows. All have been measured."""

    def settled(self) -> Reading:
        """`reading`, with what the data itself showed filled in."""
        return self.reading

    def name_of(self, key: str) -> str:
        return f"sample {key} of {self}"

    def annotations(self, key: str, size: tuple[int, int]) -> dict[str, Array]:
        """A sample's mask or boxes on a canvas of `size`. Every sample gives the same shapes."""
        return {}

    def annotation_hashes(self, keys: Sequence[str]) -> Array:
        """Digests that change when the annotations do, or what they mean."""
        return np.zeros(len(keys), np.int64)

    def held_out_locations(self) -> Sequence[str]:
        """The splits that the data sets aside, the best one for validation first."""
        return self.request.held_out

    def validation(self) -> "Source | None":
        """The first split that the data sets aside and that has labels."""
        for location in self.held_out_locations():
            assert self.request.open
            source = self.request.open(location, self.request.labels, self.settled())
            if self._is_scored_by(source.listing):
                return source
            say(f"{source} has no labels to score against, so it is not used for validation.")
        return None

    def _is_scored_by(self, held_out: Listing) -> bool:
        return held_out.has_targets

    def no_targets_error(self, why: str) -> KdcacheError:
        return KdcacheError(f"{self} has nothing to learn from or score against: {why}.")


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
