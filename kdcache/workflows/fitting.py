"""What `train` and `distill` share: defaults, the run folder, and setting the loop going."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kdcache.config import FitOptions
from kdcache.disk import locked
from kdcache.errors import KdcacheError
from kdcache.models import builtins
from kdcache.models.model import Model
from kdcache.models.placement import Placement, move, place
from kdcache.models.runs import RunInfo
from kdcache.models.taps import Layers
from kdcache.report.charts import curves
from kdcache.stream.base import Stream
from kdcache.tasks.base import Task
from kdcache.training.loop import Trainer
from kdcache.training.objective import Objective
from kdcache.training.run_folder import TEACHER, RunFolder, check_free
from kdcache.training.validation import Validation
from kdcache.training.world import World

Options = TypeVar("Options", bound=FitOptions)
_IMAGES_TO_SEE = 300_000
_SMALL_IMAGE, _MANY_IMAGES = 64 * 64, 20_000


def with_defaults(
    options: Options, model: Model, task: Task, size: tuple[int, int], images: int, most_epochs: int
) -> Options:
    """Fill in the settings that depend on the model and the data."""
    is_small = size[0] * size[1] <= _SMALL_IMAGE
    if options.optimizer == "sgd":
        rate = 0.01 if options.pretrained else 0.1
    elif builtins.is_builtin(model.name):
        rate = 6e-3
    else:
        is_transformer = any(isinstance(m, torch.nn.LayerNorm) for m in model.module.modules())
        rate = (1e-3 if is_transformer else 3e-3) / (5 if options.pretrained else 1)
    defaults = {
        "task": task.name,
        "batch_size": 16 if task.is_dense else 128 if is_small and images >= _MANY_IMAGES else 64,
        "epochs": min(int(np.clip(_IMAGES_TO_SEE // images, 20, 100)), most_epochs),
        "lr": rate,
        "weight_decay": 5e-4 if options.optimizer == "sgd" else 0.05,
    }
    return options.model_copy(
        update={k: v for k, v in defaults.items() if getattr(options, k) is None}
    )


def check_head(model: Model, task: Task, layers: Layers, classes: Sequence[str]) -> bool:
    """Whether the student has one logit for each class. Only an embedding can do without."""
    logits = task.logits(layers.output)
    width = 0 if logits is None else task.classes_in(logits)
    if classes and width != len(classes) and task.name != "embedding":
        raise KdcacheError(
            f"{model.name} gives {width} {task.name} logits, and there are {len(classes)} classes. "
            "Give its factory a num_classes parameter, or check --task."
        )
    return bool(classes) and width == len(classes)


@dataclass
class Job:
    """A model and everything that it is to be trained on."""

    model: Model
    task: Task
    layers: Layers
    objective: Objective
    stream: Stream
    validation: Stream | None
    validation_classes: Sequence[str]
    info: RunInfo
    options: FitOptions
    settings: dict[str, Any]  # beyond the options, for the run's config
    teacher_predictions: dict[str, Tensor] = field(default_factory=dict)


def build_objective(make: Callable[[], Objective], seed: int) -> Objective:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + 1)
        return make()


def fit(job: Job, out: Path, placement: Placement, world: World) -> dict[str, Any]:
    student, task, device = job.model.module, job.task, placement.device
    run = RunFolder(out, job.info, writes=world.is_lead)
    config = job.options.model_dump(mode="json", exclude={"loss"}) | job.settings
    config["preprocessing"] = job.info.preprocessing.model_dump(mode="json")
    with locked(out, out) if world.is_lead else nullcontext():
        check_free(out, job.options.overwrite)
        run.begin(config)
        if job.teacher_predictions:
            run.save(TEACHER, job.teacher_predictions, {})
        world.barrier()
        layout = place(
            student, lambda images: task.call(student, images), job.layers.images.to(device)
        )
        move(job.objective, device, layout)
        job.stream.layout = layout
        validate = None
        if job.validation:
            job.validation.layout = layout
            validation = Validation(task, job.validation, job.validation_classes, placement, world)
            predict = task.predictor(student, job.layers, bool(job.info.classes))
            validate = lambda: validation.score(student, predict)  # noqa: E731
        epochs = Trainer(
            job.objective, job.stream, validate, run, job.options, placement, world
        ).fit()
        move(student, device, torch.contiguous_format)
        run.finish(student.eval(), curves(epochs, task.metric))
    return {
        "run": str(out),
        "task": task.name,
        "parameters": job.model.parameters,
        "losses": [str(term) for term in job.objective.terms],
        "epochs": epochs,
    } | {key: value for key, value in epochs[-1].items() if key == task.metric}
