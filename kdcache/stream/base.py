"""What all streams share: a background thread gathers rows, and the consumer renders them."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.image.views import parameters
from kdcache.inputs.image.views.draw import partner_shares
from kdcache.inputs.image.views.geometry import cut_boxes, cut_masks
from kdcache.inputs.image.views.render import render
from kdcache.inputs.pool import Planes
from kdcache.specs import BOXES, IGNORED_PIXEL, MASKS, PIXELS, UNLABELLED, Preprocessing
from kdcache.store.arrays import Array
from kdcache.stream.batch import Batch
from kdcache.stream.encodings import Parts
from kdcache.stream.order import WHOLE, Share, batch_edges
from kdcache.threads import prefetch
from kdcache.transfer import to_device

# Small batches are gathered and rendered several at a time, which spreads Python's overhead.
SLAB_BYTES = 8 << 20
_SLABS_AHEAD = 2


@dataclass
class Slab:
    """The rows of one or more batches, not yet rendered or decoded."""

    samples: Array
    partners: Array  # the sample that each row is mixed with, or itself
    parameters: Array
    planes: Planes  # of the samples, then of the partners of the mixed rows
    targets: dict[str, Parts] = field(default_factory=dict)
    view: int = 0


@dataclass(kw_only=True)
class Stream(ABC):
    preprocessing: Preprocessing
    batch_size: int
    device: torch.device
    seed: int | None  # None serves rows in their stored order
    data_labels: Array  # of each sample, numbered as the data's classes
    label_map: Sequence[int]  # from the data's classes to the model's
    layout: torch.memory_format = torch.channels_last

    def __post_init__(self) -> None:
        # UNLABELLED indexes the last entry.
        self._lookup = np.array([*self.label_map, UNLABELLED], np.int64)
        self.labels = self._lookup[self.data_labels]

    @abstractmethod
    def rows(self, epoch: int) -> int: ...

    @abstractmethod
    def _slabs(self, epoch: int, edges: list[int]) -> Iterator[Slab]:
        """One slab for each range of the epoch's order."""

    def _row_bytes(self) -> int:
        return 4 * self.preprocessing.channels * int(np.prod(self.preprocessing.size))

    def _decode(self, slab: Slab, batch: Batch) -> None:  # noqa: B027
        """Add the teacher's outputs, where the stream has any."""

    def batches(self, epoch: int, share: Share = WHOLE) -> Generator[Batch, None, None]:
        return self.between(epoch, batch_edges(self.rows(epoch), self.batch_size, share))

    def between(self, epoch: int, edges: Array) -> Generator[Batch, None, None]:
        """The batches that `edges` mark out in the epoch's order."""
        step = max(1, SLAB_BYTES // (self._row_bytes() * self.batch_size))
        groups = [edges[i : i + step + 1].tolist() for i in range(0, len(edges) - 1, step)]
        if not groups:
            return
        slabs = self._slabs(epoch, [*(group[0] for group in groups), groups[-1][-1]])
        with closing(prefetch(slabs, _SLABS_AHEAD)) as ready:
            for group, slab in zip(groups, ready, strict=True):
                batch = self._render(slab)
                for start, stop in pairwise(group):
                    yield batch.slice(start - group[0], stop - group[0])

    def _render(self, slab: Slab) -> Batch:
        def send(values: Array | Tensor) -> Tensor:
            return to_device(values, self.device)

        images = torch.empty(len(slab.samples), 0)
        if PIXELS in slab.planes:
            pixels = send(slab.planes[PIXELS])
            images = render(pixels, slab.parameters, self.preprocessing, self.layout)
        labels = send(self.labels[slab.samples])
        batch = Batch(images, labels, send(slab.samples), view=slab.view)
        if slab.parameters.shape[1] == parameters.MIXED_WIDTH:
            batch.mix_labels = send(self.labels[slab.partners])
            batch.mix_weights = send(partner_shares(slab.parameters))
        if MASKS in slab.planes:
            masks = cut_masks(send(slab.planes[MASKS]), slab.parameters, self.preprocessing.size)
            classes = np.full(IGNORED_PIXEL + 1, IGNORED_PIXEL)
            classes[: len(self.label_map)] = self.label_map
            batch.masks = send(classes).index_select(0, masks.flatten()).view_as(masks)
        if BOXES in slab.planes:
            boxes = cut_boxes(send(slab.planes[BOXES]), slab.parameters, self.preprocessing.size)
            boxes[..., 4] = send(self._lookup)[boxes[..., 4].long()]
            batch.boxes = boxes
        self._decode(slab, batch)
        return batch


def with_partners(own: Array, partners: Array) -> Array:
    """The images that `render` needs for some rows."""
    return np.concatenate([own, partners[partners != own]])
