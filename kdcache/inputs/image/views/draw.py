"""Augmentation presets, and drawing their parameters."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdcache.inputs.image.views import parameters as p
from kdcache.specs import Canvas, Preprocessing, PresetName

Array = NDArray[Any]
# A crop is enlarged, so the canvas keeps more detail than the model's input has.
_CANVAS_MARGIN = 9 / 7


@dataclass(frozen=True)
class Augment:
    shift: float = 0.0  # the largest shift, as a share of the side
    min_area: float | None = None  # of a random resized crop
    flip: bool = False
    strong: bool = False

    @property
    def mixes(self) -> bool:
        return self.strong

    @property
    def width(self) -> int:
        return p.MIXED_WIDTH if self.strong else p.GEOMETRY_WIDTH


PRESETS: dict[PresetName, Augment] = {
    "none": Augment(),
    "shift": Augment(shift=1 / 14),
    "shift-flip": Augment(shift=1 / 8, flip=True),
    "crop": Augment(min_area=0.6),
    "imagenet": Augment(min_area=0.08, flip=True),
    "strong": Augment(min_area=0.08, flip=True, strong=True),
}


def parse_augment(text: str) -> Augment:
    return {str(name): preset for name, preset in PRESETS.items()}[text]


def plain_canvas(preprocessing: Preprocessing) -> Canvas:
    """The canvas that is itself the model's unaugmented input."""
    return Canvas(
        size=preprocessing.size,
        channels=1 if preprocessing.channels == 1 else 3,
        crop_fraction=preprocessing.crop_fraction,
    )


def choose_canvas(
    preset: Augment, preprocessing: Preprocessing, largest: tuple[int, int]
) -> Canvas:
    """No larger than the largest image, since enlarging can wait for the renderer."""
    height, width = preprocessing.size
    canvas = plain_canvas(preprocessing)
    if preset.min_area is None:
        scale = min(1, max(largest[0] / height, largest[1] / width))
        size = (max(round(height * scale), 1), max(round(width * scale), 1))
        return canvas.model_copy(update={"size": size})
    size = (
        min(round(height * _CANVAS_MARGIN), largest[0]),
        min(round(width * _CANVAS_MARGIN), largest[1]),
    )
    return canvas.model_copy(update={"size": size, "crop_fraction": None})


def draw(
    preset: Augment,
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
    rows = np.zeros((count, preset.width), np.float32)
    rows[:, p.BOX] = _boxes(preset, rng, np.array(canvas.size), aspects)
    if preset.flip:
        rows[:, p.FLIP] = rng.random(count) < 0.5
    if preset.strong:
        _draw_appearance(rows, rng)
        _draw_mixing(rows, rng, np.arange(count) if positions is None else positions)
    return rows


def _boxes(preset: Augment, rng: np.random.Generator, size: Array, aspects: Array) -> Array:
    """Edges fall on whole pixels of the canvas."""
    count = len(aspects)
    if preset.min_area is None:
        reach = np.maximum((size * preset.shift + 1e-6).astype(int), preset.shift > 0)
        corner = rng.integers(-reach, reach + 1, (count, 2))
        return np.hstack([corner / size, np.ones((count, 2))])
    area = rng.uniform(preset.min_area, 1, count)
    stretch = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), count)) / aspects
    sides = np.sqrt(np.stack([area / stretch, area * stretch], axis=1))
    sides /= np.maximum(sides.max(axis=1, keepdims=True), 1)
    pixels = np.maximum((sides * size).round().astype(int), 1)
    corner = rng.integers(0, size - pixels + 1)
    return np.hstack([corner / size, pixels / size])


def _draw_appearance(rows: Array, rng: np.random.Generator) -> None:
    """Colour jitter, two of eight operations in the manner of RandAugment, and erasing."""
    count = len(rows)
    # Rotation, two shears, brightness, contrast, saturation, hue, solarisation.
    reach = np.array([math.radians(30), 0.3, 0.3, 0.4, 0.4, 0.6, 0.4, 0.4])
    chosen = rng.random((count, 8)).argsort(axis=1) < 2
    applied = chosen & (rng.random((count, 8)) < 0.5)
    amounts = applied * rng.uniform(-reach, reach, (count, 8))
    rows[:, p.WARP] = amounts[:, :3]
    rows[:, p.COLOUR] = amounts[:, 3:7] + rng.uniform(-0.2, 0.2, (count, 4)) * [1, 1, 1, 0]
    rows[:, p.SOLARIZE] = np.abs(amounts[:, 7])
    erased = rng.random((count, 1)) < 0.25
    rows[:, p.ERASE] = erased * _patches(rng, rng.uniform(0.02, 0.25, count))


def _draw_mixing(rows: Array, rng: np.random.Generator, positions: Array) -> None:
    """A quarter of the rows get mixup and a quarter cutmix. A row's own image always leads."""
    count = len(rows)
    groups = positions // p.MIX_GROUP
    first = groups.searchsorted(groups, "left")
    members = groups.searchsorted(groups, "right") - first
    steps = rng.integers(1, np.maximum(members, 2))
    partners = first + (np.arange(count) - first + steps) % members
    kind = np.where(members > 1, rng.integers(0, 4, count), -1)
    mixup, cutmix = kind == 0, kind == 1
    share = rng.beta(0.8, 0.8, count)
    share = np.minimum(share, 1 - share)
    mixed = mixup | cutmix
    rows[:, p.PARTNER] = mixed * (positions[partners] - positions)
    rows[:, p.MIXUP] = mixup * share
    rows[:, p.CUTMIX] = cutmix[:, None] * _patches(rng, share)
    rows[:, p.PARTNER_IMAGE] = mixed[:, None] * rows[partners, : p.IMAGE_WIDTH]


def _patches(rng: np.random.Generator, areas: Array) -> Array:
    stretch = np.exp(rng.uniform(-0.6, 0.6, len(areas)))
    sides = np.sqrt(np.stack([areas * stretch, areas / stretch], axis=1))
    return np.hstack([rng.random(sides.shape) * (1 - sides), sides])


def partner_offsets(rows: Array) -> Array:
    if rows.shape[1] < p.MIXED_WIDTH:
        return np.zeros(len(rows), np.int64)
    return rows[:, p.PARTNER].astype(np.int64)


def partner_shares(rows: Array) -> Array:
    """How much of each view shows the partner."""
    return np.asarray(rows[:, p.MIXUP] + rows[:, p.CUTMIX][:, 2:].prod(axis=1))
