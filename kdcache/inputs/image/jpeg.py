"""A photo's canvas as a JPEG, in a row of fixed length with zeros after it.

Through simplejpeg, because Pillow holds the GIL for too long for many threads to feed a GPU.
"""

import math
import struct

import numpy as np
import simplejpeg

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
    """At the best quality that fits. Colour keeps its resolution, since crops are enlarged."""
    colours = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "444")
    pixels = np.ascontiguousarray(pixels)
    for quality in _QUALITIES:
        content = simplejpeg.encode_jpeg(pixels, quality, *colours, fastdct=False)
        if len(content) <= length:
            return np.frombuffer(content.ljust(length, b"\0"), np.uint8)
    raise UnreadableError(f"does not fit in a JPEG of {length:,} bytes")


def unpack(row: Array, pixels: Array, lines: int | None = None) -> Array:
    """Fill `pixels`, a contiguous canvas, or at least that many of its first lines."""
    content, (height, width, channels) = bytearray(row), pixels.shape
    try:
        frame = _find_frame(content)
        if _SHAPE.unpack_from(content, frame) != pixels.shape:
            raise ValueError("it has another size")
        # The decoder stops at the height that the file states, and objects to the rest if strict.
        wanted = min(lines or height, height)
        _SHAPE.pack_into(content, frame, wanted, width, channels)
        colours = "GRAY" if channels == 1 else "RGB"
        simplejpeg.decode_jpeg(content, colours, buffer=pixels, strict=wanted == height)
    except (ValueError, struct.error) as error:
        raise KdcacheError(
            f"An embedded image is not a JPEG of the cache's canvas ({error}). Build a new cache."
        ) from None
    return pixels


def _find_frame(content: bytearray) -> int:
    """Where the shape is stated. Only a JFIF header and quantisation tables may come first."""
    marker, at, length = _JFIF, 0, 0
    while marker in (_JFIF, _TABLE):
        at += 2 + length
        marker, length = _SEGMENT.unpack_from(content, at)
    if marker != _FRAME or not content.startswith(_SIGNATURE):
        raise ValueError("it has no baseline frame")
    return at + _SEGMENT.size + 1
