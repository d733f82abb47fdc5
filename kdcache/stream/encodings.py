"""How a batch of float rows becomes the parts that are stored, and back. Both run on the device."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kdcache.errors import unknown
from kdcache.store.manifest import ArraySpec, Part

Parts = dict[str, Tensor]
TAIL_TEMPERATURES = (1.0, 1.5, 2.0, 4.0, 10.0)


@dataclass(frozen=True)
class Encoding(ABC):
    shape: tuple[int, ...]  # of one decoded row
    axis: int  # of channels or classes, counted with the batch axis

    @abstractmethod
    def encode(self, rows: Tensor) -> Parts:
        """The parts never share memory with `rows`."""

    @abstractmethod
    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        """float32 rows. A lossy encoding of logits is most exact at `temperature`."""

    def nearest(self, cached: Tensor, again: Tensor) -> Tensor:
        """Of all that decoded `cached` rows could stand for, what is nearest to `again`."""
        return cached

    def differences(self, live: Tensor, cached: Tensor) -> Tensor:
        """How far each decoded row is from the teacher's own, as a share of its norm."""
        again = self.decode(self.encode(live))
        # Rounding can swap the last value that a sparse row keeps with the first that it drops. The
        # one that was kept then is still near the live value, and the dropped one near that too.
        gaps = (again - self.nearest(cached, again)).abs().minimum((live - cached).abs())
        shares: Tensor = gaps.flatten(1).norm(dim=1) / again.flatten(1).norm(dim=1).clamp(min=1e-6)
        return shares

    def parts(self) -> dict[str, Part]:
        example = self.encode(torch.zeros(1, *self.shape, device="meta"))
        return {
            name: Part(dtype=str(part.dtype).removeprefix("torch."), shape=part.shape[1:])
            for name, part in example.items()
        }


@dataclass(frozen=True)
class Floats(Encoding):
    dtype: torch.dtype

    def encode(self, rows: Tensor) -> Parts:
        return {"values": rows.to(self.dtype, copy=True)}

    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        return parts["values"].float()


