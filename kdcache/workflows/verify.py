"""Checking every file and image of a cache, and optionally some rows against the teacher."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from kdcache.build.teacher import Teacher
from kdcache.build.work import is_fitted
from kdcache.config import Location, VerifyOptions
from kdcache.errors import DamagedCacheError, KdcacheError, damaged
from kdcache.inputs.image.decoding import UnreadableError, content_hash
from kdcache.inputs.image.sources.opening import CODE_KINDS
from kdcache.models.loading import load_teacher
from kdcache.models.placement import Placement, borrowed
from kdcache.progress import progress, say
from kdcache.store.arrays import GROUP, METADATA, check_metadata, check_part_metadata
from kdcache.store.columns import read_column
from kdcache.store.manifest import BACKUP, VIEWS, read_manifest
from kdcache.stream.cache import Cache
from kdcache.stream.encodings import encoding_of
from kdcache.stream.replay import ReplayStream
from kdcache.tasks import TASKS
from kdcache.threads import map_in_threads

_MOST_NAMED = 50
_BATCH, _IMAGES_AT_ONCE = 8, 256
_TOLERANCE = 0.05  # of a row's norm: room for 16-bit arithmetic on another device


def verify(
    cache: Location, teacher: Any = None, *, data: Any = None, **options: Any
) -> dict[str, Any]:
    """Raises an error that names every fault found."""
    settings = VerifyOptions.parse(options)
    opened = Cache.open(cache, data)
    if faults := _faults("Checking files", list(_file_checks(opened))):
        raise DamagedCacheError(_report(faults))
    manifest = opened.manifest
    if not manifest.complete:
        raise KdcacheError(
            f"What {opened} held before is whole, but its last build is unfinished. Run the same "
            "build-cache command again to finish it."
        )
    images = 0
    if (
        not opened.embeds_images
        and manifest.data.kind in CODE_KINDS
        and data is None
        and teacher is None
    ):
        say("The images were not checked: they come from code. Pass it with --data.")
    else:
        images = _check_images(opened)
    result = {"cache": str(opened), "ok": True, "images_checked": images}
    return result | (_rerun(opened, teacher, settings) if teacher is not None else {})


def _file_checks(cache: Cache) -> Iterator[Callable[[], object]]:
    files, manifest = cache.reader.files, cache.manifest

    def check_backup() -> None:
        if read_manifest(files, BACKUP).id != manifest.id:
            raise damaged(f"{files}/{BACKUP}", "holds another cache's manifest")

    yield check_backup
    yield partial(check_metadata, files, METADATA, GROUP)
    for column in manifest.columns.values():
        yield from (partial(read_column, files, column, prefix) for prefix in ("", BACKUP))
    for array in cache.arrays.values():
        yield from (partial(check_part_metadata, files, array, part) for part in array.parts)
        for block in range(len(cache.block_rows)):
            for view in range(cache.views if array.per_view else 1):
                yield partial(cache.reader.check, array, view, block)


def _faults(title: str, checks: list[Callable[[], object]], threaded: bool = True) -> list[str]:
    def attempt(check: Callable[[], object]) -> str:
        try:
            check()
        except DamagedCacheError as error:
            return str(error)
        return ""

    faults = []
    with progress(title, len(checks), "checks") as advance:
        for fault in map_in_threads(attempt, checks, threaded):
            faults.append(fault)
            advance(1)
    return [fault for fault in dict.fromkeys(faults) if fault]


def _report(faults: list[str]) -> str:
    more = [f"And {len(faults) - _MOST_NAMED:,} more."] if len(faults) > _MOST_NAMED else []
    return "\n".join([*faults[:_MOST_NAMED], *more])


def _check_images(cache: Cache) -> int:
    table, faults = cache.table, []
    live = np.flatnonzero(table.live)

    def check(samples: list[int]) -> None:
        for sample in samples:
            try:
                if content_hash(cache.source.read(table.keys[sample])) != table.hashes[sample]:
                    raise UnreadableError("has changed since the cache was built")
            except UnreadableError as error:
                faults.append(f"{cache.source.name_of(table.keys[sample])} {error}.")

    if not cache.embeds_images:
        groups = np.array_split(live, -(-len(live) // _IMAGES_AT_ONCE))
        _faults(
            "Checking images", [partial(check, g.tolist()) for g in groups], cache.source.threaded
        )
    if faults:
        raise KdcacheError(
            f"{_report(sorted(faults))}\nRestore the images, give their new place with --data, or "
            "run build-cache again to take in the change."
        )
    cache.check_images()
    return len(live)


def _rerun(cache: Cache, spec: Any, options: VerifyOptions) -> dict[str, Any]:
    manifest, placement = cache.manifest, Placement.choose(options.device)
    preprocessing, task = manifest.preprocessing, TASKS[manifest.task]
    classes = (
        len(manifest.classes) if manifest.head == "teacher" and manifest.data.classes else None
    )
    shape = (preprocessing.channels, preprocessing.size)
    model = load_teacher(
        spec, task.model_kind, classes, lambda: shape, preprocessing.size, options.weights
    )
    names = [
        n
        for n, a in cache.arrays.items()
        if n != VIEWS and a.per_view and not is_fitted(manifest, n)
    ]
    stream = ReplayStream.of(
        cache, names=names, batch_size=_BATCH, seed=0, device=placement.device, memory=1 << 28
    )
    worst, rows = 0.0, 0
    with borrowed(model.module):
        teacher = Teacher(model, task, preprocessing, placement)
        teacher.kept_logits = list(manifest.kept_logits or ()) or None
        if (weights := teacher.describe().weights) != manifest.teacher.weights:
            raise KdcacheError(
                f"This is not the cache's teacher: its weights are {weights}, and those of "
                f"{manifest.teacher.name} were {manifest.teacher.weights}. Check --teacher and "
                "--weights."
            )
        for epoch in range(-(-options.rows // _BATCH)):
            with closing(stream.batches(epoch)) as batches:
                batch = next(batches)
            rows += len(batch)
            for name, live in teacher.run(batch.images, names).items():
                cached = batch.features.get(name, batch.logits)
                assert cached is not None
                encoding = encoding_of(cache.arrays[name])
                live = encoding.decode(encoding.encode(live))
                errors = (live - cached).flatten(1).norm(dim=1) / live.flatten(1).norm(dim=1).clamp(
                    min=1e-6
                )
                worst = max(worst, errors.max().item())
                if not errors.max() <= _TOLERANCE:
                    image = cache.table.keys[int(batch.sample_ids[errors.argmax()])]
                    raise KdcacheError(
                        f"The teacher's {name} for view {batch.view} of {image} differs from the "
                        f"cache by {errors.max():.1%}. Its code has changed, or it is random in "
                        "eval mode. Build a new cache."
                    )
    return {"rows_rerun": rows, "largest_difference": worst}
