"""The one function that turns canvases and parameters into a model's input.

Every operation is continuous in the pixel values, so rounding that differs between devices stays
rounding. A change that moves pixels further must raise RENDERER_VERSION.
"""

import math

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.draw import partner_offsets
from kdcache.inputs.image.views.geometry import cut_pixels, erase, warp
from kdcache.inputs.image.views.parameters import Array
from kdcache.inputs.image.views.tensors import adjust_rows, paste, product, replace_rows, send
from kdcache.specs import Preprocessing

RENDERER_VERSION = 1
_MID_GREY = 127.5
_BLUR_REACH = 3  # in standard deviations
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def render(
    pixels: Tensor,
    rows: Array,
    preprocessing: Preprocessing,
    layout: torch.memory_format = torch.channels_last,
) -> Tensor:
    """(N, C, H, W) float32 images, in the memory format `layout`.

    `pixels` holds a uint8 canvas for each row, followed by one for each row that has a partner.
    """
    with torch.autocast(pixels.device.type, enabled=False):
        if rows.shape[1] == p.GEOMETRY_WIDTH:
            views = cut_pixels(pixels, rows, preprocessing.size)
        else:
            mixed, images = np.flatnonzero(partner_offsets(rows)), _images(rows)
            views = _as_floats(cut_pixels(pixels, images, preprocessing.size))
            views = _change_appearance(views, images)
            views, partners = views[: len(rows)], views[len(rows) :]
            if len(mixed):
                _mix(views, partners, rows[mixed], mixed)
        return _normalise(_with_channels(views, preprocessing), preprocessing, layout)


def _images(rows: Array) -> Array:
    """The parameters of each canvas that `render` is given."""
    return np.vstack([p.own_images(rows), p.partner_images(rows[partner_offsets(rows) != 0])])


def lines_shown(rows: Array, height: int, width: int) -> Array:
    """How far down `render` looks in each canvas."""
    boxes = p.pixel_boxes(_images(rows), height, width)
    return (boxes[:, 0] + boxes[:, 2]).clip(0, height)


def _as_floats(views: Tensor) -> Tensor:
    return views.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _change_appearance(views: Tensor, rows: Array) -> Tensor:
    warp(views, rows[:, p.WARP], "bilinear")
    if rows[:, p.COLOUR].any():
        views = _change_colours(views, rows[:, p.COLOUR])
    folded = np.flatnonzero(rows[:, p.SOLARISE])
    adjust_rows(views, folded, 255 * (1 - rows[folded, p.SOLARISE].astype(np.float64)), _fold)
    blurred = np.flatnonzero(rows[:, p.BLUR])
    replace_rows(views, blurred, lambda part: _blur(part, rows[blurred, p.BLUR]))
    erase(views, rows[:, p.ERASE], _MID_GREY)
    return views


def _fold(views: Tensor, level: Tensor | float, _: object) -> Tensor:
    return views.sub_(level).abs_().neg_().add_(level)


def _blur(views: Tensor, deviations: Array) -> Tensor:
    """A Gaussian, with the edges repeated. By sums, since a convolution may run in TF32."""
    deviations = deviations.astype(np.float64)[:, None]
    reaches = np.ceil(_BLUR_REACH * deviations)
    reach = int(reaches.max())
    taps = np.arange(-reach, reach + 1)
    bells = np.exp(-0.5 * (taps / deviations) ** 2) * (np.abs(taps) <= reaches)
    bells[bells < 1e-12] = 0  # the CPU is very slow on numbers near float32's smallest
    bells /= bells.sum(axis=1, keepdims=True)
    weights = send(bells.T.astype(np.float32), views)[:, :, None, None, None]
    for axis in (1, 2):
        side = views.shape[axis]
        edges = [views.narrow(axis, at, 1) for at in (0, side - 1)]
        padded = torch.cat([*[edges[0]] * reach, views, *[edges[1]] * reach], axis)
        views = torch.zeros_like(views)
        for tap, weight in enumerate(weights):
            views.addcmul_(padded.narrow(axis, tap, side), weight)
    return views


def _change_colours(views: Tensor, changes: Array) -> Tensor:
    count, height, width, channels = views.shape
    matrices, offsets = _colour_transforms(changes, channels)
    # Several pixels to a row, because a product with only three columns does not vectorise.
    pixels = math.gcd(height * width, 4)
    diagonal = np.kron(np.eye(pixels, dtype=np.float32), matrices)
    changed = product(views.view(count, -1, pixels * channels), send(diagonal, views))
    return changed.add_(send(offsets, views)).clamp_(0, 255).view(views.shape)


def _colour_transforms(changes: Array, channels: int) -> tuple[Array, Array]:
    """All four colour changes as one matrix and offset for each row."""
    brightness, contrast, saturation, hue = changes.T[:, :, None, None]
    matrices = np.ones_like(hue)
    if channels == 3:
        identity = np.eye(3, dtype=np.float32)
        cross = np.cross(identity, np.full(3, 3**-0.5, np.float32))
        turn = np.cos(hue) * identity + np.sin(hue) * cross + (1 - np.cos(hue)) / 3
        matrices = ((1 + saturation) * identity - saturation * _LUMA[:, None]) @ turn
    return matrices * (1 + brightness) * (1 + contrast), -contrast * np.float32(_MID_GREY)


def _mix(views: Tensor, partners: Tensor, rows: Array, mixed: Array) -> None:
    """`partners` and `rows` are those of the views at the indices `mixed`."""
    paste(views, mixed, rows[:, p.CUTMIX], partners)
    adjust_rows(
        views, mixed, rows[:, p.MIXUP], lambda view, share, at: view.lerp_(partners[at], share)
    )


def _with_channels(views: Tensor, preprocessing: Preprocessing) -> Tensor:
    if views.shape[3] == preprocessing.channels:
        return views.flip(3) if preprocessing.bgr else views
    if preprocessing.channels == 1:
        return product(views.float(), send(_LUMA[:, None], views))
    return views.repeat(1, 1, 1, 3)


def _normalise(views: Tensor, preprocessing: Preprocessing, layout: torch.memory_format) -> Tensor:
    """(N, H, W, C) views of any type to images, with at most one copy."""
    count, height, width, channels = views.shape
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    factors = np.array([-mean / std, 1 / (255 * std)], np.float32)
    if layout == torch.channels_last:
        # Tiled over a whole line, because broadcasting over three channels does not vectorise.
        runs, factors = _as_floats(views).flatten(2), np.tile(factors, width)
        images = runs.view(views.shape).permute(0, 3, 1, 2)
    else:
        runs, factors = _as_floats(views.permute(0, 3, 1, 2)).flatten(2), factors[..., None]
        # Through one dimension, or grey images keep strides that read as channels-last.
        images = runs.flatten().view(count, channels, height, width)
    offset, scale = send(factors, views)
    runs.mul_(scale).add_(offset)
    return images
