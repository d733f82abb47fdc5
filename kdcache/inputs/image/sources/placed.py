"""What masks and boxes share: the frame that they were drawn in, and splits inside a layout."""

from collections.abc import Sequence
from pathlib import Path

from kdcache.inputs import splits
from kdcache.inputs.image.decoding import read_orientation
from kdcache.inputs.image.sources.base import FileSource
from kdcache.inputs.image.sources.files import Partners, child, find_splits, is_image, stem
from kdcache.inputs.source import Request, UnreadableError, read_names

# What makes each EXIF orientation upright: swap the axes, then flip across, then flip down.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
IMAGE_FOLDERS = ("images", "JPEGImages", "imgs", "img")


class PlacedSource(FileSource):
    """Images whose labels have a place in them."""

    def __init__(self, request: Request, root: Path) -> None:
        super().__init__(request, root)
        self._orientations: dict[str, tuple[int, tuple[int, int]]] = {}

    def _orientation(self, key: str) -> tuple[int, tuple[int, int]]:
        if key not in self._orientations:
            self._orientations[key] = read_orientation(self.read(key))
        return self._orientations[key]

    def _turn(self, key: str, drawn: tuple[float, float] | None) -> tuple[bool, bool, bool] | None:
        """What makes upright an annotation of this height and width. None if it cannot fit."""
        orientation, upright = self._orientation(key)
        stored = upright[::-1] if TURNS[orientation][0] else upright
        fits_upright, fits_stored = (not drawn or _alike(drawn, size) for size in (upright, stored))
        if orientation != 1 and fits_upright and fits_stored:
            if not self.reading.annotation_frame:
                raise UnreadableError(
                    f"has EXIF orientation {orientation}, and nothing shows whether its annotation "
                    "was drawn before or after turning it. Pass --annotation-frame upright (as "
                    "viewers show it) or stored"
                )
            fits_upright = self.reading.annotation_frame == "upright"
        return TURNS[1] if fits_upright else TURNS[orientation] if fits_stored else None

    def _misfit(self, key: str, what: str, drawn: tuple[float, float]) -> str:
        height, width = self._orientation(key)[1]
        return f"has {what} of {drawn[1]:g}x{drawn[0]:g}, but is {width}x{height} itself"


def _alike(first: Sequence[float], second: Sequence[float]) -> bool:
    """In shape, since an annotation may be at another scale than its image."""
    return abs(first[1] * second[0] / (first[0] * second[1]) - 1) <= 0.02


class InnerSplits:
    """The lists of ImageSets/, or split folders inside the folder of images."""

    def __init__(self, request: Request, images: Path, lists: Path | None) -> None:
        self._request = request
        names = (*splits.TRAINING, *splits.HELD_OUT, request.split or "train")
        self._lists = {n: file for n in names if lists and (file := child(lists, f"{n}.txt"))}
        if not request.split and not any(map(splits.is_training, self._lists)):
            self._lists = {} if request.reading.format_1 else self._lists
        self._folders: list[str] = []
        if images != Path(request.place) and not self._lists and not request.reading.format_1:
            train, held_out = find_splits(images, request.reading)
            if train != images:
                self._folders = [p.relative_to(images).parts[0] for p in (train, *held_out)]

    def choose(self, images: list[str]) -> list[str]:
        if self._lists:
            name = splits.chosen_names(self._request, list(self._lists))[0]
            return listed_images(self._lists[name], images)
        if self._folders:
            name = splits.chosen_names(self._request, self._folders)[0]
            return [key for key in images if key.startswith(f"{name}/")]
        splits.refuse_split(self._request)
        return images

    def held_out_locations(self) -> list[str]:
        names = list(self._lists or self._folders)
        if names[:1] == ["trainval"]:  # which includes val, so that only test is held out
            names = [name for name in names if name.startswith("test")]
        return splits.held_out_locations(self._request, names)


def listed_images(file: Path, images: list[str]) -> list[str]:
    """The images that a VOC list names. The scan reports those that are missing."""
    partners = Partners.among(images)
    names = [stem(name) if is_image(name) else name for name in read_names(file)]
    return list(dict.fromkeys(partners.named(name) or f"{name}.jpg" for name in names))
