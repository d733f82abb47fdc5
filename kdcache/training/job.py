"""A model and everything that it is to be trained on, with the defaults filled in."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from kdcache.config import FitOptions
from kdcache.errors import KdcacheError, unknown
from kdcache.inputs.base import Prepared
from kdcache.losses.catalogue import Term
from kdcache.models.int8_simulation import Int8Simulation
from kdcache.models.model import Model
from kdcache.models.runs import RunInfo
from kdcache.models.weights import fingerprint
from kdcache.store.arrays import Array
from kdcache.store.files import digest
from kdcache.stream.base import Stream
from kdcache.training.defaults import default_decay, default_optimizer, first_rate
from kdcache.training.objective import Objective
from kdcache.training.spec import RunSpec, as_given
from kdcache.training.terms import Supply


@dataclass(frozen=True)
class Job:
    model: Model
    supply: Supply
    terms: Sequence[Term]
    frozen: Sequence[nn.Module]
    stream: Stream
    seen: Mapping[str, Array]  # the hashes of the samples `trained` on, and of the `labelled` ones
    validation: Stream | None
    validation_classes: Sequence[str]
    info: RunInfo
    spec: RunSpec
    teacher_predictions: Mapping[str, Array] = field(default_factory=dict)
    int8: Int8Simulation | None = None

    def objective(self, terms: Sequence[Term]) -> Objective:
        spec = self.spec
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed + 1)
            return Objective(
                self.supply, terms, spec.temperature, spec.loss_options, self.frozen, self.int8
            )


def resolve_run(
    options: FitOptions,
    prepared: Prepared,
    supply: Supply,
    terms: Sequence[Term],
    samples: int,
    depends_on: Mapping[str, str],
    rate_share: float = 1.0,
    **settled: Any,
) -> RunSpec:
    """The rate and the weights that the user left open are first guesses, which `tune` replaces."""
    task, model = supply.task, prepared.model
    names = [term.name for term in terms]
    for name in getattr(options, "loss_options", {}).keys() - set(names):
        raise unknown("loss in loss_options", name, names)
    usual = task.batch_size or task.input.training_batch(prepared.preprocessing, samples)
    batch_size = options.batch_size or usual
    samples_a_step = batch_size * options.accumulate
    optimizer = options.optimizer or default_optimizer(supply.student, samples_a_step)
    epochs = settled.get("epochs") or options.epochs or task.input.default_epochs(samples)
    steps = epochs * math.ceil(max(samples, 1) / samples_a_step)
    rate = options.lr or float(f"{rate_share * first_rate(model, optimizer):.2g}")
    defaults = {
        "epochs": epochs,
        "lr": rate,
        "weight_decay": default_decay(model, optimizer, rate, steps),
    }
    given = {name: value for name, value in options if value is not None}
    return RunSpec.model_validate(
        defaults
        | given
        | settled
        | {"task": task.name, "batch_size": batch_size, "optimizer": optimizer}
        | {"loss": [str(term) for term in terms], "preprocessing": prepared.preprocessing}
        | {"given": as_given(options), "depends_on": {"the model": _digest(model), **depends_on}}
    )


def _digest(model: Model) -> str:
    """Of its structure, and of its weights where they came from a file."""
    structure = re.sub(r"0x[0-9a-f]+", "", repr(model.module))
    state = model.module.state_dict()
    shapes = [(name, tuple(getattr(value, "shape", ()))) for name, value in state.items()]
    start = fingerprint(state) if model.pretrained and not model.architecture.is_code else ""
    return digest(repr((structure, shapes, start)).encode())


def frozen_parts(model: Model, names: Sequence[str]) -> list[nn.Module]:
    """`LAYER` is that module alone, and `..LAYER` all that the model defines up to its end."""
    modules = {name: part for name, part in model.module.named_modules() if name}
    order, parts = list(modules), []
    for name in names:
        if (layer := name.removeprefix("..")) not in modules:
            raise unknown(
                f"layer of {model.name} to freeze", layer, modules, "See 'kdcache layers'."
            )
        earlier = order[: order.index(layer)] if layer != name else []
        parts += [modules[x] for x in (*earlier, layer) if not layer.startswith(f"{x}.")]
    return parts


def chosen_share(hashes: Array, fraction: float, what: object) -> Array:
    """Content decides, so a smaller share is part of every larger one, also as the data grows."""
    chosen = np.asarray((hashes >> 20) % 1_000_000 < fraction * 1_000_000)
    if not chosen.any():
        raise KdcacheError(f"--fraction {fraction:g} leaves no sample of {what}. Raise it.")
    return chosen
