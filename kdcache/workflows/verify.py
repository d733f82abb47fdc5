"""Checking every file and image of a cache, and optionally some rows against the teacher."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Unpack

import numpy as np

from kdcache.build.panel import Panel, named_teachers
from kdcache.build.work import is_fitted
from kdcache.config import VerifyOptions
from kdcache.errors import DamagedCacheError, KdcacheError, damaged, public
from kdcache.inputs.batch import Batch
from kdcache.inputs.source import CODE_KINDS, UnreadableError, content_hash
from kdcache.keywords import VerifyKeywords
from kdcache.models.placement import Placement
from kdcache.padding import widened
from kdcache.progress import progress, say
from kdcache.results import Verification
from kdcache.specs import Location
from kdcache.store.arrays import GROUP, METADATA, check_metadata, check_part_metadata
from kdcache.store.columns import read_column
from kdcache.store.manifest import BACKUP, VIEWS, read_manifest
from kdcache.stream.cache import Cache
from kdcache.stream.encodings import encoding_of
from kdcache.stream.replay import ReplayStream
from kdcache.tasks import get_task
from kdcache.threads import map_in_threads

_MOST_NAMED = 50
_BATCH, _SAMPLES_AT_ONCE = 8, 256
_TOLERANCE = 0.05  # of a row's norm: room for 16-bit arithmetic on another device
_BF16_TOLERANCE = 0.2  # its odd row strays further, so the usual limit is on a batch's mean


@public
def verify(
    cache: Location, teacher: Any = None, *, data: Any = None, **options: Unpack[VerifyKeywords]
) -> Verification:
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
        not opened.embedded
        and manifest.data.kind in CODE_KINDS
        and data is None
        and teacher is None
    ):
        say("The samples were not checked: they come from code. Pass it with --data.")
    else:
        images = _check_samples(opened)
    result: Verification = {"cache": str(opened), "ok": True, "images_checked": images}
    if teacher is not None:
        result["rows_rerun"], result["largest_difference"] = _rerun(opened, teacher, settings)
    return result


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


def _check_samples(cache: Cache) -> int:
    table, faults = cache.table, []
    live = np.flatnonzero(table.live)

    def check(samples: list[int]) -> None:
        for sample in samples:
            try:
                if content_hash(cache.source.read(table.keys[sample])) != table.hashes[sample]:
                    raise UnreadableError("has changed since the cache was built")
            except UnreadableError as error:
                faults.append(f"{cache.source.name_of(table.keys[sample])} {error}.")

    if not cache.embedded:
        groups = np.array_split(live, -(-len(live) // _SAMPLES_AT_ONCE))
        _faults(
            "Checking samples", [partial(check, g.tolist()) for g in groups], cache.source.threaded
        )
    if faults:
        raise KdcacheError(
            f"{_report(sorted(faults))}\nRestore them, give their new place with --data, or "
            "run build-cache again to take in the change."
        )
    cache.check_samples()
    return len(live)


def _rerun(cache: Cache, teacher: Any, options: VerifyOptions) -> tuple[int, float]:
    """The number of rows compared, and the largest difference."""
    spec, placement = cache.spec, Placement.choose(options.device)
    names = [
        n
        for n, a in cache.arrays.items()
        if n != VIEWS and a.per_view and not is_fitted(cache.manifest, n)
    ]
    streams = [
        ReplayStream.of(
            cache,
            names,
            _BATCH,
            0,
            preprocessing=own.preprocessing,
            device=placement.device,
            memory=1 << 28,
        )
        for own in spec.teachers
    ]
    is_rough = "bf16" in (spec.precision, *(way.removeprefix("late-") for way in spec.speedups))
    worst, rows, most = 0.0, 0, _BF16_TOLERANCE if is_rough else _TOLERANCE
    with ExitStack() as stack:
        named = named_teachers(teacher, options.chosen)
        panel = Panel.of(stack, named, spec, get_task(spec.task), placement, cache)
        for now, stored in zip(panel.teachers, spec.teachers, strict=True):
            if now.weights != stored.weights:
                raise KdcacheError(
                    f"This is not the cache's teacher: its weights are {now.weights}, and those of "
                    f"{stored.name} were {stored.weights}. Check --teacher and --weights."
                )
        for epoch in range(-(-options.rows // _BATCH)):
            batches = [_first(stream, epoch) for stream in streams]
            batch = batches[0]
            rows += len(batch)
            for name, live in panel.run([own.inputs for own in batches], names).items():
                cached = batch.features.get(name, batch.logits)
                assert cached is not None
                errors = encoding_of(cache.arrays[name]).differences(
                    live, widened(cached, live.shape[1:])
                )
                worst = max(worst, errors.max().item())
                if not (errors.max() <= most and errors.mean() <= _TOLERANCE):
                    sample = cache.table.keys[int(batch.sample_ids[errors.argmax()])]
                    raise KdcacheError(
                        f"The teacher's {name} for view {batch.view} of {sample} differs from the "
                        f"cache by {errors.max():.1%}. Its code has changed. Build a new cache."
                    )
    return rows, worst


def _first(stream: ReplayStream, epoch: int) -> Batch:
    with closing(stream.batches(epoch)) as batches:
        return next(batches)
