"""Images with a mask each. An image without one is unlabelled."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kdcache.errors import KdcacheError, some
from kdcache.inputs.image.decoding import open_image
from kdcache.inputs.image.sources.files import Partners, child, find_images, image_folders, stem
from kdcache.inputs.image.sources.mask_classes import MaskClasses, find_mask_classes
from kdcache.inputs.image.sources.placed import IMAGE_FOLDERS, InnerSplits, PlacedSource
from kdcache.inputs.source import Array, Listing, Request, UnreadableError, content_hash, read_file
from kdcache.progress import say
from kdcache.reading import Reading
from kdcache.specs import IGNORED_PIXEL, MASKS

_MASK_FOLDERS = ("masks", "SegmentationClassPNG", "SegmentationClass", "labels", "annotations")
_SUFFIX = re.compile(r"[_.-]mask$", re.IGNORECASE)
_VOC_BORDER = 0xE0E0C0  # the colour of 255 in Pascal VOC's palette


class MaskSource(PlacedSource):
    kind = "masks"

    def __init__(self, request: Request, home: Path) -> None:
        super().__init__(request, child(home, *IMAGE_FOLDERS) or home)
        self._home = home
        self._masks = (child(home, *_MASK_FOLDERS) if self.root != home else None) or self.root
        sets = None if self.reading.format_1 else child(home, "ImageSets")
        self._splits = InnerSplits(
            request, self.root, child(sets, "Segmentation") if sets else None
        )
        self.numbers_are_meant = not self._classes.names

    @cached_property
    def _classes(self) -> MaskClasses:
        return find_mask_classes(self._home, self.reading)

    @cached_property
    def _mask_files(self) -> Partners:
        """Among the images, only the suffix tells a mask."""
        files = list(find_images(self._masks))
        suffixed = {_SUFFIX.sub("", stem(f)): f for f in files if _SUFFIX.search(stem(f))}
        if self._masks == self.root:
            return Partners(suffixed)
        return Partners(suffixed | {stem(file): file for file in files})

    def _mask_file(self, key: str) -> str | None:
        return self._mask_files.named(stem(key))

    @cached_property
    def _keys(self) -> list[str]:
        images = list(find_images(self.root))
        if self._masks == self.root:
            images = [key for key in images if not _SUFFIX.search(stem(key))]
            if not self._mask_files.files:
                self._check_no_masks_are_missed()
        bare = [key for key in images if not self._mask_file(key)]
        if bare and set(self._mask_files.files) - set(map(self._mask_file, images)):
            raise KdcacheError(
                f"{self.root / bare[0]} has no mask, and some masks have no image. Give each mask "
                "its image's name, or that name followed by _mask."
            )
        return self._splits.choose(images)

    def _check_no_masks_are_missed(self) -> None:
        """Such as gt/ among the images, or train_masks/ beside train/."""
        likely = r"mask|annot|segm|truth|(?<![a-z])(labels?|gt)(?![a-z])"
        for home in () if self.reading.format_1 else {self._home, Path(self.request.place)}:
            for name in image_folders(home):
                if re.search(likely, name.lower()) and not self._home.is_relative_to(home / name):
                    raise KdcacheError(
                        f"{home / name} looks like masks. Put the images in images/ and their "
                        f"masks in masks/, both in {self._home}."
                    )

    def _list(self) -> Listing:
        present = [self._mask_file(key) is not None for key in self._keys]
        if 0 < (bare := present.count(False)) < len(present):
            say(f"{bare:,} images in {self.root} have no mask, so they are unlabelled.")
        if self._meaning_of_255 != "class" and self._are_all_ignored():
            raise self.no_targets_error(
                "every pixel of every mask is 255, which is ignored. Write class numbers in them"
            )
        classes = self._classes.names
        if not classes:
            largest = max(self._values - {IGNORED_PIXEL}, default=-1)
            count = 2 if self._meaning_of_255 == "class" else largest + 1
            classes = [str(number) for number in range(count)]
        return Listing.from_presence(self._keys, present, classes)

    def _each_masks_values(self) -> Iterator[frozenset[int]]:
        for file in filter(None, map(self._mask_file, self._keys)):
            try:
                counts = Image.fromarray(self._stored_values(file)).histogram()
            except UnreadableError:
                continue  # the scan reports it
            yield frozenset(np.flatnonzero(counts).tolist())

    def _are_all_ignored(self) -> bool:
        is_any_used = any(values != {IGNORED_PIXEL} for values in self._each_masks_values())
        return not is_any_used and bool(self._values)

    @cached_property
    def _value_sets(self) -> set[frozenset[int]]:
        return set(self._each_masks_values())

    @cached_property
    def _values(self) -> set[int]:
        return set().union(*self._value_sets)

    @cached_property
    def _meaning_of_255(self) -> str | None:
        """None if the masks do not show it, and it does not matter to them."""
        if self.reading.mask_255 or self._classes.colours:
            return self.reading.mask_255 or "ignore"
        names, values = self._classes.names, self._values
        largest = max(values - {IGNORED_PIXEL}, default=0)
        if not names and (largest >= 250 or largest >= 64 > 8 * len(values)):
            raise KdcacheError(
                f"The masks of {self} hold {some(sorted(values))}, which look like shades of grey "
                "and not class numbers. Save them without smoothing, and list a line such as "
                "'road 128 128 128' for each class in colours.txt. Or pass --mask-255 ignore if "
                "they are class numbers."
            )
        has_both = any({1, IGNORED_PIXEL} <= held for held in self._value_sets)
        if largest > 1 or has_both:
            return "ignore"
        if IGNORED_PIXEL not in values or values == {IGNORED_PIXEL}:
            return None
        if largest == 0 and len(names) in (0, 2):
            return "class"  # ignoring it would leave one class, and nothing to learn
        raise KdcacheError(
            f"Some masks of {self} hold only 0 and 255, so 255 could be the object or be ignored. "
            "Pass --mask-255 class or --mask-255 ignore."
        )

    def settled(self) -> Reading:
        return super().settled().model_copy(update={"mask_255": self._meaning_of_255})

    def _stored_values(self, file: str) -> Array:
        try:
            mask = ImageOps.exif_transpose(open_image(read_file(self._masks / file)))
            values = np.asarray(mask)
        except (UnreadableError, OSError, SyntaxError, ValueError) as error:
            raise UnreadableError(f"has an unreadable mask, {file}: {error}") from None
        if file.lower().endswith(("jpg", "jpeg")):
            raise UnreadableError(f"has a mask, {file}, whose values JPEG has altered. Use PNG")
        colours = self._classes.colours
        are_greys = all(colour % 0x010101 == 0 for colour in colours)
        if colours and (mask.mode == "P" or values.ndim == 3 or are_greys):
            return self._look_up(np.asarray(mask.convert("RGB"), np.int32), file)
        if values.ndim == 3:
            shades = values[..., : 3 if mask.mode.startswith("RGB") else 1]
            is_opaque = not mask.mode.endswith("A") or (values[..., -1] == 255).all()
            if (shades != shades[..., :1]).any() or not is_opaque:
                raise UnreadableError(
                    f"has a mask, {file}, in colours or with transparency. Save class numbers, or "
                    "list a line such as 'road 128 64 128' for each class in colours.txt"
                )
            values = shades[..., 0]
        if (
            values.min() < 0
            or values.max() > IGNORED_PIXEL
            or (values.dtype.kind == "f" and (values % 1).any())
        ):
            raise UnreadableError(f"has a mask, {file}, that is not class numbers from 0 to 255")
        return values.astype(np.uint8)

    def _look_up(self, rgb: Array, file: str) -> Array:
        table = {_VOC_BORDER: IGNORED_PIXEL} | self._classes.colours
        known = np.array(sorted(table))
        packed = rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
        places = np.searchsorted(known, packed).clip(max=len(known) - 1)
        if (strange := known[places] != packed).any():
            raise UnreadableError(
                f"has a mask, {file}, with the colour {' '.join(map(str, rgb[strange][0]))}, "
                f"which {self._classes.file} lacks"
            )
        values: Array = np.array([table[colour] for colour in known.tolist()], np.uint8)[places]
        return values

    def _mask(self, key: str, file: str) -> Array:
        """Upright class numbers."""
        values = self._stored_values(file)
        largest = values[values != IGNORED_PIXEL].max(initial=0)
        if self._meaning_of_255 == "class":
            if largest > 1:
                raise UnreadableError(
                    f"has a mask with the value {largest}, where --mask-255 class expects 0 and 255"
                )
            values = values.clip(max=1)
        if self._classes.names and largest >= len(self._classes.names):
            raise UnreadableError(
                f"has a mask with class {largest}, which {self._classes.file} lacks"
            )
        drawn = values.shape[0], values.shape[1]
        if (turn := self._turn(key, drawn)) is None:
            raise UnreadableError(self._misfit(key, "a mask", drawn))
        swap, across, down = turn
        return (values.T if swap else values)[:: -1 if down else 1, :: -1 if across else 1]

    def check(self, key: str, size: tuple[int, int]) -> None:
        if file := self._mask_file(key):
            self._mask(key, file)

    def annotations(self, key: str, size: tuple[int, int]) -> dict[str, Array]:
        if (file := self._mask_file(key)) is None:
            return {MASKS: np.full(size, IGNORED_PIXEL, np.uint8)}
        mask = Image.fromarray(self._mask(key, file))
        return {MASKS: np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST))}

    def annotation_hashes(self, keys: Sequence[str]) -> Array:
        meaning = repr(
            (
                self._meaning_of_255 == "class",
                self.reading.annotation_frame == "stored",
                self._classes.names,
                self._classes.colours,
            )
        ).encode()

        def digest(key: str) -> int:
            try:
                file = self._mask_file(key)
                return content_hash(meaning + read_file(self._masks / file)) if file else 0
            except UnreadableError:
                return 0

        return np.array(list(map(digest, keys)), np.int64)

    def held_out_locations(self) -> Sequence[str]:
        return self._splits.held_out_locations()
