"""Which optimiser moves each parameter, and at what rate."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kdcache.models.taps import PENULTIMATE
from kdcache.tasks.common.base import Network
from kdcache.training.objective import Objective
from kdcache.training.spec import RunSpec

_NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)]  # of each step's polynomial (Jordan et al., 2024)
_NARROWEST = 8  # a matrix with a shorter side has too little to make orthogonal


class Muon(Optimizer):
    """Momentum, made orthogonal by timm's iteration and scaled to the size of AdamW's steps.

    timm's own optimiser always iterates in bfloat16, which is many times slower on most CPUs.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        from timm.optim.muon import zeropower_via_newtonschulz

        [group] = self.param_groups
        by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape.setdefault(tuple(parameter.shape), []).append(parameter)
        for shape, parameters in by_shape.items():
            momenta = torch.stack(
                [self._momentum(parameter).flatten(1) for parameter in parameters]
            )
            directions = zeropower_via_newtonschulz(
                momenta,
                _NEWTON_SCHULZ_STEPS,
                _COEFFICIENTS,
                dtype=torch.bfloat16 if momenta.is_cuda else torch.float32,
            )
            size = 0.2 * math.sqrt(max(momenta.shape[1:]))
            for parameter, direction in zip(parameters, directions, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(direction.reshape(shape), alpha=group["lr"] * size)

    def _momentum(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        momentum: Tensor = state["momentum"].lerp_(parameter.grad, 0.05)
        return momentum


def body_matrices(network: Network) -> list[Tensor]:
    """What Muon moves: the weights of linear layers and full convolutions, short of the head."""
    head = network.layers.by_name.get(PENULTIMATE) if network.classes else None
    return [
        part.weight
        for path, part in network.module.named_modules()
        if isinstance(part, nn.Linear | nn.Conv2d) and getattr(part, "groups", 1) == 1
        if isinstance(part.weight, nn.Parameter) and part.weight.requires_grad
        if min(part.weight.flatten(1).shape) >= _NARROWEST and not (head and path == head.path)
    ]


def muon_operations(network: Network) -> int:
    """In one step."""
    sides = (sorted(weight.flatten(1).shape) for weight in body_matrices(network))
    return _NEWTON_SCHULZ_STEPS * sum(2 * short**2 * (2 * long + short) for short, long in sides)


def make_optimizers(objective: Objective, spec: RunSpec) -> list[Optimizer]:
    """Biases, normalisation layers and whatever the model names get no weight decay."""
    student: Any = objective.student
    spared = set(student.no_weight_decay()) if hasattr(student, "no_weight_decay") else set()
    matrices = dict.fromkeys(body_matrices(objective.network) if spec.optimizer == "muon" else ())
    decayed, plain = list[Tensor](), list[Tensor]()
    for name, parameter in objective.named_parameters():
        is_spared = name.removeprefix("student.") in spared or _is_position_or_token(name)
        if is_spared:
            matrices.pop(parameter, None)
        if parameter.requires_grad and parameter not in matrices:
            (plain if is_spared or parameter.dim() <= 1 else decayed).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": spec.weight_decay},
        {"params": plain, "weight_decay": 0.0},
    ]
    if spec.optimizer == "sgd":
        return [torch.optim.SGD(groups, spec.lr, momentum=0.9, nesterov=True, fused=True)]
    optimizers: list[Optimizer] = [torch.optim.AdamW(groups, spec.lr, fused=True)]
    return optimizers + ([Muon(list(matrices), spec.lr, spec.weight_decay)] if matrices else [])


def _is_position_or_token(name: str) -> bool:
    """Hugging Face's and torchvision's models have no `no_weight_decay` to name these."""
    return name.endswith(("cls_token", "class_token", "position_embeddings", "pos_embedding"))


def learning_rate(spec: RunSpec, done: float) -> float:
    """The rate when the share `done` of the run is over."""
    if done < spec.warmup:
        return spec.lr * done / spec.warmup
    if spec.schedule == "constant":
        return spec.lr
    return spec.lr * (1 + math.cos(math.pi * (done - spec.warmup) / (1 - spec.warmup))) / 2
