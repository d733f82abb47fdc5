"""Training on labels alone, for teachers and baselines."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from kdcache.config import TrainOptions
from kdcache.errors import KdcacheError, public
from kdcache.inputs.scan import is_held_out, scan
from kdcache.keywords import TrainKeywords
from kdcache.models.placement import Placement
from kdcache.models.runs import RunInfo
from kdcache.results import FitResult
from kdcache.specs import Location, Place
from kdcache.stream.base import Labels
from kdcache.stream.scanned import Scanned
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Targets
from kdcache.training import held_out
from kdcache.training.fitting import fit
from kdcache.training.job import Job, chosen_share, frozen_parts, resolve_run
from kdcache.training.terms import Supply, resolve_terms
from kdcache.training.world import join_world
from kdcache.workflows.resuming import take_up


@public
def train(
    model: Any, data: Any, out: Location, *, val: Any = None, **options: Unpack[TrainKeywords]
) -> FitResult:
    """Train `model` on the labels of `data`, into the run folder `out`."""
    path, settings, before = take_up(out, TrainOptions.parse(options))
    placement = Placement.choose(settings.device, settings.precision, training=True)
    with join_world(placement.device) as world:
        job = _plan(
            model, data, val, settings, placement.device, path, before.val if before else None
        )
        return fit(job, path, placement, world)


def _plan(
    spec: Any,
    data: Any,
    val: Any,
    options: TrainOptions,
    device: torch.device,
    out: Path,
    stored_val: Place | None,
) -> Job:
    task = get_task(options.task)
    task.input.check_options(options)
    source = task.input.open(data, task.labels, options.reading)
    source = task.input.cut_for_model(source, task.wanted(spec), options, None)
    augment = task.input.check_augment(options.augment or source.default_augment, task.labels)
    samples = scan(source, options.skip_unreadable)
    classes, reading = samples.classes, source.settled()
    if len(classes) < task.fewest_classes or not (samples.labels >= 0).any():
        raise KdcacheError(
            f"Training on labels needs labels of at least {task.fewest_classes} classes, and "
            f"{source} has {len(classes) * bool((samples.labels >= 0).any())}. Label the data, or "
            "distil from a cache, which needs no labels."
        )
    samples = samples.subset(samples.labels >= 0)
    label_map = {name: number for number, name in enumerate(classes)}
    labels = Labels.of(
        task.labels, samples.labels, samples.values, range(len(classes)), len(classes)
    )
    everything, held = (
        Scanned(source, samples, labels),
        is_held_out(samples.hashes) & options.holdout,
    )
    if options.holdout:
        held_out.check_holdout(held, val)
    chosen = ~held & chosen_share(samples.hashes, options.fraction, source)
    training, named = everything.subset(chosen), None
    prepared = task.input.learner(task.wanted(spec), options, source, training.samples)
    network, preprocessing = task.network(prepared, len(classes)), prepared.preprocessing
    if options.holdout:
        validation: Scanned | None = everything.subset(held)
    else:
        named = held_out.named_source(val, stored_val, out, task, reading)
        trained = held_out.Trained(
            classes,
            label_map,
            samples.hashes[chosen],
            samples.hashes,
            source.location,
            preprocessing,
        )
        validation = held_out.for_validation(named, source, task, trained, options.skip_unreadable)

    if not network.classes:
        raise KdcacheError(
            f"Training on labels needs {prepared.model.name} to give {len(classes)} logits."
        )
    supply = Supply(
        task, network, Targets(training.labels.rows, None, options.label_smoothing, options.balance)
    )
    terms = resolve_terms(["ce"], task.recipe, supply)
    depends_on = {
        "the samples": training.content_digest,
        "the labels": training.digest,
        "the validation data": validation.digest if validation else "none",
    }
    run = resolve_run(
        options, prepared, supply, terms, int(chosen.sum()), depends_on, augment=augment
    )
    viewer = task.input.viewer(preprocessing, task.input.views(augment, [preprocessing], samples))
    memory, plain = options.memory // 4, task.input.viewer(preprocessing)
    return Job(
        model=prepared.model,
        supply=supply,
        terms=terms,
        frozen=frozen_parts(prepared.model, options.freeze),
        stream=training.stream(viewer, run.batch_size, device, 3 * memory, options.seed),
        seen={"trained": training.samples.hashes, "labelled": np.array(samples.hashes)},
        validation=validation.stream(plain, run.batch_size, device, memory) if validation else None,
        validation_classes=classes,
        info=RunInfo(
            task=task.name,
            kind=task.model_kind,
            labels=task.labels,
            architecture=prepared.model.architecture,
            preprocessing=preprocessing,
            reading=reading,
            classes=classes,
            data=held_out.place_of(source, out),
            val=held_out.place_of(
                named or (validation.source if validation and not options.holdout else None), out
            ),
        ),
        spec=run,
    )
