"""Building, resuming, growing and repairing a cache: all one operation."""

import time
from contextlib import ExitStack, nullcontext
from typing import Any, Unpack

from kdcache.build.execute import Executed, execute, teacher_batch_size
from kdcache.build.finish import finish
from kdcache.build.panel import Panel
from kdcache.build.plan import Plan, make_plan
from kdcache.build.request import Request
from kdcache.build.resolve import resolve
from kdcache.build.scoring import keeps_embeddings
from kdcache.build.speedups import choose_speedups, with_speedups
from kdcache.config import BuildOptions
from kdcache.errors import as_path, public
from kdcache.keywords import BuildKeywords
from kdcache.models.placement import Placement
from kdcache.results import BuildResult, Forecast
from kdcache.specs import Location
from kdcache.store.files import open_files
from kdcache.store.manifest import find_manifest
from kdcache.stream.scanned import Scanned
from kdcache.training import held_out
from kdcache.training.world import join_world
from kdcache.workflows.inspect import summarise


@public
def build_cache(
    teacher: Any, data: Any, out: Location, *, val: Any = None, **options: Unpack[BuildKeywords]
) -> BuildResult | Forecast:
    """Run `teacher` on views of `data`, and store its outputs in `out`.

    Called again on the same `out`, it computes only what is missing, new or damaged, and each
    option that is left out keeps its value. A list of teachers is an ensemble.
    """
    started, given, files = (
        time.perf_counter(),
        BuildOptions.parse(options),
        open_files(as_path(out, "out")),
    )
    find_manifest(files)  # refuses a foreign folder before a lock file is put in it
    with (
        join_world(Placement.choose(given.device).device) as world,
        files.lock() if world.is_lead and not given.dry_run else nullcontext(),
        ExitStack() as teachers,
    ):
        request = Request.of(files, teacher, data, val, given)
        placement = Placement.choose(given.device, request.options.precision)
        if world.is_lead:
            panel, plan, validation = _prepare(request, placement, teachers)
            batch_size = teacher_batch_size(request, panel, plan)
            panel, plan = choose_speedups(request, panel, plan, batch_size, world.size)
            world.from_lead(plan)
        else:
            plan, validation = world.from_lead(None), None
            panel = Panel.of(
                teachers, request.named, plan.manifest.spec, request.task, placement, files
            )
            panel = with_speedups(request, panel, plan, teacher_batch_size(request, panel, plan))
        done = execute(request, panel, plan, world, validation)
        if not isinstance(done, Executed):
            return done
        summary = (
            summarise(files, finish(request, panel, done.plan, validation))
            if world.is_lead
            else None
        )
        return {
            **world.from_lead(summary),
            "rows_computed": done.rows,
            "rows_per_second": done.rows / done.seconds,
            "seconds": time.perf_counter() - started,
        }


def _prepare(
    request: Request, placement: Placement, teachers: ExitStack
) -> tuple[Panel, Plan, Scanned | None]:
    """Checks the validation data now, so that a fault in it does not wait for the build's end."""
    panel, features = resolve(request, placement, teachers)
    spec, task, samples, files = panel.spec, request.task, request.samples, request.files
    named = held_out.named_source(request.val, spec.val, files, task, spec.reading)
    validation = None
    # A dry run scores nothing, but a fitted head keeps the validation data's embeddings.
    is_needed = not request.options.dry_run or keeps_embeddings(panel)
    if (spec.logits != "none" or task.is_open_set) and is_needed:
        label_map = dict(zip(request.classes, spec.label_map, strict=True))
        labelled = samples.hashes[samples.labels >= 0]
        trained = held_out.Trained(
            spec.classes,
            label_map,
            samples.hashes,
            labelled,
            request.source.location,
            spec.preprocessing,
        )
        own = None if spec.ignore_labels else request.source
        validation = held_out.for_validation(named, own, task, trained, spec.skip_unreadable)
    if validation:
        task.check_extras()
    return panel, make_plan(request, panel, features, held_out.place_of(named, files)), validation
