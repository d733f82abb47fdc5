"""Masks and boxes, drawn over an image."""

import colorsys
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from kdcache.specs import IGNORED_PIXEL
from kdcache.store.arrays import Array

_GOLDEN = 0.618034  # steps of this much of the colour wheel keep any few classes apart


def colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.85, 1))


def mask_image(mask: Array) -> Image.Image:
    """A palette image whose values are the classes, as training data has them."""
    if mask.max() > IGNORED_PIXEL:
        return Image.fromarray(mask.astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([x for number in range(IGNORED_PIXEL) for x in colour(number)] + [0] * 3)
    return image


def with_mask(image: Image.Image, mask: Array) -> Image.Image:
    colours = np.array([colour(number) for number in range(mask.max() + 1)], np.uint8)
    colours[IGNORED_PIXEL : IGNORED_PIXEL + 1] = 0
    return Image.blend(image.convert("RGB"), Image.fromarray(colours[mask]), 0.5)


def with_boxes(
    image: Image.Image, boxes: Iterable[tuple[Sequence[float], int, str]]
) -> Image.Image:
    """Each box is its corners, its class and its caption."""
    drawn = image.convert("RGB")
    pen, width = ImageDraw.Draw(drawn), max(1, min(drawn.size) // 200)
    for (left, top, right, bottom), number, caption in boxes:
        pen.rectangle((left, top, right, bottom), outline=colour(number), width=width)
        size = 9 * width
        # Over the box, so that a small object stays in sight, or under a small one at the top edge.
        line = size + 2 * width
        inside_or_under = top + width if bottom - top > 3 * line else bottom
        corner = (left, top - line if top >= line else inside_or_under)
        if caption:
            pen.rectangle(pen.textbbox(corner, caption, font_size=size), colour(number))
            pen.text(corner, caption, "black", font_size=size)
    return drawn
