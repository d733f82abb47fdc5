"""Decoding: any supported file to upright 8-bit pixels on the canvas."""

import io
import math
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from kdcache.specs import Canvas

MAX_PIXELS = 89_000_000  # just under the size at which Pillow suspects a decompression bomb
MAX_FILE_BYTES = 512 << 20
# HEIC is listed so that such photos are reported as unreadable, not passed over in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
# Not Pillow's whole list: its EPS reader, for one, runs an external program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")

Array = NDArray[Any]
Content = bytes | Array  # a file's bytes, or uint8 pixels of shape (height, width, channels)


class UnreadableError(Exception):
    """Why one image cannot be used. Whoever catches it adds the image's name."""


def are_worth_threads(sizes: Array) -> bool:
    """Decoding small images is mostly Python, so threads would only fight over the GIL."""
    return bool(sizes.prod(axis=1).mean() >= 96 * 96)


def content_hash(content: Content) -> int:
    """A signed 64-bit digest."""
    if isinstance(content, bytes):
        value = xxhash.xxh3_64_intdigest(content)
    else:
        value = xxhash.xxh3_64_intdigest(content.tobytes(), seed=content.shape[0])
    return value - (value >> 63 << 64)


def measure(content: Content) -> tuple[int, int, int]:
    """Upright height, width and channels. It decodes the image, to find a truncated one."""
    if not isinstance(content, bytes):
        return content.shape[0], content.shape[1], content.shape[2]
    image, (height, width) = _decode(content, (1, 1))
    return height, width, 1 if image.mode == "L" else 3


def to_canvas(content: Content, canvas: Canvas) -> Array:
    """uint8 pixels of the canvas's shape."""
    height, width = canvas.size
    fraction = canvas.crop_fraction or 1.0
    if isinstance(content, bytes):
        image, _ = _decode(content, (math.ceil(height / fraction), math.ceil(width / fraction)))
    elif content.shape == canvas.shape and fraction == 1:
        return content
    else:
        image = Image.fromarray(content[..., 0] if content.shape[2] == 1 else content)
    box = (0.0, 0.0, float(image.width), float(image.height))
    if canvas.crop_fraction is not None:
        scale = min(image.width / width, image.height / height) * fraction
        left = max((image.width - width * scale) / 2, 0)
        top = max((image.height - height * scale) / 2, 0)
        box = (left, top, image.width - left, image.height - top)
    # The renderer enlarges bilinearly, so doing the same here keeps validation like training.
    shrinks = box[2] - box[0] > width
    method = Image.Resampling.BICUBIC if shrinks else Image.Resampling.BILINEAR
    image = image.resize((width, height), method, box)
    return np.asarray(image.convert("L" if canvas.channels == 1 else "RGB")).reshape(canvas.shape)


def open_image(content: bytes) -> Image.Image:
    """Read the header alone, and refuse an image that is too large to decode."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
        too_large = image.width * image.height > MAX_PIXELS
    except Image.DecompressionBombError:
        too_large = True
    except Exception:  # Pillow's readers raise many types on bad bytes
        raise UnreadableError("is not an image in a supported format") from None
    if too_large:
        raise UnreadableError(f"is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _decode(content: bytes, at_least: tuple[int, int]) -> tuple[Image.Image, tuple[int, int]]:
    """The upright L or RGB image, perhaps reduced towards `at_least`, and its full size."""
    image = open_image(content)
    try:
        size = (image.height, image.width)
        if image.format in ("JPEG", "MPO"):
            sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = size[::-1] if sideways else size
            image.draft(None, at_least if sideways else at_least[::-1])
            ImageOps.exif_transpose(image, in_place=True)
        else:
            ImageOps.exif_transpose(image, in_place=True)
            size = (image.height, image.width)
        return to_8_bit(image), size
    except UnreadableError:
        raise
    except Exception as error:
        raise UnreadableError(f"cannot be decoded ({error})") from None


def to_8_bit(image: Image.Image) -> Image.Image:
    """L or RGB, with any transparency laid over white."""
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these to white
        values = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise UnreadableError("has 32-bit values with no known scale; save it in 8 or 16 bits")
        return Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
