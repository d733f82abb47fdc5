"""Training a student from a cache. The teacher is never loaded."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from kdcache.config import MAX_EPOCHS_PER_VIEW, DistillOptions
from kdcache.errors import KdcacheError, public
from kdcache.inputs.scan import Samples, is_held_out
from kdcache.keywords import DistillKeywords
from kdcache.models.placement import Placement
from kdcache.models.runs import RunInfo
from kdcache.results import FitResult
from kdcache.specs import Location, Place, is_there
from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS
from kdcache.stream.base import Stream
from kdcache.stream.cache import Cache
from kdcache.stream.moments import moments_of
from kdcache.stream.replay import ReplayStream
from kdcache.stream.scanned import Scanned
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Network, Targets, Task
from kdcache.training import compression, held_out
from kdcache.training.fitting import fit
from kdcache.training.job import Job, chosen_share, frozen_parts, resolve_run
from kdcache.training.terms import Supply, arrays_read, resolve_terms
from kdcache.training.world import join_world
from kdcache.workflows.inspect import teacher_facts
from kdcache.workflows.resuming import take_up


@public
def distill(
    from_cache: Location,
    student: Any,
    out: Location,
    *,
    data: Any = None,
    val: Any = None,
    **options: Unpack[DistillKeywords],
) -> FitResult:
    """Train `student` on the views and teacher outputs in a cache, into the run folder `out`."""
    path, settings, before = take_up(out, DistillOptions.parse(options))
    placement = Placement.choose(settings.device, settings.precision, training=True)
    with join_world(placement.device) as world:
        if data is None and before and before.data and is_there(before.data.find(path)):
            data = before.data.find(path)
        cache = Cache.open(from_cache, data, settings.local_copy)
        job = plan_distillation(
            cache, student, val, settings, placement.device, path, before.val if before else None
        )
        return fit(job, path, placement, world)


def plan_distillation(
    cache: Cache,
    student: Any,
    val: Any,
    options: DistillOptions,
    device: torch.device,
    out: Path,
    stored_val: Place | None = None,
) -> Job:
    """Everything that can be refused without a training step is refused here."""
    spec, table, task = cache.spec, cache.table, _task(cache, options)
    options = compression.starting_trained(student, options)
    prepared = task.input.student(
        task.wanted(student), spec.classes, options, spec.preprocessing, spec.views
    )
    prepared = compression.pruned(prepared, task, options.prune)
    network, preprocessing = task.network(prepared, len(spec.classes)), prepared.preprocessing
    held = is_held_out(table.hashes) & cache.servable & options.holdout
    if options.holdout:
        held_out.check_holdout(held[cache.servable], val)
    chosen = cache.servable & ~held & chosen_share(table.hashes, options.fraction, cache)
    supply = _supply(cache, task, network, chosen, options)
    terms = resolve_terms(options.loss, options.recipe or spec.recipe or task.recipe, supply)
    arrays = arrays_read(terms, supply)
    shares_planes = task.input.viewer(preprocessing, spec.views).can_render(cache.viewer)
    if not shares_planes:
        _check_whole_samples(cache, arrays)
    samples = round(cache.manifest.data.samples * options.fraction)
    taken = table.hashes[chosen]
    if not arrays:  # labels alone learn nothing from the unlabelled
        chosen &= cache.labels.known
    seen = {
        "trained": taken,
        "labelled": table.hashes[cache.labels.known],
    }
    label_map = dict(zip(cache.manifest.data.classes, spec.label_map, strict=True))
    validation = None
    if not options.holdout:
        named = held_out.named_source(val, stored_val, out, task, spec.reading)
        named = named or held_out.named_source(None, spec.val, cache, task, spec.reading)
        trained = held_out.Trained(
            spec.classes, label_map, seen["trained"], seen["labelled"], cache.place, preprocessing
        )
        own = None if named else cache.source_with_splits()
        validation = held_out.for_validation(named, own, task, trained, options.skip_unreadable)
    depends_on = {"the cache": cache.manifest.id, **cache.digests(arrays)}
    run = resolve_run(
        options,
        prepared,
        supply,
        terms,
        samples,
        depends_on | {"the validation data": validation.digest if validation else "none"},
        compression.rate_share(student, options),
        epochs=_epochs(cache, options, samples),
        temperature=options.temperature or task.temperature,
    )
    stream = ReplayStream.of(
        cache,
        arrays,
        run.batch_size,
        options.seed,
        preprocessing=preprocessing,
        device=device,
        memory=options.memory * 7 // 8,
        temperature=run.temperature,
        jitter=options.jitter,
    )
    scored: Stream | None = None
    if options.holdout and cache.embedded:  # only the cached views exist
        scored = ReplayStream.of(
            cache,
            [],
            run.batch_size,
            None,
            preprocessing=preprocessing,
            device=device,
            memory=options.memory // 8,
        ).only(held)
    elif (
        data := cached_samples(cache, held & cache.labels.known) if options.holdout else validation
    ):
        scored = data.stream(
            task.input.viewer(preprocessing), run.batch_size, device, options.memory // 8
        )
    return Job(
        model=prepared.model,
        supply=supply,
        terms=terms,
        frozen=frozen_parts(prepared.model, options.freeze),
        stream=stream.only(chosen),
        seen=seen,
        validation=scored,
        validation_classes=spec.classes,
        info=RunInfo(
            task=task.name,
            kind=task.model_kind,
            labels=task.labels,
            architecture=prepared.model.architecture,
            preprocessing=preprocessing,
            reading=spec.reading,
            classes=spec.classes if network.classes else (),
            label_map={k: v for k, v in label_map.items() if v < 0 or spec.classes[v] != k},
            cache=Place.of(cache, out),
            data=None if cache.embedded and shares_planes else held_out.place_of(cache.source, out),
            val=held_out.place_of(validation.source if validation else None, out),
            teacher=teacher_facts(cache.manifest)
            | {"validation": cache.manifest.statistics.get("validation")},
        ),
        spec=run,
        teacher_predictions=_teacher_answers(cache),
        int8=compression.simulation(task, network) if options.quantize else None,
    )


def _task(cache: Cache, options: DistillOptions) -> Task:
    task, own = get_task(options.task or cache.spec.task), get_task(cache.spec.task)
    if (task.labels, task.input) != (own.labels, own.input):
        raise KdcacheError(f"{cache} is for {own.name}, not {task.name}. Drop --task.")
    task.input.check_options(options)
    if options.jitter and task.labels_are_placed:
        raise KdcacheError(
            f"--jitter would move the view under the teacher's {task.name} targets. Drop it."
        )
    for name, value in options.reading:
        if value not in (None, (), getattr(cache.spec.reading, name)):
            flag = f"--{name.replace('_', '-')}"
            raise KdcacheError(f"{cache} settles how its data is read. Give {flag} to build-cache.")
    return task


def _check_whole_samples(cache: Cache, names: Sequence[str]) -> None:
    for name in names:
        if cache.arrays[name].layout.kind == "sequence" and cache.arrays[name].form != "pooled":
            raise KdcacheError(
                f"The student has another tokenizer than the teacher, so its tokens do not line up "
                f"with those of {name}. Choose a student with the teacher's tokenizer, or losses "
                "on whole texts."
            )


def _supply(
    cache: Cache, task: Task, network: Network, chosen: Array, options: DistillOptions
) -> Supply:
    teacher, memory = cache.spec.teachers[0], options.memory
    no_logits, moments = None, None
    if LOGITS not in cache.arrays:
        no_logits = "the cache has no logits (build-cache --logits fp16 or --head probe adds them)"
    elif (ours := task.anchors(network.layers)) != teacher.anchors:
        no_logits = (
            f"the teacher has {teacher.anchors} and the student has {ours}, so their logits do not "
            "line up; the feature losses (at, sp, fitnet, cwd) do not need them to"
        )
    elif task.labels == "numbers":
        moments = moments_of(cache, LOGITS, "pooled", memory)
    return Supply(
        task,
        network,
        Targets(cache.labels.rows[chosen], moments, options.label_smoothing, options.balance),
        has_labels=bool(cache.labels.known[chosen].any()),
        no_logits=no_logits,
        features=cache.features,
        teacher_embedding=teacher.embedding,
        moments=None
        if options.raw_features
        else lambda x, form: moments_of(cache, x, form, memory),
    )


def cached_samples(cache: Cache, chosen: Array) -> Scanned:
    """Some of a cache's samples, as its source has them. `chosen` is a mask over sample ids."""
    table, channels, classes = (
        cache.table,
        cache.spec.views.channels,
        list(cache.manifest.data.classes),
    )
    samples = Samples(
        table.keys, table.labels, table.hashes, table.sizes, channels, classes, [], table.values
    )
    return Scanned(cache.source, samples, cache.labels).subset(chosen)


def _epochs(cache: Cache, options: DistillOptions, samples: int) -> int:
    is_free = not cache.viewer.varies or options.allow_few_views or options.jitter
    most = sys.maxsize if is_free else MAX_EPOCHS_PER_VIEW * cache.views
    if options.epochs and options.epochs > most:
        raise KdcacheError(
            f"{options.epochs} epochs over {cache.views} cached views would replay each view more "
            f"than {MAX_EPOCHS_PER_VIEW} times, which can be worse than having no teacher. Run "
            f"build-cache again with --views {-(-options.epochs // MAX_EPOCHS_PER_VIEW)} or more "
            "(it adds only the new views), or pass --allow-few-views."
        )
    return options.epochs or min(cache.input.default_epochs(max(samples, 1)), most)


def _teacher_answers(cache: Cache) -> dict[str, Array]:
    """They go into the run, so that `evaluate` can report agreement without the cache."""
    if "validation" not in cache.manifest.columns:
        return {}
    hashes, predicted = np.array(cache.reader.column("validation"))
    return {"hashes": hashes, "predicted": predicted}
