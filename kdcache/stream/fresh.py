"""Batches from data alone, with new views every epoch: for training on labels, and validation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kdcache.inputs.pool import Pool
from kdcache.store.arrays import Array
from kdcache.stream.base import Slab, Stream, with_partners
from kdcache.stream.order import by_like_length


@dataclass(kw_only=True)
class FreshStream(Stream):
    pool: Pool
    sizes: Array

    def rows(self, epoch: int) -> int:
        return int(self.included.sum())

    def _slabs(self, epoch: int, edges: list[int]) -> Iterator[Slab]:
        rng, viewer = np.random.default_rng([self.seed or 0, epoch]), self.renderer.viewer
        order = np.flatnonzero(self.included)
        if self.seed is not None:
            order = order[rng.permutation(len(order))]
            if (lengths := viewer.lengths(self.sizes[order])) is not None:
                order = by_like_length(order, lengths)
        parameters = viewer.draw(rng, self.sizes[order])
        partners = order[np.arange(len(order)) + viewer.mixing(parameters)[0]]
        for start, stop in pairwise(edges):
            own, others = order[start:stop], partners[start:stop]
            yield Slab(
                own, others, parameters[start:stop], self.pool.get(with_partners(own, others))
            )
