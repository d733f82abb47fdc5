"""Cutting each row's box out of its canvas: for pixels, and the same for masks and boxes.

Parameters stay on the host, so that choosing what to do never waits for the device.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.draw import Array
from kdcache.specs import IGNORED_PIXEL, UNLABELLED
from kdcache.transfer import to_device

# On the CPU, above this side, resizing images one by one in 8 bits beats batched matrix products.
_LARGE_SIDE = 72
_MIN_VISIBLE = 0.25  # a box is kept while this share of it is in the view


def send(values: Array, like: Tensor) -> Tensor:
    return to_device(values, like.device)


def cut_pixels(pixels: Tensor, rows: Array, size: tuple[int, int]) -> Tensor:
    """(N, H, W, C) uint8 canvases to (N, *size, C) views in [0, 255], antialiased and bilinear."""
    boxes = _pixel_boxes(rows, pixels.shape[1], pixels.shape[2])
    flips = rows[:, p.FLIP] > 0
    if (margin := _overhang(boxes, pixels.shape[1], pixels.shape[2])) > 0:
        pixels = F.pad(pixels, (0, 0, margin, margin, margin, margin))
        boxes[:, :2] += margin
    if (boxes[:, 2:] == size).all():
        return _copy(pixels, boxes, flips, size)
    if pixels.is_cpu and max(size) > _LARGE_SIDE:
        return _resize_each(pixels, boxes, flips, size)
    return _resize_batch(pixels, boxes, flips, size)


def _pixel_boxes(rows: Array, height: int, width: int) -> Array:
    return np.asarray((rows[:, p.BOX] * [height, width, height, width]).round(), np.int64)


def _overhang(boxes: Array, height: int, width: int) -> int:
    return int(max(-boxes[:, :2].min(), (boxes[:, :2] + boxes[:, 2:] - [height, width]).max()))


def _copy(pixels: Tensor, boxes: Array, flips: Array, size: tuple[int, int]) -> Tensor:
    if pixels.shape[1:3] == size and not flips.any():
        return pixels
    count, height, width, channels = pixels.shape
    # Each line of a view is one run of bytes, which is far faster to gather than single pixels.
    lines = (np.arange(count) * height + boxes[:, 0])[:, None] + np.arange(size[0])
    starts = (lines * width + boxes[:, 1:2]) * channels
    runs = pixels.reshape(-1).unfold(0, size[1] * channels, 1)
    views = torch.from_numpy(runs.numpy()[starts]) if pixels.is_cpu else runs[send(starts, pixels)]
    views, flipped = views.view(count, *size, channels), send(np.flatnonzero(flips), pixels)
    return views.index_copy_(0, flipped, views.index_select(0, flipped).flip(2))


def _resize_each(pixels: Tensor, boxes: Array, flips: Array, size: tuple[int, int]) -> Tensor:
    views = pixels.new_empty(len(pixels), *size, pixels.shape[3])
    for row, (top, left, height, width) in enumerate(boxes.tolist()):
        crop = pixels[row : row + 1, top : top + height, left : left + width]
        crop = crop.flip(2) if flips[row] else crop.contiguous()
        resized = F.interpolate(crop.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
        views[row] = resized[0].permute(1, 2, 0)
    return views


def _resize_batch(pixels: Tensor, boxes: Array, flips: Array, size: tuple[int, int]) -> Tensor:
    count, height, width, channels = pixels.shape
    edges = send(boxes.astype(np.float32), pixels)
    vertical = _filters(edges[:, 0], edges[:, 2], height, size[0], np.zeros_like(flips))
    horizontal = _filters(edges[:, 1], edges[:, 3], width, size[1], flips)
    tall = vertical @ pixels.float().view(count, height, -1)
    tall = tall.view(count, size[0], width, channels).transpose(1, 2).reshape(count, width, -1)
    return (horizontal @ tall).view(count, size[1], size[0], channels).transpose(1, 2)


def _filters(start: Tensor, length: Tensor, source: int, target: int, flips: Array) -> Tensor:
    """(N, target, source) triangle filters over [start, start + length), as Pillow's BILINEAR."""
    start, length = start[:, None, None], length[:, None, None]
    centres = start + send(_centres(target, flips), start)[:, :, None] * length
    taps = torch.arange(source, device=start.device) + 0.5
    weights = (taps - centres).abs_().div_(-(length / target).clamp(min=1)).add_(1).clamp_(min=0)
    weights.mul_((taps > start) & (taps < start + length))
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _centres(count: int, flips: Array) -> Array:
    """Where in its box, from 0 to 1, each of a view's `count` pixels lies."""
    centres = (np.arange(count, dtype=np.float32) + 0.5) / count
    return np.where(flips[:, None], centres[::-1], centres)


def cut_masks(masks: Tensor, rows: Array, size: tuple[int, int]) -> Tensor:
    """(N, H, W) masks to (N, *size): each pixel takes the class under its centre."""
    count, height, width = masks.shape
    boxes = _pixel_boxes(rows, height, width)
    flips = rows[:, p.FLIP] > 0
    ys = boxes[:, :1] + np.floor(_centres(size[0], np.zeros_like(flips)) * boxes[:, 2:3])
    xs = boxes[:, 1:2] + np.floor(_centres(size[1], flips) * boxes[:, 3:4])
    framed = F.pad(masks, (1, 1, 1, 1), value=IGNORED_PIXEL)
    y = ys.clip(-1, height).astype(np.int64) + 1 + np.arange(count)[:, None] * (height + 2)
    x = send(xs.clip(-1, width).astype(np.int64) + 1, masks)
    lines = framed.flatten(0, 1).index_select(0, send(y.ravel(), masks)).view(count, size[0], -1)
    return lines.gather(2, x[:, None].expand(count, *size)).long()


def cut_boxes(boxes: Tensor, rows: Array, size: tuple[int, int]) -> Tensor:
    """(N, M, 5) boxes in shares of the canvas to pixels of the view. Hidden ones get class -1."""
    top, left, height, width, flip = send(rows[:, : p.GEOMETRY_WIDTH], boxes).T[:, :, None, None]
    xs = (boxes[..., 0:3:2] - left) / width
    xs = torch.where(flip > 0, 1 - xs.flip(2), xs)
    ys = (boxes[..., 1:4:2] - top) / height
    whole = xs.diff() * ys.diff()
    xs, ys = xs.clamp(0, 1), ys.clamp(0, 1)
    labels = torch.where(xs.diff() * ys.diff() > _MIN_VISIBLE * whole, boxes[..., 4:], UNLABELLED)
    corners = torch.stack([xs * size[1], ys * size[0]], dim=3).flatten(2)
    return torch.cat([corners, labels], dim=2)
