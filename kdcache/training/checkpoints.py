"""What a run needs to go on exactly where it stopped."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from kdcache.training.stepper import Stepper
from kdcache.training.world import World
from kdcache.upgrade import upgrade_checkpoint

Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]


@dataclass
class Position:
    """How far a run has come."""

    epoch: int = 0
    step: int = 0  # within the epoch, as are the fields below
    samples: int = 0
    seconds: float = 0.0
    sums: list[float] = field(default_factory=list)  # of each term over the samples


def pack(stepper: Stepper, position: Position, world: World) -> Checkpoint:
    objective = stepper.objective
    tensors = {f"model.{name}": value for name, value in objective.state_dict().items()}
    for name, parameter in objective.named_parameters():
        for optimizer in stepper.optimizers:
            state = optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{name}.{key}": value for key, value in state.items()}
    return tensors, {"ranks": world.gather(asdict(position)), "scaler": stepper.scaler.state_dict()}


def restore(stepper: Stepper, checkpoint: Checkpoint, world: World) -> Position:
    objective, (tensors, notes) = stepper.objective, checkpoint
    parameters = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    if "epochs" in notes["ranks"][0]:
        ranks = [(name, parameter.dim()) for name, parameter in parameters.items()]
        on_labels = sum(term.loss.takes == "labels" for term in objective.terms)
        tensors, notes = upgrade_checkpoint(tensors, notes, ranks, on_labels)
    model = {k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")}
    objective.load_state_dict(model)
    owners = {p: o for o in stepper.optimizers for group in o.param_groups for p in group["params"]}
    for name, value in tensors.items():
        if name.startswith("optimizer."):
            name, _, key = name.removeprefix("optimizer.").rpartition(".")
            parameter = parameters[name]
            # Fused optimisers need each state on its parameter's device and in its memory layout.
            like = torch.empty_like(parameter) if key != "step" else parameter.new_empty(())
            owners[parameter].state[parameter][key] = like.copy_(value)
    if notes["scaler"]:
        stepper.scaler.load_state_dict(notes["scaler"])
    if len(notes["ranks"]) == world.size:
        return Position(**notes["ranks"][world.rank])
    return Position(notes["ranks"][0]["epoch"])  # it was divided among other ranks, so starts again
