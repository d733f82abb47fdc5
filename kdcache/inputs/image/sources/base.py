"""What all sources of images share."""

import unicodedata
from functools import cached_property
from pathlib import Path

from PIL import Image

from kdcache.errors import KdcacheError
from kdcache.inputs.image import decoding
from kdcache.inputs.source import Content, Request, Source, UnreadableError, read_file
from kdcache.reading import FULL_RANGE, Reading

_SAMPLED = 32
_FEWEST_GREYS = 100  # of 256: a 16-bit range that leaves fewer was not meant to be read whole


class ImageSource(Source):
    unit = "images"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._measured_16_bits = False

    def name_of(self, key: str) -> str:
        return f"image {key} of {self}"

    def measure(self, content: Content) -> tuple[int, int, int]:
        shape = decoding.measure(content, self.reading.pixel_range)
        may_be_deep = shape[2] == 1 and not self.reading.pixel_range
        if (
            may_be_deep
            and isinstance(content, bytes)
            and decoding.open_image(content).mode[0] == "I"
        ):
            self._measured_16_bits = True  # so that a few among many 8-bit images are not missed
        return shape

    def check_together(self) -> None:
        if self.reading.pixel_range or not (self._measured_16_bits or self._sampled_16_bits):
            return
        low, high = self._range
        if not _is_wide(low, high):
            raise KdcacheError(
                f"The 16-bit images of {self} hold only the values {low} to {high}, so they would "
                f"lose their contrast. Say which are black and white: --pixel-range "
                f"{low},{max(high, low + 1)}, or the sensor's own range, or 0,65535."
            )

    def settled(self) -> Reading:
        if not self.reading.pixel_range and self._sampled_16_bits and _is_wide(*self._range):
            return self.reading.model_copy(update={"pixel_range": FULL_RANGE})
        return self.reading

    def _original(self, key: str) -> Image.Image | None:
        """The image before it is reduced to 8 bits."""
        content = self.read(key)
        return decoding.open_image(content) if isinstance(content, bytes) else None

    def _levels(self, key: str) -> tuple[int, int] | None:
        try:
            image = self._original(key)
            return decoding.deep_levels(image) if image else None
        except (UnreadableError, OSError, SyntaxError, ValueError):
            return None  # the scan reports it

    @cached_property
    def _sampled_16_bits(self) -> bool:
        keys = self.listing.keys
        return any(map(self._levels, keys[:: len(keys) // _SAMPLED + 1]))

    @cached_property
    def _range(self) -> tuple[int, int]:
        """Of the 16-bit images, as far as it must be followed to know that it is wide."""
        high, low = FULL_RANGE
        for least, most in filter(None, map(self._levels, self.listing.keys)):
            low, high = min(low, least), max(high, most)
            if _is_wide(low, high):
                break
        return low, high


def _is_wide(low: int, high: int) -> bool:
    return high - low >= _FEWEST_GREYS * 257


class FileSource(ImageSource):
    """Keys are paths from `root`."""

    threaded = forkable = True

    def __init__(self, request: Request, root: Path) -> None:
        super().__init__(request)
        self.root = root

    def name_of(self, key: str) -> str:
        return str(self.root / key)

    def read(self, key: str) -> bytes:
        path = self.root / key
        if not key.isascii() and not path.exists():
            # A copy between macOS and Linux can change how accents are spelled.
            spellings = (unicodedata.normalize(form, key) for form in ("NFC", "NFD"))
            path = next((p for name in spellings if (p := self.root / name).exists()), path)
        return read_file(path)
