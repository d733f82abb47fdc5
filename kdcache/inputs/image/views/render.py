"""The one function that turns canvases and parameters into a model's input.

Every operation is continuous in the pixel values, so rounding that differs between devices stays
rounding. A change that moves pixels further must raise RENDERER_VERSION.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.draw import Array, partner_offsets
from kdcache.inputs.image.views.geometry import cut_pixels, send
from kdcache.specs import Preprocessing

RENDERER_VERSION = 1
_MID_GREY = 127.5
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
    count = len(rows)
    with torch.autocast(pixels.device.type, enabled=False):
        if rows.shape[1] == p.GEOMETRY_WIDTH:
            views = cut_pixels(pixels, rows, preprocessing.size)
        else:
            mixed = np.flatnonzero(partner_offsets(rows))
            both = np.vstack([rows[:, : p.IMAGE_WIDTH], rows[mixed, p.PARTNER_IMAGE]])
            views = _change_appearance(
                _as_floats(cut_pixels(pixels, both, preprocessing.size)), both
            )
            views = _mix(views[:count], views[count:], rows, mixed)
        return _normalise(_with_channels(views, preprocessing.channels), preprocessing, layout)


def _as_floats(views: Tensor) -> Tensor:
    return views.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _change_appearance(views: Tensor, rows: Array) -> Tensor:
    if len(warped := np.flatnonzero(rows[:, p.WARP].any(axis=1))):
        chosen = views.index_select(0, send(warped, views))
        for row, view in zip(warped, _warp(chosen, rows[warped, p.WARP]), strict=True):
            views[row] = view
    views = _change_colours(views, rows[:, p.COLOUR])
    for row in np.flatnonzero(rows[:, p.SOLARIZE]):
        fold = 255 * (1 - float(rows[row, p.SOLARIZE]))
        views[row].sub_(fold).abs_().neg_().add_(fold)
    for row in np.flatnonzero(rows[:, p.ERASE].any(axis=1)):
        _patch(views[row], rows[row, p.ERASE]).fill_(_MID_GREY)
    return views


def _warp(views: Tensor, warps: Array) -> Tensor:
    _, height, width, _ = views.shape
    angle, shear_x, shear_y = warps.T
    cos, sin = np.cos(angle), np.sin(angle)
    across = np.stack([cos, (sin + shear_y) * width / height], axis=1)
    down = np.stack([(shear_x - sin) * height / width, cos], axis=1)
    xs, ys = ((torch.arange(n, device=views.device) * 2 + 1) / n - 1 for n in (width, height))
    lines = (send(across, views)[:, None] * xs[:, None]).flatten(1)[:, None]
    steps = send(np.tile(down, width), views)[:, None]
    grid = torch.baddbmm(lines, ys.expand(len(views), -1)[..., None], steps)
    grid = grid.view(-1, height, width, 2)
    warped = F.grid_sample(views.permute(0, 3, 1, 2), grid, align_corners=False)
    return warped.permute(0, 2, 3, 1)


def _change_colours(views: Tensor, changes: Array) -> Tensor:
    count, height, width, channels = views.shape
    matrices, offsets = _colour_transforms(changes, channels)
    # Several pixels to a row, because a product with only three columns does not vectorise.
    pixels = math.gcd(height * width, 4)
    diagonal = np.kron(np.eye(pixels, dtype=np.float32), matrices)
    changed = views.view(count, -1, pixels * channels) @ send(diagonal, views)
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


def _patch(view: Tensor, box: Array) -> Tensor:
    height, width = view.shape[:2]
    top, left, tall, wide = box.tolist()
    return view[
        round(top * height) : round((top + tall) * height),
        round(left * width) : round((left + wide) * width),
    ]


def _mix(views: Tensor, partners: Tensor, rows: Array, mixed: Array) -> Tensor:
    for partner, row in zip(partners, mixed.tolist(), strict=True):
        if share := float(rows[row, p.MIXUP]):
            views[row].lerp_(partner, share)
        else:
            _patch(views[row], rows[row, p.CUTMIX]).copy_(_patch(partner, rows[row, p.CUTMIX]))
    return views


def _with_channels(views: Tensor, channels: int) -> Tensor:
    if views.shape[3] == channels:
        return views
    if channels == 1:
        return views.float() @ send(_LUMA[:, None], views)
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
