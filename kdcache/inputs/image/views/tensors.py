"""Steps on batches that take one way on the CPU and another on a GPU.

The CPU is fastest in place, one row at a time. A GPU needs a few kernels for the whole batch.
Parameters stay on the host, so that choosing what to do never waits for the device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.image.views.parameters import Array
from kdcache.transfer import to_device


def send(values: Array, like: Tensor) -> Tensor:
    return to_device(values, like.device)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` to float32's precision, even if the process has asked torch for less."""
    backend: Any = torch.backends.cuda if left.is_cuda else torch.backends.mkldnn
    if not (left.is_cuda or left.is_cpu) or backend.matmul.fp32_precision in ("none", "ieee"):
        return left @ right
    if left.is_cpu:
        return (left.double() @ right.double()).float()
    return split_product(left, right)  # float64 is very slow on most GPUs


def split_product(left: Tensor, right: Tensor) -> Tensor:
    """TF32 keeps as many digits as float16 does, so the digits that it drops go in apart."""
    left_high, right_high = left.half().float(), right.half().float()
    small = ((left - left_high) @ right_high).add_(left_high @ (right - right_high))
    return small.add_(left_high @ right_high)


def replace_rows(views: Tensor, chosen: Array, change: Callable[[Tensor], Tensor]) -> None:
    """Put `change` of the rows at the indices `chosen` in their place."""
    if not len(chosen):
        return
    indices = send(chosen, views)
    changed = change(views.index_select(0, indices))
    if views.is_cpu:
        for row, view in zip(chosen.tolist(), changed, strict=True):
            views[row] = view
    else:
        views.index_copy_(0, indices, changed)


def adjust_rows(
    views: Tensor, chosen: Array, amounts: Array, adjust: Callable[[Tensor, Any, Any], Tensor]
) -> None:
    """`adjust(view, amount, place in chosen)` works in place, on one view or on all at once.

    The CPU skips rows whose amount is 0, so that amount must either change nothing or not occur.
    """
    if views.is_cpu:
        for place, (row, amount) in enumerate(zip(chosen.tolist(), amounts.tolist(), strict=True)):
            if amount:
                adjust(views[row], amount, place)
    else:
        each = amounts.astype(np.float32)[:, None, None, None]
        replace_rows(views, chosen, lambda part: adjust(part, send(each, views), slice(None)))


def patch_edges(boxes: Array, height: int, width: int) -> Array:
    """Boxes in shares of a view, as (top, left, bottom, right) in whole pixels."""
    corners = boxes[:, :2].astype(np.float64)
    edges = np.hstack([corners, corners + boxes[:, 2:]]) * [height, width, height, width]
    return edges.round().astype(np.int64)


def paste(views: Tensor, chosen: Array, boxes: Array, source: Tensor | float) -> None:
    """Cover a box of each chosen (H, W, C) view with a value, or with that part of its `source`."""
    height, width = views.shape[1:3]
    edges = patch_edges(boxes, height, width)
    if views.is_cpu:
        for place, (top, left, bottom, right) in enumerate(edges.tolist()):
            if top < bottom:
                box = (slice(top, bottom), slice(left, right))
                patch = source[place, *box] if isinstance(source, Tensor) else source
                views[int(chosen[place]), *box] = patch
        return

    def covered(part: Tensor) -> Tensor:
        ys, xs = np.arange(height), np.arange(width)
        down = send((edges[:, :1] <= ys) & (ys < edges[:, 2:3]), views)
        across = send((edges[:, 1:2] <= xs) & (xs < edges[:, 3:]), views)
        return torch.where(down[:, :, None, None] & across[:, None, :, None], source, part)

    replace_rows(views, chosen, covered)
