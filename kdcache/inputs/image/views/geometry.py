"""Where each pixel of a view comes from: for pixels, and the same for masks and boxes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.parameters import Array
from kdcache.inputs.image.views.tensors import paste, patch_edges, product, replace_rows, send
from kdcache.specs import IGNORED_PIXEL, UNLABELLED

# On the CPU, above this side, resizing images one by one in 8 bits beats batched matrix products.
_LARGE_SIDE = 72
_MIN_VISIBLE = 0.25  # a box is kept while this share of it is in the view


def cut_pixels(pixels: Tensor, rows: Array, size: tuple[int, int]) -> Tensor:
    """(N, H, W, C) uint8 canvases to (N, *size, C) views in [0, 255], antialiased and bilinear."""
    boxes = p.pixel_boxes(rows, pixels.shape[1], pixels.shape[2])
    flips = p.oriented(rows, p.FLIP)
    if (margin := _overhang(boxes, pixels.shape[1], pixels.shape[2])) > 0:
        pixels = F.pad(pixels, (0, 0, margin, margin, margin, margin))
        boxes[:, :2] += margin
    if (boxes[:, 2:] == size).all():
        views = _copy(pixels, boxes, flips, size)
    elif pixels.is_cpu and max(size) > _LARGE_SIDE:
        views = _resize_each(pixels, boxes, flips, size)
    else:
        views = _resize_batch(pixels, boxes, flips, size)
    return _turn(views, rows, 0)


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
    tall = pixels.float().view(count, height, -1)
    tall = _resize_lines(tall, boxes[:, 0], boxes[:, 2], size[0], np.zeros_like(flips))
    wide = tall.view(count, size[0], width, channels).transpose(1, 2).reshape(count, width, -1)
    wide = _resize_lines(wide, boxes[:, 1], boxes[:, 3], size[1], flips)
    return wide.view(count, size[1], size[0], channels).transpose(1, 2)


def _resize_lines(
    lines: Tensor, starts: Array, lengths: Array, target: int, flips: Array
) -> Tensor:
    """(N, source, M) to (N, target, M), by Pillow's BILINEAR filter over a range of each."""
    count, source, _ = lines.shape
    start, length = send(np.stack([starts, lengths]).astype(np.float32), lines)[:, :, None, None]
    centres = start + send(_centres(target, flips), lines)[:, :, None] * length
    reach = (length / target).clamp(min=1)
    if lines.is_cuda:  # only the lines in reach: a product with all would mostly multiply zeros
        steps = torch.arange(math.ceil(2 * max(lengths.max() / target, 1)), device=lines.device)
        taps = (centres - reach + 0.5).floor_() + steps + 0.5
    else:
        taps = torch.arange(source, device=lines.device) + 0.5
    weights = (taps - centres).abs_().div_(-reach).add_(1).clamp_(min=0)
    weights.mul_((taps > start) & (taps < start + length))
    weights.div_(weights.sum(dim=2, keepdim=True))
    if not lines.is_cuda:
        return product(weights, lines)
    firsts = send(np.arange(count)[:, None, None] * source, lines)
    chosen = (taps.long().clamp_(0, source - 1) + firsts).flatten(0, 1)
    sums = F.embedding_bag(
        chosen, lines.flatten(0, 1), mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return sums.view(count, target, -1)


def _centres(count: int, flips: Array) -> Array:
    """Where in its box, from 0 to 1, each of a view's `count` pixels lies."""
    centres = (np.arange(count, dtype=np.float32) + 0.5) / count
    return np.where(flips[:, None], centres[::-1], centres)


def _turn(views: Tensor, rows: Array, fill: int) -> Tensor:
    """The rest of the orientation of (N, H, W, C) views, which were cut with their FLIP."""
    if rows[:, p.ORIENTATION].max() <= p.FLIP:
        return views
    views = views.clone(memory_format=torch.contiguous_format)  # they may be the canvases
    down, across = _transposed_corner(*views.shape[1:3])
    excess = views.shape[2] - views.shape[1]
    padding = (0, 0, across, excess - across, down, -excess - down)
    replace_rows(views, np.flatnonzero(p.oriented(rows, p.VFLIP)), lambda part: part.flip(1))
    replace_rows(
        views,
        np.flatnonzero(p.oriented(rows, p.TRANSPOSE)),
        lambda part: F.pad(part.transpose(1, 2), padding, value=fill),
    )
    return views


def _transposed_corner(height: int, width: int) -> tuple[int, int]:
    """The top and left of a transposed picture that is centred in its view."""
    return (height - width) // 2, (width - height) // 2


def warp(views: Tensor, warps: Array, mode: str) -> None:
    """Rotate and shear (N, H, W, C) float views in place. What comes from outside is 0."""
    chosen = np.flatnonzero(warps.any(axis=1))

    def sample(part: Tensor) -> Tensor:
        grid = _warp_grid(warps[chosen], part)
        warped = F.grid_sample(part.permute(0, 3, 1, 2), grid, mode, align_corners=False)
        return warped.permute(0, 2, 3, 1)

    replace_rows(views, chosen, sample)


def _warp_grid(warps: Array, views: Tensor) -> Tensor:
    count, height, width, _ = views.shape
    angle, shear_x, shear_y = warps.T
    cos, sin = np.cos(angle), np.sin(angle)
    across = np.stack([cos, (sin + shear_y) * width / height], axis=1)
    down = np.stack([(shear_x - sin) * height / width, cos], axis=1)
    xs, ys = ((torch.arange(n, device=views.device) * 2 + 1) / n - 1 for n in (width, height))
    lines = (send(across, views)[:, None] * xs[:, None]).flatten(1)[:, None]
    steps = send(np.tile(down, width), views)[:, None]
    return (ys[:, None] * steps).add_(lines).view(count, height, width, 2)


def erase(views: Tensor, boxes: Array, fill: float) -> None:
    chosen = np.flatnonzero(boxes.any(axis=1))
    paste(views, chosen, boxes[chosen], fill)


def cut_masks(masks: Tensor, rows: Array, size: tuple[int, int]) -> Tensor:
    """(N, H, W) masks to (N, *size): each pixel takes the class under its centre."""
    count, height, width = masks.shape
    boxes = p.pixel_boxes(rows, height, width)
    flips = p.oriented(rows, p.FLIP)
    ys = boxes[:, :1] + np.floor(_centres(size[0], np.zeros_like(flips)) * boxes[:, 2:3])
    xs = boxes[:, 1:2] + np.floor(_centres(size[1], flips) * boxes[:, 3:4])
    framed = F.pad(masks, (1, 1, 1, 1), value=IGNORED_PIXEL)
    y = ys.clip(-1, height).astype(np.int64) + 1 + np.arange(count)[:, None] * (height + 2)
    x = send(xs.clip(-1, width).astype(np.int64) + 1, masks)
    lines = framed.flatten(0, 1).index_select(0, send(y.ravel(), masks)).view(count, size[0], -1)
    views = _turn(lines.gather(2, x[:, None].expand(count, *size))[..., None], rows, IGNORED_PIXEL)
    if rows.shape[1] > p.GEOMETRY_WIDTH:
        views = views.float() - IGNORED_PIXEL  # so that the 0 from outside means "ignored"
        warp(views, rows[:, p.WARP], "nearest")
        erase(views, rows[:, p.ERASE], 0)
        views += IGNORED_PIXEL
    return views[..., 0].long()


def cut_boxes(boxes: Tensor, rows: Array, size: tuple[int, int]) -> Tensor:
    """(N, M, 5 or more) boxes in shares of the canvas to pixels of the view.

    Hidden ones get class -1. Columns after the class are carried along. No row may warp.
    """
    top, left, height, width = send(rows[:, p.BOX], boxes).T[:, :, None, None]
    bits = np.stack([p.oriented(rows, bit) for bit in (p.FLIP, p.VFLIP, p.TRANSPOSE)])
    flip, vflip, transpose = send(bits, boxes)[:, :, None, None]
    xs, ys = (boxes[..., 0:3:2] - left) / width, (boxes[..., 1:4:2] - top) / height
    xs = torch.where(flip, 1 - xs.flip(2), xs) * size[1]
    ys = torch.where(vflip, 1 - ys.flip(2), ys) * size[0]
    whole = xs.diff() * ys.diff()
    xs, ys = xs.clamp(0, size[1]), ys.clamp(0, size[0])
    if bits[2].any():
        down, across = _transposed_corner(*size)
        xs, ys = (
            torch.where(transpose, (ys + across).clamp(0, size[1]), xs),
            torch.where(transpose, (xs + down).clamp(0, size[0]), ys),
        )
    visible = xs.diff() * ys.diff()
    if rows.shape[1] > p.GEOMETRY_WIDTH:
        edges = patch_edges(rows[:, p.ERASE], *size).astype(np.float32)
        top, left, bottom, right = send(edges, boxes).T[:, :, None, None]
        visible -= xs.clamp(left, right).diff() * ys.clamp(top, bottom).diff()
    labels = torch.where(visible > _MIN_VISIBLE * whole, boxes[..., 4:5], UNLABELLED)
    return torch.cat([torch.stack([xs, ys], dim=3).flatten(2), labels, boxes[..., 5:]], dim=2)
