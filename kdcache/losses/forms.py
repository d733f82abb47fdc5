"""The forms of a layer's output: each loss needs only one of them."""

import torch.nn.functional as F
from torch import Tensor

from kdcache.losses.numerics import unit
from kdcache.specs import Form, Layout


def as_map(output: Tensor, layout: Layout, mask: Tensor | None = None) -> Tensor:
    """(N, C, H, W). Class and register tokens are left out, and a vector is a 1x1 map.

    So is each of a text's tokens that `mask` marks.
    """
    if layout.kind == "sequence":
        assert mask is not None
        return output[mask][..., None, None]
    if layout.kind == "tokens":
        assert layout.grid
        patches = output[:, -layout.grid[0] * layout.grid[1] :]
        return patches.unflatten(1, layout.grid).permute(0, 3, 1, 2)  # type: ignore[no-any-return]
    if layout.kind == "vector":
        return output.flatten(1)[..., None, None]
    return output.permute(0, 3, 1, 2) if layout.kind == "hwc" else output


def attention(maps: Tensor) -> Tensor:
    """(N, H, W): the mean square over channels, scaled to unit length."""
    energy = maps.square().mean(1)
    return unit(energy.flatten(1)).view_as(energy)


def reduce(output: Tensor, form: Form, layout: Layout, mask: Tensor | None = None) -> Tensor:
    """The `map` form is the output as it is, with zeros for the padding that `mask` leaves out."""
    if layout.kind == "sequence":
        assert mask is not None
        output = output.masked_fill(~mask[..., None], 0)
        return output.sum(1) / mask.sum(1, keepdim=True) if form == "pooled" else output
    if form in ("map", "distribution"):
        return output
    maps = as_map(output, layout)
    return attention(maps) if form == "attention" else maps.mean((2, 3))


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    if maps.shape[2:] == size:
        return maps
    if maps.shape[2] >= size[0] and maps.shape[3] >= size[1]:
        # MPS pools only to sizes that divide.
        is_uneven = maps.is_mps and bool(maps.shape[2] % size[0] or maps.shape[3] % size[1])
        return F.adaptive_avg_pool2d(maps.cpu() if is_uneven else maps, (size[0], size[1])).to(
            maps.device
        )
    return F.interpolate(maps, size, mode="bilinear")


def to_common_size(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Pool the finer of two maps down to the coarser."""
    size = tuple(map(min, student.shape[2:], teacher.shape[2:]))
    return resize(student, size), resize(teacher, size)
