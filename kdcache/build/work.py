"""Which units of a plan are missing, damaged or out of date."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kdcache.progress import progress
from kdcache.store.arrays import Array
from kdcache.store.commits import Commit, find_commit, journals, unit_key, write_commit
from kdcache.store.files import Files, digest
from kdcache.store.manifest import LOGITS, VIEWS, Manifest
from kdcache.store.reader import Reader
from kdcache.store.table import EMPTY_SLOT, SampleTable
from kdcache.threads import map_in_threads


@dataclass(frozen=True)
class BlockWork:
    commit: Commit  # without the units that are to be made again
    missing: dict[int, list[str]]  # the names of the arrays, by view
    holds: str  # a digest of its live samples and their annotations
    journal: Sequence[str]  # the records that a killed build left, which `commit` includes

    @property
    def block(self) -> int:
        return self.commit.block

    def gains_rows(self, manifest: Manifest) -> bool:
        arrays = manifest.planned.arrays
        return any(arrays[name].per_view for names in self.missing.values() for name in names)


def is_fitted(manifest: Manifest, name: str) -> bool:
    """Whether an array comes from a fitted head, after the teacher has run."""
    return name == LOGITS and manifest.spec.has_fitted_head


def from_teacher(manifest: Manifest, names: Sequence[str]) -> list[str]:
    return [name for name in names if name != VIEWS and manifest.planned.arrays[name].per_view]


def teacher_rows(manifest: Manifest, table: SampleTable, work: Sequence[BlockWork]) -> int:
    """At most how many rows the teacher must run on."""
    by_block = table.samples_by_slot(manifest.block_size).reshape(-1, manifest.block_size)
    live = (by_block != EMPTY_SLOT).sum(1).tolist()
    return sum(
        live[item.block]
        for item in work
        for names in item.missing.values()
        if from_teacher(manifest, names)
    )


def find_work(
    files: Files, manifest: Manifest, table: SampleTable, annotations: Array, is_new: bool
) -> list[BlockWork]:
    """Reads every shard that the plan already has."""
    by_block = table.samples_by_slot(manifest.block_size).reshape(-1, manifest.block_size)
    left = {} if is_new else journals(files)

    def look(block: int) -> BlockWork:
        samples, journal = by_block[block], left.get(block, [])
        holds = digest(
            np.stack([samples, annotations[samples] * (samples != EMPTY_SLOT)]).tobytes()
        )
        commit = Commit(cache=manifest.id, block=block)
        commit = commit if is_new else find_commit(files, manifest, block, journal)
        return BlockWork(
            commit,
            _missing(Reader(files, manifest, commits=[commit]), block, holds),
            holds,
            journal,
        )

    work = []
    with progress("Checking the cache", len(by_block), "blocks") as advance:
        for item in map_in_threads(look, range(len(by_block))):
            work.append(item)
            advance(1)
    return work


def _missing(reader: Reader, block: int, holds: str) -> dict[int, list[str]]:
    """Also takes them out of the block's record."""
    manifest, units, missing = reader.manifest, reader.commit(block).units, {}
    for view in range(manifest.planned.views):
        arrays = {n: a for n, a in manifest.planned.arrays.items() if a.per_view or view == 0}
        names = []
        for name, array in sorted(arrays.items(), key=lambda item: item[0] != VIEWS):
            unit = units.get(key := unit_key(array, view))
            # A removed sample must leave the cache, and annotations may have been corrected.
            is_stale = unit is not None and not array.per_view and unit.holds != holds
            if unit is None or is_stale or not reader.is_whole(array, view, block):
                names.append(name)
                units.pop(key, None)
            if names == [VIEWS] == [name]:
                # Parameters drawn again can differ, so nothing made from the old ones may stay.
                shared = {unit_key(a, 0) for a in arrays.values() if not a.per_view}
                for stale in [k for k in units if k.endswith(f"/{view}") and k not in shared]:
                    del units[stale]
        if names := [name for name in names if not is_fitted(manifest, name)]:
            missing[view] = names
    return missing


def merge_journals(files: Files, work: Sequence[BlockWork]) -> None:
    for item in work:
        if item.journal:
            write_commit(files, item.commit, item.journal)
