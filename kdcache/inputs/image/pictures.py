"""Images as Pillow has them, for pages and drawn predictions."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from kdcache.inputs.image.decoding import to_canvas
from kdcache.inputs.source import Array, Source
from kdcache.specs import Canvas, Preprocessing

_HEAT = (255, 60, 0)


def as_picture(pixels: Array) -> Image.Image:
    """From uint8 (height, width, channels)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def whole(source: Source, key: str) -> Image.Image:
    """Upright, and at its own size."""
    height, width, _ = source.measure(content := source.read(key))
    canvas = Canvas.model_construct(size=(height, width), channels=3, crop_fraction=None)
    return as_picture(to_canvas(content, canvas, source.reading.pixel_range))


def view_picture(image: Tensor, preprocessing: Preprocessing) -> Image.Image:
    """A model's input, with its normalisation undone."""
    levels = (image.permute(1, 2, 0).numpy() * preprocessing.std + preprocessing.mean) * 255
    return as_picture(
        levels[..., :: -1 if preprocessing.bgr else 1].round().clip(0, 255).astype(np.uint8)
    )


def with_heat(picture: Image.Image, heat: Tensor) -> Image.Image:
    """From its least to its greatest value, since a LayerNorm leaves all positions nearly equal."""
    heat = heat - heat.min()
    heat = F.interpolate(heat[None, None], picture.size[::-1], mode="bilinear")[0, 0]
    shares = (0.7 * 255 * heat / heat.max().clamp(min=1e-12)).to(torch.uint8).numpy()
    dimmed = picture.point(lambda level: 0.7 * level)
    return Image.composite(Image.new("RGB", picture.size, _HEAT), dimmed, Image.fromarray(shares))
