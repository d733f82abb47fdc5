"""Which units of a plan are missing or damaged."""

from dataclasses import dataclass

from kdcache.progress import progress
from kdcache.specs import PIXELS
from kdcache.store.commits import Commit, find_commit, unit_key
from kdcache.store.files import Files
from kdcache.store.manifest import LOGITS, VIEWS, Manifest
from kdcache.store.reader import Reader
from kdcache.threads import map_in_threads


@dataclass(frozen=True)
class BlockWork:
    commit: Commit  # without the units that are to be made again
    missing: dict[int, list[str]]  # the names of the arrays, by view

    @property
    def block(self) -> int:
        return self.commit.block


def is_fitted(manifest: Manifest, name: str) -> bool:
    """Whether an array comes from the probe, after the teacher has run."""
    return name == LOGITS and manifest.head == "probe"


def find_work(files: Files, manifest: Manifest, is_new: bool) -> list[BlockWork]:
    """Reads every shard that the plan already has."""
    blocks, work = range(manifest.planned.blocks), []
    with progress("Checking the cache", len(blocks), "blocks") as advance:
        for item in map_in_threads(lambda b: _block_work(files, manifest, b, is_new), blocks):
            work.append(item)
            advance(1)
    return work


def _block_work(files: Files, manifest: Manifest, block: int, is_new: bool) -> BlockWork:
    commit = (
        Commit(cache=manifest.id, block=block) if is_new else find_commit(files, manifest, block)
    )
    reader, missing = Reader(files, manifest), {}
    for view in range(manifest.planned.views):
        arrays = {n: a for n, a in manifest.planned.arrays.items() if a.per_view or view == 0}
        names = []
        for name, array in sorted(arrays.items(), key=lambda item: item[0] != VIEWS):
            key = unit_key(array, view)
            # Masks and boxes may have been corrected, and no hash covers them.
            is_annotation = not array.per_view and name != PIXELS
            if key not in commit.units or is_annotation or not reader.is_whole(array, view, block):
                names.append(name)
                commit.units.pop(key, None)
            if names == [VIEWS] == [name]:
                # Parameters drawn again can differ, so nothing made from the old ones may stay.
                for stale in [
                    k for k in commit.units if k.endswith(f"/{view}") and ".raw/" not in k
                ]:
                    del commit.units[stale]
        if names := [name for name in names if not is_fitted(manifest, name)]:
            missing[view] = names
    return BlockWork(commit, missing)
