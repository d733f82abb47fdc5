"""The columns of a row of view parameters. docs/views.md describes each.

A row's width says which columns it has. Boxes are (top, left, height, width) as shares of the
canvas or of the view.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BOX = slice(0, 4)
ORIENTATION = 4  # a sum of these three, which apply in this order
FLIP, VFLIP, TRANSPOSE = 1, 2, 4
GEOMETRY_WIDTH = 5

WARP = slice(5, 8)  # rotation in radians, horizontal shear, vertical shear
COLOUR = slice(8, 12)  # changes of brightness, contrast and saturation; hue in radians
SATURATION = 10
SOLARISE = 12
ERASE = slice(13, 17)
BLUR = 17  # the standard deviation in pixels of the view
IMAGE_WIDTH = 18

# Rows that mix have the columns before BLUR, then these.
PARTNER = 17  # the mix partner's slot minus the row's own; 0 for none
MIXUP = 18  # the partner's share of each pixel
CUTMIX = slice(19, 23)
MIXED_WIDTH = 40
MIXED_BLUR_WIDTH = 42
# Where the IMAGE_WIDTH columns of each of the two images are, in a row of MIXED_BLUR_WIDTH.
OWN_IMAGE = np.r_[:BLUR, MIXED_WIDTH]
PARTNER_IMAGE = np.r_[CUTMIX.stop : MIXED_WIDTH, MIXED_WIDTH + 1]

# Partners come from the same run of this many slots, so that one read fetches both images.
MIX_GROUP = 64


def has_partners(rows: Array) -> bool:
    return bool(rows.shape[1] >= MIXED_WIDTH)


def pixel_boxes(rows: Array, height: int, width: int) -> Array:
    """Each row's box in whole pixels of a canvas."""
    return np.asarray((rows[:, BOX] * [height, width, height, width]).round(), np.int64)


def oriented(rows: Array, bit: int) -> Array:
    """Which rows have FLIP, VFLIP or TRANSPOSE."""
    return rows[:, ORIENTATION].astype(np.int64) & bit > 0


def _widened(rows: Array, width: int) -> Array:
    """Columns that are not stored are 0, which changes nothing."""
    return np.hstack([rows, np.zeros((len(rows), width - rows.shape[1]), rows.dtype)])


def own_images(rows: Array) -> Array:
    """The IMAGE_WIDTH columns of each row's own image, from rows of any width."""
    if has_partners(rows):
        return _widened(rows, MIXED_BLUR_WIDTH)[:, OWN_IMAGE]
    return _widened(rows, IMAGE_WIDTH)


def partner_images(rows: Array) -> Array:
    return _widened(rows, MIXED_BLUR_WIDTH)[:, PARTNER_IMAGE]