class Int8(Encoding):
    """256 levels between the least and the greatest channel of each position."""

    def encode(self, rows: Tensor) -> Parts:
        low = rows.amin(self.axis, keepdim=True)
        scale = (rows.amax(self.axis, keepdim=True) - low) / 255
        levels = (rows - low).div_(torch.where(scale > 0, scale, 1)).round_().clamp_(0, 255)
        return {"values": levels.to(torch.uint8), "range": torch.cat([low, scale], self.axis)}

    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        low, scale = parts["range"].chunk(2, self.axis)
        rows = parts["values"].float()
        if self.axis == -1 or rows.dim() == 2:
            return rows.mul_(scale).add_(low)
        # One channel of a small map is too short a run to vectorise, so take several at once.
        channels = math.gcd(self.shape[0], 16)
        low, scale = (x.flatten(2).repeat(1, 1, channels) for x in (low, scale))
        runs = rows.reshape(len(rows), self.shape[0] // channels, low.shape[2])
        return torch.addcmul(low, runs, scale, out=runs).view(rows.shape)


class StandardInt8(Encoding):
    """int8 after each channel of a row is standardised, so outliers cost the rest nothing."""

    def encode(self, rows: Tensor) -> Parts:
        spread, centre = torch.std_mean(rows, 1, correction=0, keepdim=True)
        channels = torch.cat([centre, spread], 1).bfloat16().float()  # so that it compresses
        centre, spread = channels.chunk(2, 1)
        parts = Int8(self.shape, -1).encode((rows - centre) / torch.where(spread > 0, spread, 1))
        return {"levels": parts["values"], "range": parts["range"], "channels": channels}

    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        centre, spread = parts["channels"].chunk(2, 1)
        rows = Int8(self.shape, -1).decode({"values": parts["levels"], "range": parts["range"]})
        return rows.mul_(torch.where(spread > 0, spread, 1)).add_(centre)


@dataclass(frozen=True)
class TopClasses(Encoding):
    """The largest logits. The rest share one value that gives them their true total mass."""

    count: int

    def encode(self, rows: Tensor) -> Parts:
        rows = rows.movedim(self.axis, -1)
        values, ids = rows.topk(self.count)
        rest = rows.scatter(-1, ids, -math.inf)
        others = math.log(rows.shape[-1] - self.count)
        tail = [t * ((rest / t).logsumexp(-1) - others) for t in TAIL_TEMPERATURES]
        return {
            "values": values.half(),
            "ids": _narrow(ids, rows.shape[-1]),
            "tail": torch.stack(tail, -1).half(),
        }

    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        # The value is a smooth function of 1/T, so interpolate there.
        knots = -1 / np.array(TAIL_TEMPERATURES)
        place = float(np.interp(-1 / temperature, knots, np.arange(len(knots))))
        tail = parts["tail"].float()
        fill = tail[..., math.floor(place)].lerp(tail[..., math.ceil(place)], place % 1)
        classes = (0, *self.shape)[self.axis]
        rows = fill[..., None].repeat(*[1] * fill.dim(), classes)
        rows.scatter_(-1, parts["ids"].long(), parts["values"].float())
        return rows.movedim(-1, self.axis)

    def nearest(self, cached: Tensor, again: Tensor) -> Tensor:
        was_dropped, is_dropped = (x == x.amin(self.axis, keepdim=True) for x in (cached, again))
        least_kept = cached.topk(self.count, self.axis).values.amin(self.axis, keepdim=True)
        return torch.where(was_dropped & ~is_dropped, again.minimum(least_kept), cached)


@dataclass(frozen=True)
class TopAnchors(Encoding):
    """For (anchors, classes): the anchors most like an object, and the mean of the others."""

    count: int

    def encode(self, rows: Tensor) -> Parts:
        ids = _objectness(rows).topk(self.count).indices
        values = rows.gather(1, ids[:, :, None].expand(-1, -1, rows.shape[2]))
        rest = (rows.sum(1) - values.sum(1)) / (rows.shape[1] - self.count)
        return {"values": values.half(), "ids": _narrow(ids, rows.shape[1]), "rest": rest.half()}

    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        values = parts["values"].float()
        rows = parts["rest"].float()[:, None].repeat(1, self.shape[0], 1)
        return rows.scatter_(1, parts["ids"].long()[:, :, None].expand_as(values), values)

    def nearest(self, cached: Tensor, again: Tensor) -> Tensor:
        before, now = (_objectness(x).topk(self.count) for x in (cached, again))
        is_new = torch.zeros_like(cached[..., 0], dtype=torch.bool).scatter_(1, now.indices, True)
        excess = (_objectness(again) - before.values[:, -1:]).clamp(min=0)
        is_new.scatter_(1, before.indices, False)
        return torch.where(is_new[..., None], again - excess[..., None], cached)


def _objectness(rows: Tensor) -> Tensor:
    first_object_class = min(1, rows.shape[2] - 1)
    return rows[:, :, first_object_class:].amax(2)


class Entries(Encoding):
    """For (tokens, K, 2): rising ids and their weights, which the task has already chosen.

    The parts are made to compress: the bytes of the gaps between ids lie apart, and the many
    weights that equal the least become zeros.
    """

    def encode(self, rows: Tensor) -> Parts:
        ids, weights = rows[..., 0].long(), rows[..., 1]
        gaps, least = (
            ids.diff(prepend=torch.zeros_like(ids[..., :1])),
            weights.amin(-1, keepdim=True),
        )
        parts = {f"gaps{n}": (gaps >> 8 * n & 0xFF).to(torch.uint8) for n in range(3)}
        return parts | {"least": least.half(), "excess": (weights - least).half()}

    def decode(self, parts: Parts, temperature: float = 1.0) -> Tensor:
        gaps = parts["gaps0"].long() + (parts["gaps1"].long() << 8) + (parts["gaps2"].long() << 16)
        weights = parts["least"].float() + parts["excess"].float()
        return torch.stack([gaps.cumsum(-1).float(), weights], -1)

    def differences(self, live: Tensor, cached: Tensor) -> Tensor:
        """By the weights in order, since rounding changes which of the light tokens are drawn."""
        ours, theirs = (x[..., 1].sort().values.flatten(1) for x in (live, cached))
        shares: Tensor = (ours - theirs).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-6)
        return shares


def _narrow(ids: Tensor, limit: int) -> Tensor:
    return ids.to(
        torch.uint8 if limit <= 1 << 8 else torch.uint16 if limit <= 1 << 16 else torch.int32
    )


def make_encoding(name: str, shape: tuple[int, ...], axis: int) -> Encoding:
    if name in ("fp32", "fp16"):
        return Floats(shape, axis, torch.float32 if name == "fp32" else torch.float16)
    if name == "int8":
        return Int8(shape, axis)
    if name == "int8z" and len(shape) == 2 and axis == -1:
        return StandardInt8(shape, axis)
    if name.endswith("-entries"):
        return Entries(shape, axis)
    if match := re.fullmatch(r"(top|anchors)([1-9]\d*)", name):
        count, by_class = int(match[2]), match[1] == "top"
        if count >= (0, *shape)[axis if by_class else 1]:  # nothing would be left out
            return Floats(shape, axis, torch.float16)
        return TopClasses(shape, axis, count) if by_class else TopAnchors(shape, axis, count)
    raise unknown("encoding", name, ["fp32", "fp16", "int8", "topK (such as top32)", "none"])


def encoding_of(array: ArraySpec) -> Encoding:
    is_whole_layer = array.form in (None, "map")
    return make_encoding(
        array.encoding, array.shape, array.layout.channel_axis if is_whole_layer else -1
    )
