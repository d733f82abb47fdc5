"""Drawing the parameters of views.

An operation that is off takes no random numbers. The order of the draws is part of a cache's
format, since a cache that is repaired or resumed draws its rows again.
"""

import math

import numpy as np

from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.augment import OPERATIONS, Augment
from kdcache.inputs.image.views.parameters import Array
from kdcache.specs import Canvas, Preprocessing

# A crop is enlarged, so the canvas keeps more detail than the model's input has: enough for the
# smallest crop, within these bounds. Beyond the second, few photos have more to keep.
_LEAST_MARGIN, _MOST_MARGIN = 9 / 7, 12 / 7
_JITTER = 1 / 16
# The orientations that turn a view by 0 to 3 quarters.
_TURNS = np.array([0, p.FLIP | p.TRANSPOSE, p.FLIP | p.VFLIP, p.VFLIP | p.TRANSPOSE])
# How far randaugment takes brightness, contrast, saturation and hue at the default `colour`.
_PICKED_COLOUR = np.array([0.4, 0.4, 0.6, 0.4])


def plain_canvas(preprocessing: Preprocessing) -> Canvas:
    """The canvas that is itself the model's unaugmented input."""
    return Canvas(
        size=preprocessing.size,
        channels=1 if preprocessing.channels == 1 else 3,
        crop_fraction=preprocessing.crop_fraction,
    )


def choose_canvas(
    augment: Augment, preprocessing: Preprocessing, largest: tuple[int, int]
) -> Canvas:
    """No larger than the largest image, since enlarging can wait for the renderer."""
    height, width = preprocessing.size
    canvas = plain_canvas(preprocessing)
    if not augment.crop:
        scale = min(1, max(largest[0] / height, largest[1] / width))
        size = (max(round(height * scale), 1), max(round(width * scale), 1))
        return canvas.model_copy(update={"size": size})
    sevenths = round(7 / math.sqrt(augment.crop))  # of 224, these are whole blocks of a JPEG
    margin = min(max(sevenths / 7, _LEAST_MARGIN), _MOST_MARGIN)
    size = (min(round(height * margin), largest[0]), min(round(width * margin), largest[1]))
    return canvas.model_copy(update={"size": size, "crop_fraction": None})


def draw(
    augment: Augment,
    rng: np.random.Generator,
    canvas: Canvas,
    aspects: Array,
    positions: Array | None = None,
) -> Array:
    """One row of float32 parameters for each image.

    `aspects` is each image's width over height, divided by the view's. `positions` are the images'
    slots, rising; they default to 0, 1, 2...
    """
    count = len(aspects)
    rows = np.zeros((count, p.IMAGE_WIDTH), np.float32)
    rows[:, p.BOX] = _boxes(augment, rng, np.array(canvas.size), aspects)
    rows[:, p.ORIENTATION] = _orientations(augment, rng, count)
    if augment.width > p.GEOMETRY_WIDTH:
        _draw_appearance(augment, rng, rows)
    if augment.mixes:
        rows = _mixed(augment, rng, rows, np.arange(count) if positions is None else positions)
    return np.ascontiguousarray(rows[:, : augment.width])


def jitter(rows: Array, rng: np.random.Generator, canvas: Canvas) -> Array:
    """A copy of `rows` with each box moved a little, by whole pixels of the canvas."""
    size = np.array(canvas.size)
    corner, sides = np.hsplit(p.pixel_boxes(rows, *canvas.size), 2)
    reach, room = (sides * _JITTER).astype(int), size - sides
    stays_inside = (room > 0) & (corner >= 0) & (corner <= room)
    lowest = np.where(stays_inside, np.maximum(corner - reach, 0), corner - reach)
    highest = np.where(stays_inside, np.minimum(corner + reach, room), corner + reach)
    moved = rows.copy()
    moved[:, :2] = rng.integers(lowest, highest + 1) / size
    return moved


def _happens(chance: float, rng: np.random.Generator, count: int) -> Array:
    return rng.random(count) < chance if chance else np.zeros(count, bool)


def _boxes(augment: Augment, rng: np.random.Generator, size: Array, aspects: Array) -> Array:
    """Edges fall on whole pixels of the canvas."""
    count = len(aspects)
    corner, pixels = np.zeros((count, 2), int), np.tile(size, (count, 1))
    if augment.crop:
        area = rng.uniform(augment.crop, augment.largest_crop, count)
        stretch = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), count)) / aspects
        sides = np.sqrt(np.stack([area / stretch, area * stretch], axis=1))
        sides /= np.maximum(sides.max(axis=1, keepdims=True), 1)
        pixels = np.maximum((sides * size).round().astype(int), 1)
        corner = rng.integers(0, size - pixels + 1)
    if augment.shift:
        reach = np.maximum((pixels * augment.shift + 1e-6).astype(int), 1)
        corner += rng.integers(-reach, reach + 1)
    return np.hstack([corner / size, pixels / size])


