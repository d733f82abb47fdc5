"""Training a student from a cache. The teacher is never loaded."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kdcache.config import MAX_EPOCHS_PER_VIEW, DistillOptions, Location
from kdcache.errors import KdcacheError
from kdcache.inputs.image.sources.opening import open_source
from kdcache.inputs.scan import is_held_out
from kdcache.models.loading import choose_preprocessing, load_student
from kdcache.models.model import Model
from kdcache.models.placement import Placement
from kdcache.models.runs import RunInfo
from kdcache.progress import say
from kdcache.specs import Preprocessing
from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS
from kdcache.stream.base import Stream
from kdcache.stream.cache import Cache
from kdcache.stream.fresh import FreshStream
from kdcache.stream.replay import ReplayStream
from kdcache.tasks import TASKS
from kdcache.tasks.base import Task
from kdcache.training.objective import Objective
from kdcache.training.run_folder import check_free
from kdcache.training.terms import Supply, resolve_terms
from kdcache.training.world import join_world
from kdcache.workflows import inputs
from kdcache.workflows.fitting import Job, build_objective, check_head, fit, with_defaults


def distill(
    from_cache: Location,
    student: Any,
    out: Location,
    *,
    data: Any = None,
    val: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Train `student` on the views and teacher outputs in a cache, into the run folder `out`.

    `options` are those of `kdcache distill`, with underscores.
    """
    settings = DistillOptions.parse(options)
    check_free(Path(out), settings.overwrite)
    placement = Placement.choose(settings.device, settings.precision, training=True)
    with join_world(placement.device) as world:
        cache = Cache.open(from_cache, data, settings.local_copy)
        job = plan_distillation(cache, student, val, settings, placement.device)
        losses = " ".join(f"--loss {term}" for term in job.objective.terms)
        say(f"Distilling with {losses} --temperature {job.settings['temperature']:g}")
        return fit(job, Path(out), placement, world)


def plan_distillation(
    cache: Cache, spec: Any, val: Any, options: DistillOptions, device: torch.device
) -> Job:
    """Everything that can be refused is refused here, before any training."""
    manifest = cache.manifest
    task = TASKS[options.task or manifest.task]
    if task.name != manifest.task and (task.is_dense or TASKS[manifest.task].is_dense):
        raise KdcacheError(f"{cache} is for {manifest.task}, not {task.name}. Drop --task.")
    model, preprocessing = _load_student(cache, spec, task, options)
    held = is_held_out(cache.table.hashes) & cache.table.live if options.holdout else None
    if held is not None:
        inputs.check_holdout(held[cache.table.live], val)
    options = with_defaults(
        options,
        model,
        task,
        preprocessing.size,
        manifest.data.samples,
        _most_epochs(cache, options),
    )
    assert options.batch_size

    layers = task.trace(model.module, preprocessing, model.name)
    has_logits = check_head(model, task, layers, manifest.classes)
    supply = Supply(
        student=layers,
        student_has_logits=has_logits,
        has_labels=manifest.data.labelled > 0,
        no_logits=_why_no_logits(cache, task, model, preprocessing),
        dense_logits=task.name == "segmentation",
        features=cache.features,
        teacher_embedding=manifest.embedding,
    )
    recipe = options.recipe or manifest.recipe or task.recipe
    terms = resolve_terms(options.loss, recipe, supply, options.batch_size)
    temperature = options.temperature or task.temperature
    objective = build_objective(
        lambda: Objective(
            model.module,
            task,
            terms,
            supply,
            temperature,
            options.label_smoothing,
            options.loss_options,
        ),
        options.seed,
    )
    excluded = held
    if not objective.arrays and not task.is_dense:  # labels alone learn nothing from the unlabelled
        excluded = (cache.table.labels < 0) | (False if held is None else held)
    shared = {"preprocessing": preprocessing, "batch_size": options.batch_size, "device": device}
    classes = manifest.classes if has_logits else ()
    validation = _validation(cache, task, val, held, options, shared)
    return Job(
        model=model,
        task=task,
        layers=layers,
        objective=objective,
        stream=ReplayStream.of(
            cache,
            names=objective.arrays,
            excluded=excluded,
            seed=options.seed,
            memory=options.memory * 7 // 8,
            temperature=temperature,
            **shared,
        ),
        validation=validation,
        validation_classes=manifest.classes,
        info=RunInfo(
            task=task.name,
            architecture=model.architecture,
            preprocessing=preprocessing,
            classes=classes,
            cache=str(cache),
            teacher=manifest.teacher.model_dump(
                include={"name", "parameters", "bytes", "latency_ms"}
            )
            | {"validation": manifest.statistics.get("validation")},
        ),
        options=options,
        settings={
            "student": model.name,
            "from_cache": str(cache),
            "cache_id": manifest.id,
            "loss": [str(term) for term in objective.terms],
            "temperature": temperature,
            "val": str(validation.pool.decoder.source)
            if isinstance(validation, FreshStream) and held is None
            else None,
        },
        teacher_predictions=_teacher_predictions(cache),
    )


