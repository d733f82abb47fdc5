"""Which units of a plan are missing or damaged."""

from dataclasses import dataclass

from kdcache.errors import DamagedCacheError
from kdcache.progress import progress
from kdcache.specs import PIXELS
from kdcache.store.commits import Commit, find_commit, unit_key
from kdcache.store.files import Files
from kdcache.store.manifest import LOGITS, VIEWS, ArraySpec, Manifest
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
    plan = manifest.planned

    def check_block(block: int) -> BlockWork:
        commit = (
            Commit(cache=manifest.id, block=block)
            if is_new
            else find_commit(files, manifest, block)
        )
        reader, units = Reader(files, manifest), dict(commit.units)

        def is_whole(array: ArraySpec, view: int) -> bool:
            try:
                if unit_key(array, view) in units:
                    reader.check(array, view, block)
            except DamagedCacheError:
                del units[unit_key(array, view)]
            return unit_key(array, view) in units

        missing = {}
        for view in range(plan.views):
            if not is_whole(plan.arrays[VIEWS], view):
                # The parameters will be drawn again, and nothing made from the old ones may stay.
                for key in [
                    key for key in units if key.endswith(f"/{view}") and ".raw/" not in key
                ]:
                    del units[key]
            names = [
                name
                for name, array in plan.arrays.items()
                if (array.per_view or view == 0) and not is_whole(array, view)
            ]
            # Masks and boxes may have been corrected, and no hash covers them.
            names += [
                n
                for n, a in plan.arrays.items()
                if not a.per_view and n not in (PIXELS, *names) and view == 0
            ]
            if names := [name for name in names if not is_fitted(manifest, name)]:
                missing[view] = names
        return BlockWork(commit.model_copy(update={"units": units}), missing)

    work = []
    with progress("Checking the cache", plan.blocks, "blocks") as advance:
        for block in map_in_threads(check_block, range(plan.blocks), threaded=not is_new):
            work.append(block)
            advance(1)
    return work
