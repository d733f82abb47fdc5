"""A photo's canvas as a JPEG, in a row of fixed length with zeros after it."""

import io
import math
import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image

from kdcache.errors import KdcacheError
from kdcache.inputs.source import Array, Source, UnreadableError
from kdcache.specs import Canvas

# The first is what the second gives for the largest canvas of a 224-pixel model.
_SMALLEST_ROW, _BYTES_A_PIXEL = 44_000, 0.298
_QUALITIES = (90, 85, 80, 75, 70, 65, 60, 50, 40, 30, 20, 10, 1)
_SMALLEST_PHOTO = 128 * 128
_FILES_TRIED, _PHOTO_SHARE = 256, 0.98
_SIGNATURE, _JFIF, _TABLE, _FRAME = b"\xff\xd8\xff", 0xFFE0, 0xFFDB, 0xFFC0
_SEGMENT, _SHAPE = struct.Struct(">HH"), struct.Struct(">HHB")
_COLOUR_REACH = 2  # colour is stored at half the resolution, and blended with the lines below


def suits(source: Source, keys: list[str], canvas: Canvas) -> bool:
    """Only what was a JPEG already becomes one. A few strays do not change what a set is."""
    if math.prod(canvas.size) < _SMALLEST_PHOTO or source.settled().pixel_range:
        return False
    tried = np.random.default_rng(0).permutation(len(keys))[:_FILES_TRIED]
    return bool(np.mean([_is_jpeg(source, keys[number]) for number in tried]) >= _PHOTO_SHARE)


def _is_jpeg(source: Source, key: str) -> bool:
    try:
        content = source.read(key)
    except UnreadableError:
        return False
    return isinstance(content, bytes) and content.startswith(_SIGNATURE)


def row_bytes(canvas: Canvas) -> int:
    return max(round(_BYTES_A_PIXEL * math.prod(canvas.size)), _SMALLEST_ROW)


def pack(pixels: Array, length: int) -> Array:
    """At the best quality that fits."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    for quality in _QUALITIES:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        if file.tell() <= length:
            return np.frombuffer(file.getvalue().ljust(length, b"\0"), np.uint8)
    raise UnreadableError(f"does not fit in a JPEG of {length:,} bytes")


def unpack(row: Array, canvas: Canvas, edges: Sequence[int] | None = None) -> Array:
    """The canvas, or just the part with these edges: left, top, right and bottom."""
    height, width = canvas.size
    left, top, right, bottom = edges or (0, 0, width, height)
    content, mode = bytearray(row), "L" if canvas.channels == 1 else "RGB"
    try:
        # The decoder trusts its caller about the size. Image.open would take a tenth longer.
        frame = _find_frame(content)
        if _SHAPE.unpack_from(content, frame) != canvas.shape:
            raise ValueError("it has another size")
        height = min(bottom + _COLOUR_REACH, height)  # it stops at the height that the file states
        _SHAPE.pack_into(content, frame, height, width, canvas.channels)
        image = Image.frombytes(mode, (width, height), content, "jpeg", mode, "")
    except (ValueError, OSError, struct.error) as error:
        raise KdcacheError(
            f"An embedded image is not a JPEG of the cache's canvas ({error}). Build a new cache."
        ) from None
    part = image.crop((left, top, right, bottom)).tobytes()
    return np.frombuffer(part, np.uint8).reshape(bottom - top, right - left, canvas.channels)


def _find_frame(content: bytearray) -> int:
    """Where the shape is stated. Only a JFIF header and quantisation tables may come first."""
    marker, at, length = _JFIF, 0, 0
    while marker in (_JFIF, _TABLE):
        at += 2 + length
        marker, length = _SEGMENT.unpack_from(content, at)
    if marker != _FRAME or not content.startswith(_SIGNATURE):
        raise ValueError("it has no baseline frame")
    return at + _SEGMENT.size + 1
