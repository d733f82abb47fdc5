"""A cache's statistics, from its manifest and commit records alone. It imports no torch."""

import math
from statistics import fmean
from typing import Any, cast

from kdcache.errors import as_path, public
from kdcache.results import ArraySummary, CacheSummary
from kdcache.specs import Location
from kdcache.store.commits import Commit, commit_name, find_commit, journals, read_commit, unit_key
from kdcache.store.files import Files, open_files
from kdcache.store.manifest import MANIFEST, ArraySpec, Manifest, read_manifest
from kdcache.threads import map_in_threads

_METADATA_BYTES = 650  # about one array's zarr.json


@public
def inspect(cache: Location, *, html: Location | None = None, data: Any = None) -> CacheSummary:
    """Describe a cache. With `html`, also write a page about it, which needs its images."""
    files = open_files(as_path(cache, "The cache"))
    summary = summarise(files, read_manifest(files))
    if html is not None:
        from kdcache.workflows.page import write_page

        write_page(cache, data, summary, html)
    return summary


def summarise(files: Files, manifest: Manifest) -> CacheSummary:
    plan, spec = manifest.planned, manifest.spec
    left = {} if manifest.complete else journals(files)

    def look(block: int) -> tuple[Commit, int]:
        if manifest.complete:
            commit = read_commit(files, manifest, block)
        else:
            commit = find_commit(files, manifest, block, left.get(block, ()))
        return commit, files.size(commit_name(block)) or 0

    commits, sizes = zip(
        *map_in_threads(look, range(plan.blocks), "://" in str(files), 16), strict=True
    )
    arrays = {name: _describe(array, commits, plan.views) for name, array in plan.arrays.items()}
    copied = (files.size(MANIFEST) or 0) + sum(
        c.bytes + _METADATA_BYTES // 2 for c in manifest.columns.values()
    )
    metadata = _METADATA_BYTES * sum(len(array.parts) for array in plan.arrays.values())
    measured = manifest.statistics
    return {
        "cache": str(files),
        "task": spec.task,
        "samples": manifest.data.samples,
        "views": plan.views,
        "complete": manifest.complete,
        "bytes": sum(array["bytes"] for array in arrays.values())
        + sum(sizes)
        + 2 * copied
        + metadata,
        "classes": len(spec.classes),
        "augment": spec.views.augment,
        "teacher": teacher_facts(manifest)
        | spec.teachers[0].model_dump(include={"weights", "anchors"})
        | {"head": spec.head, "probe": measured.get("probe"), "speedups": list(spec.speedups)}
        | {"training": measured.get("training"), "validation": measured.get("validation")},
        "preprocessing": spec.preprocessing.model_dump(mode="json", exclude={"files"}),
        "data": manifest.data.model_dump(mode="json", exclude={"relative_location"}),
        "arrays": arrays,
    }


def teacher_facts(manifest: Manifest) -> dict[str, Any]:
    """An ensemble counts as one teacher."""
    teachers = manifest.spec.teachers
    totals = {
        key: sum(getattr(x, key) for x in teachers) for key in ("parameters", "bytes", "latency_ms")
    }
    return {"name": " + ".join(teacher.name for teacher in teachers), **totals}


def _describe(array: ArraySpec, commits: tuple[Commit, ...], views: int) -> ArraySummary:
    keys = {unit_key(array, view) for view in range(views)}
    units = [commit.units[key] for commit in commits for key in keys & commit.units.keys()]
    rows, size = sum(unit.rows for unit in units), sum(unit.bytes for unit in units)
    measured = [unit.errors for unit in units if unit.errors]
    described = {
        "shape": list(array.shape),
        "encoding": array.encoding,
        "rows": rows,
        "done": len(units) / (len(keys) * len(commits)),
        "bytes": size,
        "bytes_per_row": size / rows if rows else 0.0,
        "compression": 4 * math.prod(array.shape) * rows / size if size else 1.0,  # against float32
    } | {
        key: fmean(errors[key] for errors in measured) for key in (measured[0] if measured else ())
    }
    return cast(ArraySummary, described)
