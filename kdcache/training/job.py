"""A model and everything that it is to be trained on, with the defaults filled in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from kdcache.config import FitOptions
from kdcache.errors import KdcacheError, unknown
from kdcache.inputs.base import Prepared
from kdcache.losses.catalogue import Term
from kdcache.models import builtins
from kdcache.models.model import Model
from kdcache.models.placement import evaluating
from kdcache.models.runs import RunInfo
from kdcache.models.weights import fingerprint
from kdcache.store.arrays import Array
from kdcache.store.files import digest
from kdcache.stream.base import Stream
from kdcache.tasks.common.base import Network, Task
from kdcache.training.objective import Objective
from kdcache.training.optimizers import muon_operations
from kdcache.training.spec import RunSpec, as_given
from kdcache.training.terms import Supply

_MUON_SHARE = 0.5  # the most that its operations may be of a step's own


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

    def objective(self, terms: Sequence[Term]) -> Objective:
        spec = self.spec
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed + 1)
            return Objective(self.supply, terms, spec.temperature, spec.loss_options, self.frozen)


def resolve_run(
    options: FitOptions,
    prepared: Prepared,
    supply: Supply,
    terms: Sequence[Term],
    samples: int,
    depends_on: Mapping[str, str],
    **settled: Any,
) -> RunSpec:
    """The rate and the weights that the user left open are first guesses, which `tune` replaces."""
    task, model = supply.task, prepared.model
    names = [term.name for term in terms]
    for name in getattr(options, "loss_options", {}).keys() - set(names):
        raise unknown("loss in loss_options", name, names)
    usual = task.batch_size or task.input.training_batch(prepared.preprocessing, samples)
    batch_size = options.batch_size or usual
    optimizer = options.optimizer or _optimizer(
        task, supply.student, batch_size * options.accumulate
    )
    defaults = {
        "epochs": task.input.default_epochs(samples),
        "lr": _first_rate(model, optimizer),
        "weight_decay": 5e-4 if optimizer == "sgd" else 0.05,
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


def _optimizer(task: Task, network: Network, batch_size: int) -> str:
    """Counted, not timed, so that the choice is the same on every machine."""
    inputs = network.layers.inputs
    with evaluating(network.module), FlopCounterMode(display=False) as counter:
        task.call(network.module, inputs)
    step = 3 * counter.get_total_flops() * batch_size / len(inputs)
    return "muon" if 0 < muon_operations(network) <= _MUON_SHARE * step else "adamw"


def _first_rate(model: Model, optimizer: str) -> float:
    if optimizer == "sgd":
        return 0.01 if model.pretrained else 0.1
    rate = 6e-3
    if not builtins.is_builtin(model.name):
        is_transformer = any(isinstance(m, nn.LayerNorm) for m in model.module.modules())
        rate = 1e-3 if is_transformer else 3e-3
    return float(f"{rate * (2 if optimizer == 'muon' else 1) / (5 if model.pretrained else 1):.2g}")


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
