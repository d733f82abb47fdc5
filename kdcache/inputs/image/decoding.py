"""Decoding: any supported file to upright 8-bit pixels on the canvas."""

import io
import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kdcache.inputs.source import Array, Content, UnreadableError
from kdcache.reading import FULL_RANGE
from kdcache.specs import Canvas

MAX_PIXELS = 89_000_000  # just under the size at which Pillow suspects a decompression bomb
# HEIC is listed so that such photos are reported as unreadable, not passed over in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
# Not Pillow's whole list: its EPS reader, for one, runs an external program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_SIDEWAYS = (5, 6, 7, 8)

PixelRange = tuple[int, int] | None  # the 16-bit values that are black and white


def measure(content: Content, pixel_range: PixelRange = None) -> tuple[int, int, int]:
    """Upright height, width and channels. It decodes the image, to find a truncated one."""
    if not isinstance(content, bytes):
        return content.shape[0], content.shape[1], content.shape[2]
    image, (height, width) = _decode(content, (1, 1), pixel_range)
    return height, width, 1 if image.mode == "L" else 3


def to_canvas(content: Content, canvas: Canvas, pixel_range: PixelRange = None) -> Array:
    """uint8 pixels of the canvas's shape."""
    height, width = canvas.size
    fraction = canvas.crop_fraction or 1.0
    if isinstance(content, bytes):
        at_least = (math.ceil(height / fraction), math.ceil(width / fraction))
        image, _ = _decode(content, at_least, pixel_range)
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


def _decode(
    content: bytes, at_least: tuple[int, int], pixel_range: PixelRange
) -> tuple[Image.Image, tuple[int, int]]:
    """The upright L or RGB image, perhaps reduced towards `at_least`, and its full size."""
    image = open_image(content)
    if is_deep_colour(image) and pixel_range not in (None, FULL_RANGE):
        raise UnreadableError(
            "is 16-bit colour, which --pixel-range cannot scale; save it in 8 bits"
        )
    try:
        size = (image.height, image.width)
        if image.format in ("JPEG", "MPO"):
            sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            size = size[::-1] if sideways else size
            image.draft(None, at_least if sideways else at_least[::-1])
            ImageOps.exif_transpose(image, in_place=True)
        else:
            ImageOps.exif_transpose(image, in_place=True)
            size = (image.height, image.width)
        return to_8_bit(image, pixel_range), size
    except UnreadableError:
        raise
    except Exception as error:
        raise UnreadableError(f"cannot be decoded ({error})") from None


def read_orientation(content: bytes) -> tuple[int, tuple[int, int]]:
    """The EXIF orientation, and the upright height and width."""
    image = open_image(content)
    try:
        # Pillow decodes a whole PNG to look for EXIF, so it is asked only if there is some.
        has_none = image.format == "PNG" and b"eXIf" not in content
        exif = Image.Image.getexif(image) if has_none else image.getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
    except Exception as error:
        raise UnreadableError(f"cannot be decoded ({error})") from None
    is_turned = orientation in _SIDEWAYS and image.format != "TIFF"  # whose size is upright already
    size = (image.width, image.height) if is_turned else (image.height, image.width)
    return int(orientation) if orientation in range(1, 9) else 1, size  # type: ignore[arg-type]


def is_deep_colour(image: Image.Image) -> bool:
    """Of 16-bit colour, Pillow keeps the high bytes, and only an undecoded file still shows it."""
    tiles = getattr(image, "tile", None) or ()
    return image.mode.startswith("RGB") and any(";16" in str(tile[3]) for tile in tiles)


def deep_levels(image: Image.Image) -> tuple[int, int] | None:
    """The least and greatest value of a 16-bit image. None for others, which are not decoded."""
    if is_deep_colour(image):
        values = np.asarray(image)[..., :3].astype(np.int32) * 257
    elif image.mode.startswith("I"):
        values = np.asarray(image)
    else:
        return None
    return int(values.min()), int(values.max())


def to_8_bit(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """L or RGB, with any transparency laid over white."""
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these to white
        low, high = (0, 1) if image.mode == "F" else pixel_range or FULL_RANGE
        values = np.asarray(image)
        if image.mode != "F":
            values = (values.astype(np.float64) - low) / (high - low)
            values = values if (low, high) == FULL_RANGE else values.clip(0, 1)
        if not 0 <= values.min() <= values.max() <= 1:
            raise UnreadableError("has 32-bit values with no known scale; save it in 8 or 16 bits")
        return Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def as_pillow(image: Any) -> Image.Image | None:
    """An object in memory as a Pillow image, if it is one, or is an array of 16-bit grey."""
    if isinstance(image, np.ndarray) and image.dtype == np.uint16:
        plane = image[..., 0] if image.shape[2:] == (1,) else image
        return Image.fromarray(plane) if plane.ndim == 2 else None
    return image if isinstance(image, Image.Image) else None


def to_pixels(image: Any, pixel_range: PixelRange) -> Array:
    """A Pillow image, an array or a tensor, as uint8 of shape (height, width, channels)."""
    if pillow := as_pillow(image):
        image = to_8_bit(pillow, pixel_range)
    is_tensor = hasattr(image, "numpy")  # asked this way so that reading files needs no torch
    pixels = image.numpy(force=True) if is_tensor else np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif (
        pixels.ndim == 3 and len(pixels) in (1, 3) and (is_tensor or pixels.shape[2] not in (1, 3))
    ):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not pixels.size:
        raise UnreadableError(f"has shape {pixels.shape}, not that of a grey or RGB image")
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "f" or not 0 <= pixels.min() <= pixels.max() <= 1:
        raise UnreadableError(
            "has values outside [0, 1]. Give PIL images, uint8 pixels or floats in [0, 1], and "
            "leave normalisation to --normalize"
        )
    return np.asarray((pixels * 255).round(), np.uint8)
