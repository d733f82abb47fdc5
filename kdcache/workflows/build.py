"""Building, resuming, growing and repairing a cache: all one operation."""

from contextlib import nullcontext
from typing import Any

from kdcache.build.builder import Builder
from kdcache.config import BuildOptions, Location
from kdcache.models.placement import Placement
from kdcache.store.files import open_files
from kdcache.store.manifest import find_manifest
from kdcache.training.world import join_world


def build_cache(
    teacher: Any, data: Any, out: Location, *, val: Any = None, **options: Any
) -> dict[str, Any]:
    """Run `teacher` on views of `data`, and store its outputs in `out`.

    Called again on the same `out`, it computes only what is missing, new or damaged. `options` are
    those of `kdcache build-cache`, with underscores.
    """
    settings = BuildOptions.parse(options)
    files = open_files(out)
    find_manifest(files)  # refuses a foreign folder before a lock file is put in it
    placement = Placement.choose(settings.device, settings.precision)
    with (
        join_world(placement.device) as world,
        files.lock() if world.is_lead and not settings.dry_run else nullcontext(),
    ):
        return Builder(files, data, val, settings, placement, world).build(teacher)
