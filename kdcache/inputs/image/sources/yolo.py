"""Boxes in YOLO's text files, with a data.yaml that names the classes and the splits."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from kdcache.config import read_text
from kdcache.errors import KdcacheError, reason
from kdcache.inputs import splits
from kdcache.inputs.image.sources.boxes import Annotation, Box, BoxSource
from kdcache.inputs.image.sources.files import Partners, entries, find_images
from kdcache.inputs.image.sources.placed import TURNS
from kdcache.inputs.source import Request, tidy

EXAMPLE = "'train: images/train', 'val: images/val' and 'names: [cat, dog]'"


class YoloSource(BoxSource):
    kind = "yolo"
    _may_lack_files = 0.25  # more than that looks like unfinished labelling

    def __init__(self, request: Request, path: Path) -> None:
        super().__init__(request, path.parent)
        self._path = path

    @cached_property
    def _settings(self) -> dict[str, Any]:
        try:
            # This loader leaves every value as text, so that a class called "no" is not False.
            settings = yaml.load(read_text(self._path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise KdcacheError(f"{self._path} is not YAML ({reason(error)}).") from None
        if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
            raise KdcacheError(f"{self._path} names no classes. It needs lines such as {EXAMPLE}.")
        return settings

    @cached_property
    def _names(self) -> list[str]:
        names = self._settings["names"]
        if isinstance(names, dict):
            names = [names.get(str(number)) for number in range(len(names))]
        names = [tidy(name) if isinstance(name, str) else "" for name in names]
        if not all(names) or len(set(names)) < len(names):
            raise KdcacheError(f"{self._path} must give each class from 0 up a name of its own.")
        return names

    @cached_property
    def _splits(self) -> list[str]:
        words = (*splits.TRAINING, *splits.HELD_OUT)
        names = [n for n in words if self._settings.get(n) not in (None, "", "null", "~", [])]
        if not names:
            raise KdcacheError(f"{self._path} names no images. It needs lines such as {EXAMPLE}.")
        return names

    def _place(self, written: str) -> Path | None:
        """Exports keep the `path` of the machine that made them, and Roboflow adds a `../`."""
        written = written.replace("\\", "/")
        home = self.root / str(self._settings.get("path", ""))
        places = (self.root / written.removeprefix("../"), home / written, self.root / written)
        return next((place for place in places if place.exists()), None)

    def _entries(self, split: str) -> list[str]:
        given = self._settings[split]
        return [str(entry) for entry in (given if isinstance(given, list) else [given])]

    def _images(self, entry: str) -> list[Path]:
        if (place := self._place(entry)) is None:
            raise KdcacheError(f"{self._path} names {entry}, which is missing. Correct the path.")
        if place.is_dir():
            return [place / name for name in find_images(place)]
        lines = filter(None, map(str.strip, read_text(place).splitlines()))
        return [self._place(line) or place.parent / line.replace("\\", "/") for line in lines]

    def _parse(self) -> tuple[dict[str, Annotation | None], list[str]]:
        split = splits.chosen_names(self.request, self._splits)[0]
        parsed: dict[str, Annotation | None] = {}
        files: dict[Path, Partners] = {}
        for image in (image for entry in self._entries(split) for image in self._images(entry)):
            if image.parent not in files:
                folder = _label_folder(image.parent)
                found = entries(folder) if folder.is_dir() else []
                texts = [entry for entry in found if entry.name.lower().endswith(".txt")]
                files[image.parent] = Partners({text.name[:-4]: text.path for text in texts})
            file = files[image.parent].named(image.stem)
            key = Path(os.path.relpath(image, self.root)).as_posix()
            parsed[key] = self._read(file) if file else None
        return parsed, self._names

    def _read(self, file: str) -> Annotation:
        boxes = []
        for line, text in enumerate(read_text(file).splitlines(), 1):
            if text.strip():
                try:
                    boxes.append(self._box(*map(float, text.split())))
                except ValueError as error:
                    raise KdcacheError(
                        f"{file}, line {line}: {error}. Write a class from 0 to "
                        f"{len(self._names) - 1}, then the centre, width and height as shares of "
                        "the image."
                    ) from None
        return Annotation(boxes, (1, 1))

    def _box(self, number: float, *values: float) -> Box:
        if number not in range(len(self._names)):
            raise ValueError(f"{self._path.name} has no class {number:g}")
        if len(values) == 4 or "kpt_shape" in self._settings:  # key points follow the box
            x, y, width, height = values[:4]
            edges = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:  # an outline
            edges = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            raise ValueError(f"there are {len(values) + 1} numbers")
        if not all(-1 <= edge <= 2 for edge in edges):
            raise ValueError("the box is far outside the image")
        return Box(edges, self._names[int(number)])

    def _frame(
        self, key: str, drawn: tuple[float, float] | None
    ) -> tuple[tuple[float, float], tuple[bool, bool, bool]]:
        # The format states no size, and its own trainers turn an image upright first.
        is_stored = self.reading.annotation_frame == "stored"
        return (1, 1), TURNS[self._orientation(key)[0] if is_stored else 1]

    def held_out_locations(self) -> Sequence[str]:
        # Exports often name a test split that they do not include.
        present = [name for name in self._splits if any(map(self._place, self._entries(name)))]
        return splits.held_out_locations(self.request, present)


def _label_folder(images: Path) -> Path:
    """labels/ in place of the last images/, or else the images' own folder."""
    before, found, after = f"{images.as_posix()}/".rpartition("/images/")
    labels = Path(f"{before}/labels/{after}")
    return labels if found and labels.is_dir() else images