def _load_student(
    cache: Cache, spec: Any, task: Task, options: DistillOptions
) -> tuple[Model, Preprocessing]:
    teacher, canvas = cache.manifest.preprocessing, cache.manifest.canvas
    # Enlarging small images serves a pretrained teacher, and would only slow a built-in student.
    scale = min(1, max(canvas.size[0] / teacher.size[0], canvas.size[1] / teacher.size[1]))
    natural = (round(teacher.size[0] * scale), round(teacher.size[1] * scale))
    model = load_student(
        spec,
        task.model_kind,
        len(cache.manifest.classes),
        lambda: (canvas.channels, natural),
        options.image_size,
        options.pretrained,
        options.seed,
    )
    own = model.preprocessing
    fixed = own.size if own and model.fixed_size else model.architecture.size
    statistics = own if own and options.pretrained else teacher
    return model, choose_preprocessing(
        model,
        options.image_size or fixed or teacher.size,
        options.normalize or (statistics.mean, statistics.std),
        teacher.crop_fraction,
    )


def _most_epochs(cache: Cache, options: DistillOptions) -> int:
    if cache.manifest.augment == "none" or options.allow_few_views:
        return sys.maxsize
    most = MAX_EPOCHS_PER_VIEW * cache.views
    if options.epochs and options.epochs > most:
        raise KdcacheError(
            f"{options.epochs} epochs over {cache.views} cached views would replay each view more "
            f"than {MAX_EPOCHS_PER_VIEW} times, which can be worse than having no teacher. Run "
            f"build-cache again with --views {-(-options.epochs // MAX_EPOCHS_PER_VIEW)} or more "
            "(it adds only the new views), or pass --allow-few-views."
        )
    return most


def _why_no_logits(
    cache: Cache, task: Task, model: Model, preprocessing: Preprocessing
) -> str | None:
    if LOGITS not in cache.arrays:
        return "the cache has no logits (build-cache --logits fp16 or --head probe adds them)"
    ours, theirs = task.anchors(model.module, preprocessing), cache.manifest.teacher.anchors
    if ours != theirs:
        return (
            f"the teacher has {theirs} and the student has {ours}, so their logits do not line up; "
            "the feature losses (at, sp, fitnet, cwd) do not need them to"
        )
    return None


def _validation(
    cache: Cache,
    task: Task,
    val: Any,
    held: Array | None,
    options: DistillOptions,
    shared: dict[str, Any],
) -> Stream | None:
    manifest, memory = cache.manifest, options.memory // 8
    if held is not None:
        if cache.embeds_images:  # only the cached views exist
            return ReplayStream.of(
                cache, names=[], excluded=~held, seed=None, memory=memory, **shared
            )
        return inputs.cached_images(cache, held).stream(memory=memory, **shared)
    recorded = (manifest.statistics.get("validation") or {}).get("location")
    if val is None and recorded and Path(recorded).exists():
        val = open_source(recorded, task.labels, run_code=False)
    has_own_split = bool(manifest.data.classes) and not cache.embeds_images
    source = inputs.validation_source(val, cache.source if has_own_split else None, task)
    if source is None:
        return None
    images = inputs.validation_images(source, task, manifest.classes, options.skip_unreadable)
    return images.stream(memory=memory, **shared)


def _teacher_predictions(cache: Cache) -> dict[str, torch.Tensor]:
    """They go into the run, so that `evaluate` can report agreement without the cache."""
    if "validation" not in cache.manifest.columns:
        return {}
    hashes, predicted = np.array(cache.reader.column("validation"))
    return {"hashes": torch.from_numpy(hashes), "predicted": torch.from_numpy(predicted)}
