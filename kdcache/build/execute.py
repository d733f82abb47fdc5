"""Computing and writing a plan's missing rows. Every process does its share of the blocks."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain

from kdcache.build import audit
from kdcache.build.panel import Panel
from kdcache.build.plan import Plan
from kdcache.build.request import Request
from kdcache.build.rows import RowMaker, Rows
from kdcache.build.scoring import later_column_bytes
from kdcache.build.sink import Sink, batches_waiting, bytes_in_flight
from kdcache.build.trial import Trial
from kdcache.build.work import merge_journals, teacher_rows
from kdcache.errors import DamagedCacheError, KdcacheError
from kdcache.inputs.kinds import get_input
from kdcache.progress import format_bytes, format_seconds, progress, say
from kdcache.results import Forecast
from kdcache.store.reader import Reader
from kdcache.store.spec import CacheSpec
from kdcache.store.writer import publish
from kdcache.stream.cache import Cache
from kdcache.stream.scanned import Scanned
from kdcache.training.world import World

_SAMPLES_TO_JUDGE = 256
_SMALLER = "Use fewer --views, --logits top32, or a reduced form such as LAYER:attention."


@dataclass(frozen=True)
class Executed:
    plan: Plan  # as it was published
    rows: int  # that the teacher ran on
    seconds: float


def teacher_batch_size(request: Request, panel: Panel, plan: Plan) -> int:
    usual = min(request.task.inference_batch(t.preprocessing, panel.device) for t in panel.teachers)
    fitting = request.options.memory // 2 // bytes_in_flight(plan.manifest)
    return request.options.batch_size or max(2, min(usual, fitting))


def execute(
    request: Request, panel: Panel, plan: Plan, world: World, validation: Scanned | None
) -> Executed | Forecast:
    """Nothing is written until the first batches have shown the size and the teacher's sanity."""
    files, manifest, started = request.files, plan.manifest, time.perf_counter()
    judges = world.is_lead and manifest.ready is None and audit.is_checked(manifest.spec)
    to_judge = min(_SAMPLES_TO_JUDGE, manifest.data.labelled) * judges
    batch_size = teacher_batch_size(request, panel, plan)
    maker = RowMaker(request, plan, panel, batch_size, to_judge)
    own_work = [item for item in plan.work if item.missing][world.rank :: world.size]
    with closing(maker.rows(own_work)) as rows:
        trial = Trial(rows, plan, request.source)
        trial.measure()
        forecast = None
        if world.is_lead:
            columns_bytes = later_column_bytes(panel, validation)
            forecast = _forecast(request, trial, plan, columns_bytes, world.size)
        if request.options.dry_run:
            return world.from_lead(forecast)
        if forecast:
            _check_room(forecast, manifest.spec)
            audit.check(panel.task, manifest.spec, trial.evidence(maker.is_judging))
            _check_new_labels(request, panel, plan)
            columns = {
                k: v for k, v in request.columns.items() if k != "values"
            } | plan.table.to_columns()
            plan = replace(plan, manifest=publish(files, manifest, columns, request.previous))
            merge_journals(files, plan.work)
        world.barrier()
        sink = Sink(files, plan, request.source, (item.commit for item in own_work))
        total = teacher_rows(manifest, plan.table, own_work)
        # A GPU does many batches while one shard is saved. Its images leave the host's share free.
        room = request.options.memory // 8 if panel.device.type == "cuda" else 0
        waiting = batches_waiting(manifest, batch_size, room)
        with progress("Running the teacher", total, "rows") as advance:
            computed = sink.write(_counted(chain(trial.emptied(), rows), advance), waiting)
    return Executed(plan, sum(world.gather(computed)), time.perf_counter() - started)


def _counted(stream: Iterable[Rows], advance: Callable[[int], None]) -> Iterator[Rows]:
    for rows in stream:
        advance(rows.computed)
        yield rows


def _forecast(request: Request, trial: Trial, plan: Plan, later: int, ranks: int) -> Forecast:
    """`later` are the bytes of the columns that the end of the build adds."""
    manifest = plan.manifest
    by_array, total, to_write = trial.expected_bytes()
    total, to_write = total + later, to_write + later * (manifest.ready is None)
    rows, rate = teacher_rows(manifest, plan.table, plan.work), trial.rows_per_second()
    return {
        "dry_run": True,
        "samples": manifest.data.samples,
        "views": manifest.planned.views,
        "classes": len(manifest.spec.classes),
        "complete": False,
        "rows_computed": 0,
        "rows_to_compute": rows,
        "bytes": total,
        "bytes_to_write": to_write,
        "arrays": {name: {"bytes": size} for name, size in by_array.items()},
        "seconds": rows / rate / ranks if rate else 0.0,
        "free_bytes": request.files.free_bytes(),
        # A live teacher costs one pass an epoch, and the cache one pass a view.
        "pays_from_epoch": manifest.planned.views + 1,
    }


def _check_room(forecast: Forecast, spec: CacheSpec) -> None:
    size, free, needed = forecast["bytes"], forecast["free_bytes"], forecast["bytes_to_write"]
    if not forecast["rows_to_compute"]:
        return
    say(
        f"Expected size: {format_bytes(size)}. {forecast['rows_to_compute']:,} rows to compute, in "
        f"about {format_seconds(forecast['seconds'])}."
    )
    most, smaller = spec.max_bytes, _SMALLER
    if get_input(spec.input).viewer(spec.preprocessing, spec.views).packing:
        smaller += " A new cache can also leave out its images, with --no-embed-images."
    if most is not None and size > most:
        raise KdcacheError(
            f"The cache would take {format_bytes(size)}, over --max-bytes {format_bytes(most)}. "
            f"{smaller}"
        )
    if free is not None and needed > free:
        raise KdcacheError(
            f"The cache needs {format_bytes(needed)} more, and the disk has {format_bytes(free)} "
            f"free. {smaller}"
        )


def _check_new_labels(request: Request, panel: Panel, plan: Plan) -> None:
    """Readers get new labels as soon as they are published, so they meet the old rows first."""
    manifest, previous, old = plan.manifest, request.previous, request.table
    if previous is None or manifest.ready is None:
        return
    is_same = previous.spec.label_map == manifest.spec.label_map and plan.table.has_labels_of(old)
    with suppress(DamagedCacheError):  # the build repairs it, and checks again at its end
        if not is_same:
            cache = Cache(Reader(request.files, manifest), plan.table, request.source)
            audit.check_cache(cache, panel, request.options.memory)
