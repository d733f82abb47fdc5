"""A folder of class folders, a flat folder of unlabelled images, or images given one by one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from kdcache.inputs import spelling
from kdcache.inputs.image.decoding import as_pillow, to_pixels
from kdcache.inputs.image.sources.base import FileSource, ImageSource
from kdcache.inputs.image.sources.files import find_images as find_images
from kdcache.inputs.source import Content, Listing, Request, read_file
from kdcache.inputs.splits import refuse_split
from kdcache.progress import say
from kdcache.reading import Reading
from kdcache.specs import UNLABELLED


class FolderSource(FileSource):
    kind = "folder"
    labels_are_in_keys = True

    def _list(self) -> Listing:
        refuse_split(self.request)
        keys = list(find_images(self.root))
        folders = [key.partition("/")[0] if "/" in key else "" for key in keys]

        def where(position: int) -> str:
            return str(self.root / folders[position])

        if not any(folders):
            return Listing.unlabelled(keys, self.request.labels)
        if self.request.labels == "numbers":
            if not all(map(spelling.is_number, set(folders) - {""})):
                say(f"The folders of {self.root} are not named by numbers, so it is unlabelled.")
                return Listing.unlabelled(keys, "numbers")
            return Listing.from_values(
                keys, np.array([spelling.numbers(folders, where)]).T, ["value"]
            )
        names = spelling.class_names(folders, self.reading, where)
        if 0 < (loose := names.count(None)) < len(keys):
            say(f"{loose:,} images in {self.root} are in no class folder, so they are unlabelled.")
        listing = Listing.from_names(keys, names, numbered=False)
        if self.request.labels == "class":
            return listing
        values = (listing.labels[:, None] == np.arange(len(listing.classes))).astype(np.float32)
        values[listing.labels == UNLABELLED] = np.nan
        return Listing.from_values(keys, values, listing.classes)

    def _is_scored_by(self, held_out: Listing) -> bool:
        # val/images/ and test/unknown/ hold unsorted images, not one new class.
        is_unsorted = len(held_out.classes) == 1 and held_out.classes[0] not in self.listing.classes
        return held_out.has_targets and not is_unsorted


class ImageList(ImageSource):
    """Paths, Pillow images, arrays or tensors that the user gave one by one."""

    kind = "the given images"
    threaded = True

    def __init__(self, items: Sequence[Any], reading: Reading | None = None) -> None:
        super().__init__(Request(self.kind, "class", reading or Reading()))
        self._keys = [
            os.fspath(item) if isinstance(item, str | os.PathLike) else f"image {number}"
            for number, item in enumerate(items)
        ]
        self._objects = {
            key: ImageOps.exif_transpose(item) if isinstance(item, Image.Image) else item
            for key, item in zip(self._keys, items, strict=True)
            if not isinstance(item, str | os.PathLike)
        }

    def _list(self) -> Listing:
        return Listing.unlabelled(self._keys, "class")

    def name_of(self, key: str) -> str:
        return key

    def read(self, key: str) -> Content:
        if key in self._objects:
            return to_pixels(self._objects[key], self.reading.pixel_range)
        return read_file(Path(key))

    def _original(self, key: str) -> Image.Image | None:
        return as_pillow(self._objects[key]) if key in self._objects else super()._original(key)
