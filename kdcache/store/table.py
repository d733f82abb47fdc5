"""The sample table: which image sits in which slot, apart from the teacher's outputs."""

import os
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from kdcache.store.arrays import Array

# A sample that left the data is ABSENT, and comes back at no cost. Once its block has gained rows
# that it lacks it is RETIRED, and would come back as a new sample.
LIVE, ABSENT, RETIRED = 0, 1, 2
EMPTY_SLOT = -1
COLUMNS = ("samples", "keys", "values")


def _empty(*shape: int) -> Array:
    return np.zeros((0, *shape), np.int64)


@dataclass(frozen=True)
class SampleTable:
    """A sample's id is its position in these columns, and never changes."""

    keys: list[str] = field(default_factory=list)
    hashes: Array = field(default_factory=_empty)
    labels: Array = field(default_factory=_empty)
    sizes: Array = field(default_factory=lambda: _empty(2))
    slots: Array = field(default_factory=_empty)
    states: Array = field(default_factory=_empty)
    values: Array | None = None  # where a label is several numbers; NaN for none

    @property
    def live(self) -> Array:
        return np.asarray(self.states == LIVE)

    def has_labels_of(self, earlier: "SampleTable") -> bool:
        """Whether the samples of an earlier table are still labelled as they were."""
        count = len(earlier.keys)
        if self.values is None or earlier.values is None:
            return bool(np.array_equal(self.labels[:count], earlier.labels))
        return bool(np.array_equal(self.values[:count], earlier.values, equal_nan=True))

    def blocks(self, block_size: int) -> int:
        return int(self.slots.max(initial=-1)) // block_size + 1

    def samples_by_slot(self, block_size: int) -> Array:
        """The live sample in each slot, or EMPTY_SLOT."""
        samples = np.full(self.blocks(block_size) * block_size, EMPTY_SLOT)
        samples[self.slots[self.live]] = np.flatnonzero(self.live)
        return samples

    def rows_by_block(self, block_size: int) -> Array:
        return np.bincount(self.slots // block_size)

    def to_columns(self) -> dict[str, Array]:
        return ({} if self.values is None else {"values": self.values}) | {
            "samples": np.vstack([self.slots, self.states, self.labels, self.hashes, self.sizes.T]),
            "keys": np.frombuffer(os.fsencode("\0".join([*self.keys, ""])), np.uint8),
        }

    @staticmethod
    def from_columns(columns: Mapping[str, Array]) -> "SampleTable":
        slots, states, labels, hashes = columns["samples"][:4]
        keys = os.fsdecode(columns["keys"].tobytes()).split("\0")[:-1]
        return SampleTable(
            keys, hashes, labels, columns["samples"][4:].T, slots, states, columns.get("values")
        )

    def updated(
        self,
        keys: list[str],
        hashes: Array,
        labels: Array,
        sizes: Array,
        values: Array | None,
        block_size: int,
        seed: int,
    ) -> "SampleTable":
        """The table for the data as it is now. New images are shuffled into new blocks."""
        ids = self._match(keys, hashes)
        is_new = ids < 0
        added = int(is_new.sum())
        ids[is_new] = len(self.keys) + np.arange(added)
        first_slot = self.blocks(block_size) * block_size
        slots = first_slot + np.random.default_rng([seed, first_slot]).permutation(added)

        def column(old: Array, current: Array | int) -> Array:
            grown = np.concatenate([old, np.zeros((added, *old.shape[1:]), old.dtype)])
            grown[ids] = current
            return grown

        blank = None if values is None else np.full((len(self.keys), values.shape[1]), np.nan, "f")
        return replace(
            self,
            values=None if blank is None or values is None else column(blank, values),
            keys=column(np.array(self.keys, object), np.array(keys, object)).tolist(),
            hashes=column(self.hashes, hashes),
            labels=column(np.full_like(self.labels, -1), labels),
            sizes=column(self.sizes, sizes),
            slots=np.concatenate([self.slots, slots]),
            states=column(np.maximum(self.states, ABSENT), LIVE),
        )

    def _match(self, keys: list[str], hashes: Array) -> Array:
        """The id of each image, or -1. Content decides, so a renamed file keeps its rows."""
        ids = np.full(len(keys), -1)
        free = self.states != RETIRED
        for by_name in (True, False):
            waiting: dict[tuple[int, str], deque[int]] = defaultdict(deque)
            for sample in np.flatnonzero(free).tolist():
                waiting[int(self.hashes[sample]), self.keys[sample] * by_name].append(sample)
            for position in np.flatnonzero(ids < 0).tolist() if waiting else ():
                if candidates := waiting.get((int(hashes[position]), keys[position] * by_name)):
                    ids[position] = candidates.popleft()
                    free[ids[position]] = False
        return ids

    def retiring(self, blocks: list[int], block_size: int) -> "SampleTable":
        """The table once `blocks` have gained rows."""
        stale = (self.states == ABSENT) & np.isin(self.slots // block_size, blocks)
        return replace(self, states=np.where(stale, RETIRED, self.states))
