"""What all streams share: a background thread gathers rows, and the consumer renders them."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.base import Planes, Viewer
from kdcache.inputs.batch import Batch
from kdcache.reading import LabelKind
from kdcache.specs import UNLABELLED
from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS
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


@dataclass(frozen=True)
class Labels:
    """The labels of all samples, numbered as a model's logits are."""

    rows: Array
    known: Array  # whether each sample has a target
    label_map: Sequence[int]  # from the data's classes to the model's

    @staticmethod
    def of(
        kind: LabelKind, labels: Array, values: Array | None, label_map: Sequence[int], width: int
    ) -> "Labels":
        rows = np.full(len(labels), UNLABELLED)
        if kind == "class":
            rows = np.array([*label_map, UNLABELLED], np.int64)[labels]  # -1 indexes the last
        elif kind in ("classes", "numbers"):
            rows = np.full((len(labels), width), np.nan, np.float32)
            if values is not None:
                rows[:, list(label_map)] = values
        elif kind == "pairs":  # the number of the pair, and its score
            rows = np.full((len(labels), 2), np.nan, np.float32) if values is None else values
        return Labels(rows, labels >= 0, label_map)


@dataclass(frozen=True)
class Renderer:
    """Turns slabs into batches for one model."""

    viewer: Viewer
    labels: Labels
    device: torch.device
    layout: torch.memory_format = torch.channels_last

    def batch(self, slab: Slab, targets: dict[str, Tensor]) -> Batch:
        def send(values: Array | Tensor) -> Tensor:
            return to_device(values, self.device)

        viewer, labels = self.viewer, self.labels
        planes = {name: send(plane) for name, plane in slab.planes.items()}
        inputs = torch.empty(len(slab.samples), 0)
        if planes:
            inputs = viewer.render(planes, slab.parameters, self.layout)
        fields = viewer.annotations(planes, slab.parameters, labels.label_map)
        if viewer.mix_group > 1:
            fields["mix_ids"] = send(slab.partners)
            fields["mix_labels"] = send(labels.rows[slab.partners])
            fields["mix_weights"] = send(viewer.mixing(slab.parameters)[1])
        return Batch(
            inputs,
            send(labels.rows[slab.samples]),
            send(slab.samples),
            logits=targets.get(LOGITS),
            features={name: values for name, values in targets.items() if name != LOGITS},
            view=slab.view,
            **fields,
        )


@dataclass(kw_only=True)
class Stream(ABC):
    renderer: Renderer
    batch_size: int
    seed: int | None  # None serves rows in their stored order
    included: Array  # a mask of the samples to serve, also as mix partners

    @abstractmethod
    def rows(self, epoch: int) -> int: ...

    @abstractmethod
    def _slabs(self, epoch: int, edges: list[int]) -> Iterator[Slab]:
        """One slab for each range of the epoch's order."""

    def _row_bytes(self) -> int:
        return self.renderer.viewer.input_bytes

    def _targets(self, slab: Slab) -> dict[str, Tensor]:
        """The teacher's outputs, where the stream has any."""
        return {}

    def only(self, chosen: Array) -> Self:
        """Those of its samples that the mask `chosen` marks."""
        return replace(self, included=self.included & chosen)

    def laid_out(self, layout: torch.memory_format) -> Self:
        return replace(self, renderer=replace(self.renderer, layout=layout))

    def reading(self, names: Sequence[str]) -> Self:
        """With these of the teacher's arrays, where the stream has any."""
        return self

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
                batch = self.renderer.batch(slab, self._targets(slab))
                for start, stop in pairwise(group):
                    yield batch.slice(start - group[0], stop - group[0]).trimmed()


def with_partners(own: Array, partners: Array) -> Array:
    """The samples that a viewer needs for some rows."""
    return np.concatenate([own, partners[partners != own]])
