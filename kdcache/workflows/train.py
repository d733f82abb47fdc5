"""Training on labels alone, for teachers and baselines."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kdcache.config import Location, TrainOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.image.sources.opening import open_source
from kdcache.inputs.image.views.draw import choose_canvas, parse_augment
from kdcache.inputs.pool import Decoder
from kdcache.inputs.scan import is_held_out, scan
from kdcache.losses.catalogue import LOSSES, Term
from kdcache.models.loading import choose_preprocessing, load_student
from kdcache.models.placement import Placement
from kdcache.models.runs import RunInfo
from kdcache.specs import PIXELS, Canvas
from kdcache.store.files import digest
from kdcache.tasks import TASKS
from kdcache.training.objective import Objective
from kdcache.training.run_folder import check_free
from kdcache.training.terms import Supply
from kdcache.training.world import join_world
from kdcache.workflows import inputs
from kdcache.workflows.fitting import Job, check_head, fit, with_defaults
from kdcache.workflows.inputs import Images

_IMAGES_MEASURED = 128


def train(
    model: Any, data: Any, out: Location, *, val: Any = None, **options: Any
) -> dict[str, Any]:
    """Train `model` on the labels of `data`, into the run folder `out`.

    `options` are those of `kdcache train`, with underscores.
    """
    settings = TrainOptions.parse(options)
    check_free(Path(out), settings.overwrite)
    placement = Placement.choose(settings.device, settings.precision, training=True)
    with join_world(placement.device) as world:
        return fit(_plan(model, data, val, settings, placement), Path(out), placement, world)


def _plan(spec: Any, data: Any, val: Any, options: TrainOptions, placement: Placement) -> Job:
    task = TASKS[options.task or "classification"]
    source = open_source(data, task.labels, options.reading)
    augment = options.augment or source.default_augment
    task.check_augment(augment)
    samples = scan(source, options.skip_unreadable)
    classes = samples.classes
    if len(classes) < 2:
        raise KdcacheError(
            f"Training on labels needs at least two classes, and {source} has {len(classes)}. Put "
            "the images in class folders, or distil from a cache, which needs no labels."
        )
    if not task.is_dense:
        samples = samples.subset(samples.labels >= 0)
    training, validation = Images(source, samples, range(len(classes))), None
    if options.holdout:
        held = is_held_out(samples.hashes)
        inputs.check_holdout(held, val)
        training, validation = (replace(training, samples=samples.subset(x)) for x in (~held, held))
    elif held_out := inputs.validation_source(val, source, task):
        validation = inputs.validation_images(held_out, task, classes, options.skip_unreadable)

    natural = inputs.natural_size(samples, task)
    model = load_student(
        spec,
        task.model_kind,
        len(classes),
        lambda: (samples.channels, natural),
        options.image_size,
        options.pretrained,
        options.seed,
    )
    known = model.preprocessing
    keeps_size = known and (model.fixed_size or (options.pretrained and not task.is_dense))
    size = options.image_size or (known.size if known and keeps_size else natural)
    scale = options.normalize or ((known.mean, known.std) if known else _measure_scale(training))
    preprocessing = choose_preprocessing(
        model, size, scale, inputs.crop_fraction(model, size, samples, task)
    )
    options = with_defaults(options, model, task, size, len(training.samples), sys.maxsize)
    options = options.model_copy(update={"augment": augment})

    layers = task.trace(model.module, preprocessing, model.name)
    if not check_head(model, task, layers, classes):
        raise KdcacheError(f"Training on labels needs {model.name} to give {len(classes)} logits.")
    supply = Supply(layers, True, True, "there is no teacher", False, {}, None)
    terms = [Term("ce", LOSSES["ce"], weight=1.0)]
    shared: dict[str, Any] = {"batch_size": options.batch_size, "device": placement.device}
    canvas = choose_canvas(parse_augment(augment), preprocessing, samples.largest_size)
    return Job(
        model=model,
        task=task,
        layers=layers,
        objective=Objective(model.module, task, terms, supply, 1.0, options.label_smoothing, {}),
        stream=training.stream(
            preprocessing,
            options.memory * 3 // 4,
            canvas,
            preset=parse_augment(augment),
            seed=options.seed,
            **shared,
        ),
        validation=validation.stream(preprocessing, options.memory // 4, **shared)
        if validation
        else None,
        validation_classes=classes,
        info=RunInfo(
            task=task.name,
            architecture=model.architecture,
            preprocessing=preprocessing,
            classes=classes,
        ),
        options=options,
        settings={
            "model": model.name,
            "data": str(source),
            "val": str(validation.source) if validation and not options.holdout else None,
            "data_digest": digest(samples.hashes.tobytes() + samples.labels.tobytes()),
        },
    )


def _measure_scale(images: Images) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, over images from all through the data."""
    samples = images.samples
    side = min(max(samples.largest_size), 64)
    canvas = Canvas(size=(side, side), channels=samples.channels, crop_fraction=None)
    chosen = np.unique(np.linspace(0, len(samples) - 1, _IMAGES_MEASURED).astype(int))
    decoder = Decoder(images.source, samples.keys, samples.hashes, samples.sizes, canvas)
    values = decoder.decode(chosen)[PIXELS].reshape(-1, samples.channels) / 255
    return tuple(values.mean(0).round(3).tolist()), tuple(
        values.std(0).round(3).clip(0.05).tolist()
    )
