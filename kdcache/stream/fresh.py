"""Batches from data alone, with new views every epoch: for training on labels, and validation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kdcache.inputs.image.views.draw import Augment, draw, partner_offsets
from kdcache.inputs.pool import Pool
from kdcache.store.arrays import Array
from kdcache.stream.base import Slab, Stream, with_partners


def relative_aspects(sizes: Array, view_size: tuple[int, int]) -> Array:
    return np.asarray(sizes[:, 1] / sizes[:, 0] * view_size[0] / view_size[1])


@dataclass(kw_only=True)
class FreshStream(Stream):
    pool: Pool
    preset: Augment
    sizes: Array

    def rows(self, epoch: int) -> int:
        return len(self.sizes)

    def _slabs(self, epoch: int, edges: list[int]) -> Iterator[Slab]:
        rng = np.random.default_rng([self.seed or 0, epoch])
        count = len(self.sizes)
        order = np.arange(count) if self.seed is None else rng.permutation(count)
        aspects = relative_aspects(self.sizes[order], self.preprocessing.size)
        parameters = draw(self.preset, rng, self.pool.decoder.canvas, aspects)
        partners = order[np.arange(count) + partner_offsets(parameters)]
        for start, stop in pairwise(edges):
            own, others = order[start:stop], partners[start:stop]
            yield Slab(
                own, others, parameters[start:stop], self.pool.get(with_partners(own, others))
            )
