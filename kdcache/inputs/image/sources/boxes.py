"""What every format of boxes shares. Class 0 is the background, as in torchvision's detectors."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from kdcache.errors import KdcacheError
from kdcache.inputs.image.sources.placed import TURNS, PlacedSource
from kdcache.inputs.source import Array, Listing, UnreadableError, content_hash
from kdcache.progress import say
from kdcache.specs import BOXES, IGNORED_BOXES, UNLABELLED

BACKGROUND = "__background__"
# The last column of a row. Those of crowd and difficult objects are the ones in IGNORED_BOXES.
_ROLES = {"object": -1.0, "difficult": 0.0, "crowd": 1.0}


class Box(NamedTuple):
    edges: Sequence[float]  # left, top, right and bottom
    name: str
    role: Literal["object", "difficult", "crowd"] = "object"


class Annotation(NamedTuple):
    boxes: list[Box]
    # The height and width that the edges are measured in. None is the image's own.
    size: tuple[float, float] | None


@dataclass(frozen=True)
class _Boxes:
    rows: dict[str, Array | None]  # edges, class and role; None for an unlabelled image
    sizes: dict[str, tuple[float, float] | None]
    classes: list[str]
    most: int  # of the objects in an image
    most_ignored: int


class BoxSource(PlacedSource):
    # The share of images that the format itself lets have no file, to say that they are empty.
    _may_lack_files = 0.0

    @abstractmethod
    def _parse(self) -> tuple[dict[str, Annotation | None], list[str]]:
        """Each image's annotation, or None where there is no file of it, and the class names."""

    @cached_property
    def _boxes(self) -> _Boxes:
        parsed, names = self._parse()
        missing = self._meaning_of_missing(parsed)
        number = {name: position for position, name in enumerate(names, 1)}
        rows: dict[str, Array | None] = dict.fromkeys(parsed)
        sizes, dropped, counts = {}, 0, [(0, 0)]
        for key, given in parsed.items():
            if (annotation := given or missing) is None:
                continue
            found = [(*box.edges, number[box.name], _ROLES[box.role]) for box in annotation.boxes]
            table = np.array(found, np.float64).reshape(-1, 6)
            if annotation.size:
                table[:, :4] = table[:, :4].clip(0, annotation.size[::-1] * 2)
            rows[key] = kept = table[_have_area(table)]
            sizes[key] = annotation.size
            dropped += len(table) - len(kept)
            counts.append((int((kept[:, 5] < 0).sum()), int((kept[:, 5] >= 0).sum())))
        if dropped:
            say(f"Dropped {dropped:,} boxes with no area from {self}.")
        most, most_ignored = np.max(counts, axis=0).tolist()
        return _Boxes(rows, sizes, [BACKGROUND, *names] if names else [], most, most_ignored)

    def _meaning_of_missing(self, parsed: dict[str, Annotation | None]) -> Annotation | None:
        bare = [key for key, annotation in parsed.items() if annotation is None]
        bare = [key for key in bare if (self.root / key).exists()]  # the scan reports the others
        meaning = self.reading.missing_annotations
        if not any(parsed.values()):
            return None
        if bare and not meaning and len(bare) <= self._may_lack_files * len(parsed):
            say(f"{len(bare):,} images of {self} have no label file: in this format, no objects.")
            meaning = "empty"
        if bare and not meaning:
            raise KdcacheError(
                f"{len(bare):,} of {len(parsed):,} images of {self} have no annotation file, such "
                f"as {self.name_of(bare[0])}. Add the files, or pass --missing-annotations empty "
                "if those images have no objects, or --missing-annotations unlabelled."
            )
        return Annotation([], None) if meaning == "empty" else None

    def _list(self) -> Listing:
        boxes = self._boxes
        present = [rows is not None for rows in boxes.rows.values()]
        if not boxes.most and boxes.most_ignored and not self.reading.format_1:
            raise self.no_targets_error(
                "every object is marked as crowd or difficult, and those are ignored. Set iscrowd "
                "or difficult to 0 for ordinary objects"
            )
        if not boxes.most:  # such as a test split whose answers are withheld
            present = [False] * len(present)
        return Listing.from_presence(list(boxes.rows), present, boxes.classes)

    def _upright(self, key: str) -> Array:
        """The image's rows, with edges in [0, 1]."""
        if key not in self._boxes.rows:
            raise UnreadableError("is no longer in the annotations")
        rows = self._boxes.rows[key]
        if rows is None or not len(rows):
            return np.zeros((0, 6))
        rows = rows.copy()
        (height, width), (swap, across, down) = self._frame(key, self._boxes.sizes[key])
        edges = (rows[:, :4] / (width, height, width, height)).clip(0, 1)
        edges = edges[:, [1, 0, 3, 2]] if swap else edges
        for flips, sides in ((across, [0, 2]), (down, [1, 3])):
            if flips:
                edges[:, sides] = 1 - edges[:, sides[::-1]]
        rows[:, :4] = edges
        return rows[_have_area(rows)]

    def _frame(
        self, key: str, drawn: tuple[float, float] | None
    ) -> tuple[tuple[float, float], tuple[bool, bool, bool]]:
        """The height and width that the boxes were drawn in, and what makes them upright."""
        turn = self._turn(key, drawn)
        orientation, upright = self._orientation(key)
        if drawn is None:
            assert turn
            return upright[::-1] if turn[0] else upright, turn
        if turn is None and not self.reading.annotation_frame:
            raise UnreadableError(
                f"{self._misfit(key, 'an annotation', drawn)}. Correct the size, or pass "
                "--annotation-frame upright if the image was only stretched"
            )
        return drawn, turn or TURNS[orientation if self.reading.annotation_frame == "stored" else 1]

    def check(self, key: str, size: tuple[int, int]) -> None:
        self._upright(key)

    def annotations(self, key: str, size: tuple[int, int]) -> dict[str, Array]:
        rows = self._upright(key)
        is_object = rows[:, 5] < 0
        return {
            BOXES: _padded(rows[is_object, :5], self._boxes.most),
            IGNORED_BOXES: _padded(rows[~is_object], self._boxes.most_ignored),
        }

    def annotation_hashes(self, keys: Sequence[str]) -> Array:
        boxes = self._boxes

        def digest(key: str) -> int:
            if (rows := boxes.rows.get(key)) is None:
                return 0
            names = [boxes.classes[int(number)] for number in rows[:, 4]]
            meaning = (names, boxes.sizes[key], self.reading.annotation_frame == "stored")
            return content_hash(repr(meaning).encode() + rows.tobytes())

        return np.array(list(map(digest, keys)), np.int64)


def _have_area(rows: Array) -> Array:
    return np.asarray((rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1]))


def _padded(rows: Array, count: int) -> Array:
    padded = np.full((max(count, 1), rows.shape[1]), UNLABELLED, np.float32)
    padded[: len(rows)] = rows
    return padded


def is_set(flag: object) -> bool:
    """A flag may be a number, a boolean, or either as text."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")