def _orientations(augment: Augment, rng: np.random.Generator, count: int) -> Array:
    codes = p.FLIP * _happens(augment.flip, rng, count)
    codes |= p.VFLIP * _happens(augment.vflip, rng, count)
    if augment.rot90:
        codes ^= _happens(augment.rot90, rng, count) * rng.choice(_TURNS, count)
    return codes


def _draw_appearance(augment: Augment, rng: np.random.Generator, rows: Array) -> None:
    count = len(rows)
    warp = [math.radians(augment.rotate), augment.shear, augment.shear]
    if augment.randaugment:
        colour = _PICKED_COLOUR * (augment.colour / OPERATIONS["colour"].default)
        reach = np.array([*warp, *colour, augment.solarise])
        picked = rng.random((count, 8)).argsort(axis=1) < 2
        applied = picked & (rng.random((count, 8)) < augment.randaugment)
        amounts = applied * rng.uniform(-reach, reach, (count, 8))
        amounts[:, 3:7] += rng.uniform(-augment.colour, augment.colour, (count, 4)) * [1, 1, 1, 0]
    else:
        reach = np.array([*warp, *[augment.colour] * 4, augment.solarise])
        amounts, on = np.zeros((count, 8)), reach > 0
        amounts[:, on] = rng.uniform(-reach[on], reach[on], (count, on.sum()))
    amounts[:, 3:6] = amounts[:, 3:6].clip(min=-1)  # any lower would give a negative image
    rows[:, p.WARP], rows[:, p.COLOUR] = amounts[:, :3], amounts[:, 3:7]
    rows[:, p.SOLARISE] = np.abs(amounts[:, 7])
    rows[_happens(augment.greyscale, rng, count), p.SATURATION] = -1
    if augment.blur:
        rows[:, p.BLUR] = rng.uniform(0, augment.blur, count)
    if augment.erase:
        erased = _happens(augment.erase, rng, count)
        rows[:, p.ERASE] = erased[:, None] * _patches(rng, rng.uniform(0.02, 0.25, count))


def _mixed(augment: Augment, rng: np.random.Generator, images: Array, positions: Array) -> Array:
    """Rows that pair some of `images` with another. A row's own image always leads."""
    count = len(images)
    groups = positions // p.MIX_GROUP
    first = groups.searchsorted(groups, "left")
    members = groups.searchsorted(groups, "right") - first
    steps = rng.integers(1, np.maximum(members, 2))
    partners = first + (np.arange(count) - first + steps) % members
    lot = rng.integers(0, 1 << 16, count) / (1 << 16)
    mixed = (members > 1) & (lot < augment.mixup + augment.cutmix)
    mixup = mixed & (lot < augment.mixup)
    share = rng.beta(0.8, 0.8, count)
    share = np.minimum(share, 1 - share)
    rows = np.zeros((count, p.MIXED_BLUR_WIDTH), np.float32)
    rows[:, p.OWN_IMAGE] = images
    rows[:, p.PARTNER] = mixed * (positions[partners] - positions)
    rows[:, p.MIXUP] = mixup * share
    rows[:, p.CUTMIX] = (mixed & ~mixup)[:, None] * _patches(rng, share)
    rows[:, p.PARTNER_IMAGE] = mixed[:, None] * images[partners]
    return rows


def _patches(rng: np.random.Generator, areas: Array) -> Array:
    stretch = np.exp(rng.uniform(-0.6, 0.6, len(areas)))
    sides = np.sqrt(np.stack([areas * stretch, areas / stretch], axis=1))
    return np.hstack([rng.random(sides.shape) * (1 - sides), sides])


def partner_offsets(rows: Array) -> Array:
    if not p.has_partners(rows):
        return np.zeros(len(rows), np.int64)
    return rows[:, p.PARTNER].astype(np.int64)


def partner_shares(rows: Array) -> Array:
    """How much of each view shows the partner."""
    if not p.has_partners(rows):
        return np.zeros(len(rows), np.float32)
    return np.asarray(rows[:, p.MIXUP] + rows[:, p.CUTMIX][:, 2:].prod(axis=1))
