"""Preparing a student for --prune and --quantize."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdcache.config import DistillOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.base import Prepared
from kdcache.inputs.batch import Batch
from kdcache.models.int8_simulation import Int8Simulation
from kdcache.models.pruning import prune
from kdcache.models.runs import is_run
from kdcache.progress import say
from kdcache.tasks.common.base import Network, Task

_ROWS_MEASURED = 32


def starting_trained(student: Any, options: DistillOptions) -> DistillOptions:
    """To compress a run means to start from its weights."""
    if options.quantize and options.compile:
        raise KdcacheError("--quantize cannot be compiled. Drop --compile.")
    implied = _is_run(student) and (options.prune or options.quantize) and not options.weights
    return options.model_copy(update={"pretrained": True}) if implied else options


def rate_share(student: Any, options: DistillOptions) -> float:
    """Adapting to rounding takes small steps. The usual rate would first undo the run's work."""
    return 0.2 if _is_run(student) and options.quantize and not options.prune else 1.0


def _is_run(student: Any) -> bool:
    return isinstance(student, str | os.PathLike) and is_run(Path(student))


def pruned(prepared: Prepared, task: Task, share: float | None) -> Prepared:
    if share is None:
        return prepared
    if not prepared.model.pretrained:
        raise KdcacheError(
            f"--prune keeps the channels that matter, and {prepared.model.name} has learnt nothing "
            "yet. Give a run folder as --student, or add --weights or --pretrained."
        )
    inputs = task.trace(prepared).inputs
    return replace(prepared, model=prune(prepared.model, task.call, inputs, share))


def check_quantizable(task: Task) -> None:
    if task.scored == "predictor":
        raise KdcacheError(f"--quantize is not for {task.name}. Drop it.")


def simulation(task: Task, network: Network) -> Int8Simulation:
    check_quantizable(task)
    return Int8Simulation(network.module, lambda: task.call(network.module, network.layers.inputs))


def choose_int8_layers(int8: Int8Simulation, task: Task, network: Network, batch: Batch) -> None:
    predict, inputs = task.predictor(network), batch.inputs[:_ROWS_MEASURED]
    if spared := int8.spare_the_sensitive(network.module, lambda: predict(inputs)):
        say(f"{spared} of {len(int8.paths)} layers are too sensitive for int8, and stay in float.")
