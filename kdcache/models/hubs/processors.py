"""What a Hugging Face image processor does, measured on made-up images.

Its settings do not say: each family reads the same keys in its own way.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kdcache.errors import import_extra, reason
from kdcache.specs import Preprocessing

Pixels = NDArray[np.float64]  # height, width, channels

_SQUARE, _WIDE, _TALL = (512, 512), (384, 576), (576, 384)
_COLOUR_TOLERANCE = 1.5  # of 255
_PLACE_TOLERANCE = 0.01  # of the image's side


@dataclass(frozen=True)
class Processor:
    preprocessing: Preprocessing | None = None
    problem: str | None = None
    reduces_labels: bool = False


class _Inexpressible(Exception):
    pass


def read_processor(name: str, channels: int) -> Processor:
    transformers = import_extra("transformers", "hf")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return Processor(problem="it has no image processor that transformers can load")
    reduces = any(getattr(processor, key, False) for key in ("do_reduce_labels", "reduce_labels"))
    try:
        return Processor(measure(processor, channels), None, reduces)
    except _Inexpressible as error:
        return Processor(None, f"its image processor {error}", reduces)
    except Exception as error:  # a processor's code can raise anything
        return Processor(None, f"its image processor fails ({reason(error)})", reduces)


def measure(processor: Any, channels: int) -> Preprocessing:
    def run(shape: tuple[int, int], values: Any) -> Pixels:
        pixels = np.broadcast_to(values, (*shape, channels)).round().astype(np.uint8)
        image = Image.fromarray(pixels) if channels == 3 else pixels
        output = processor(image, return_tensors="pt")["pixel_values"]
        if output.shape[:-2] != (1, channels):
            raise _Inexpressible(f"gives values of shape {tuple(output.shape[1:])} for one image")
        return np.asarray(output[0].permute(1, 2, 0).double())

    black, white = run(_SQUARE, 0), run(_SQUARE, 255)
    height, width = black.shape[:2]
    low = black[height // 2, width // 2]
    gain = white[height // 2, width // 2] - low
    if not (gain > 0).all():
        raise _Inexpressible("does not make brighter pixels larger")

    def seen(shape: tuple[int, int], values: Any) -> Pixels:
        """The processor's output, back in the range 0 to 255."""
        output = run(shape, values)
        if output.shape != black.shape:
            raise _Inexpressible("gives a size that depends on the image's")
        restored: Pixels = 255 * (output - low) / gain
        return restored

    colour = np.array([200, 120, 40][:channels])
    painted = seen(_WIDE, colour)
    bgr = np.abs(painted - colour).max() > _COLOUR_TOLERANCE
    if np.abs(painted - (colour[::-1] if bgr else colour)).max() > _COLOUR_TOLERANCE:
        raise _Inexpressible("pads the image, or does more to colours than scale them")

    def shares(shape: tuple[int, int]) -> tuple[float, float]:
        """How much of an image's height and width is kept."""
        down, across = ((np.arange(side) + 0.5) * 255 / side for side in shape)
        rows, columns = seen(shape, down[:, None, None]), seen(shape, across[:, None])
        return _share(rows.mean((1, 2))), _share(columns.mean((0, 2)))

    return Preprocessing(
        size=(height, width),
        mean=tuple(round(float(value), 6) + 0.0 for value in -low / gain),
        std=tuple(float(f"{value:.6g}") for value in 1 / gain),
        crop_fraction=_crop_fraction({x: shares(x) for x in (_WIDE, _TALL)}, height, width),
        bgr=bool(bgr),
    )


def _share(ramp: Pixels) -> float:
    """From what is left of a ramp that ran from 0 to 255."""
    places = (np.arange(len(ramp)) + 0.5) / len(ramp) - 0.5
    slope, centre = np.polyfit(places, ramp / 255, 1)
    if abs(centre - 0.5) > _PLACE_TOLERANCE + 1 / len(ramp) or slope <= 0:
        raise _Inexpressible("does not keep the middle of the image")
    return float(slope)


def _crop_fraction(
    shares: dict[tuple[int, int], tuple[float, float]], height: int, width: int
) -> float | None:
    if np.allclose(list(shares.values()), 1, atol=_PLACE_TOLERANCE):
        return None
    # Each share as a part of the largest window of the output's shape that the image holds.
    fractions = [
        share * side / (out * min(shape[0] / height, shape[1] / width))
        for shape, pair in shares.items()
        for share, side, out in zip(pair, shape, (height, width), strict=True)
    ]
    side = min(height, width)
    if np.ptp(fractions) > _PLACE_TOLERANCE + 1 / side:
        raise _Inexpressible("stretches the image and then crops it")
    # The image was resized to a whole number of pixels, which makes the fraction exact.
    return min(side / round(side / float(np.median(fractions))), 1.0)
