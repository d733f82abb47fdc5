"""Which optimiser moves each parameter, and at what rate."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kdcache.models.placement import Placement
from kdcache.models.taps import PENULTIMATE
from kdcache.tasks.common.base import Network
from kdcache.training.objective import Objective
from kdcache.training.spec import RunSpec

_NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)]  # of each step's polynomial (Jordan et al., 2024)
_MUON_SHARE = 0.5  # the most that its operations may be of a step's own
_RATE_FOR_NEW_PARTS, _MOST_BOOST = 6e-3, 10.0
_NARROWEST = 8  # a matrix with a shorter side has too little to make orthogonal


class Muon(Optimizer):
    """Momentum, made orthogonal by timm's iteration and scaled to the size of AdamW's steps.

    timm's own optimiser always iterates in bfloat16, which is many times slower on most CPUs.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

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
                momenta, _NEWTON_SCHULZ_STEPS, _COEFFICIENTS, dtype=self._dtype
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
    """What Muon can move: the weights of linear layers and full convolutions, short of the head."""
    head = network.layers.by_name.get(PENULTIMATE) if network.classes else None
    return [
        part.weight
        for path, part in network.module.named_modules()
        if isinstance(part, nn.Linear | nn.Conv2d) and getattr(part, "groups", 1) == 1
        if isinstance(part.weight, nn.Parameter) and part.weight.requires_grad
        if min(part.weight.flatten(1).shape) >= _NARROWEST and not (head and path == head.path)
    ]


def cheap_matrices(network: Network, samples_a_step: int) -> list[Tensor]:
    """The body's matrices short of the dearest, or none if that would leave out half of them.

    Operations are counted, not timed, so that the choice is the same on every machine.
    """
    matrices = body_matrices(network)
    costs = np.array([_operations_to_orthogonalise(matrix) for matrix in matrices])
    allowed = _MUON_SHARE * samples_a_step * _operations_to_train(network)
    cheap = [
        matrix
        for matrix, cost in zip(matrices, costs, strict=True)
        if costs[costs <= cost].sum() <= allowed
    ]
    return cheap if 2 * len(cheap) > len(matrices) else []


def _operations_to_orthogonalise(matrix: Tensor) -> int:
    short, long = sorted(matrix.flatten(1).shape)
    return _NEWTON_SCHULZ_STEPS * 2 * short**2 * (2 * long + short)


def _operations_to_train(network: Network) -> int:
    """On one sample, forward and back."""
    return sum(
        6 * math.prod(layer.shape) * math.prod(part.weight.shape[1:])
        for layer in network.layers.by_name.values()
        if layer.path and layer.name != PENULTIMATE
        if isinstance(part := network.module.get_submodule(layer.path), nn.Linear | nn.Conv2d)
    )


def make_optimizers(objective: Objective, spec: RunSpec, placement: Placement) -> list[Optimizer]:
    """Biases, normalisation layers and whatever the model names get no weight decay.

    A group's `boost` multiplies its rate.
    """
    student: Any = objective.student
    spared = set(student.no_weight_decay()) if hasattr(student, "no_weight_decay") else set()
    matrices: dict[Tensor, None] = {}
    if spec.optimizer == "muon":
        cheap = cheap_matrices(objective.network, spec.batch_size * spec.accumulate)
        matrices = dict.fromkeys(cheap or body_matrices(objective.network))
    boost = 1.0
    if (spec.pretrained or spec.weights) and spec.optimizer != "sgd":
        boost = float(np.clip(_RATE_FOR_NEW_PARTS / spec.lr, 1, _MOST_BOOST))
    new = _new_parameters(objective) if boost > 1 else set()
    decayed, plain, boosted = list[Tensor](), list[Tensor](), list[Tensor]()
    for name, parameter in objective.named_parameters():
        is_spared = name.removeprefix("student.") in spared or _is_position_or_token(name)
        if is_spared or parameter in new:
            matrices.pop(parameter, None)
        if parameter.requires_grad and parameter not in matrices:
            usual = plain if is_spared or parameter.dim() <= 1 else decayed
            (boosted if parameter in new else usual).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": spec.weight_decay},
        {"params": plain, "weight_decay": 0.0},
        {"params": boosted, "weight_decay": 0.0, "boost": boost},
    ]
    if spec.optimizer == "sgd":
        return [torch.optim.SGD(groups, spec.lr, momentum=0.9, nesterov=True, fused=True)]
    optimizers: list[Optimizer] = [torch.optim.AdamW(groups, spec.lr, fused=True)]
    if matrices:
        is_narrow = placement.device.type == "cuda" or placement.dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_narrow else torch.float32
        optimizers.append(Muon(list(matrices), spec.lr, spec.weight_decay, dtype))
    return optimizers


def _new_parameters(objective: Objective) -> set[Tensor]:
    """The adaptors and a head that starts at zero, which lag at the rate of a trained body."""
    zeroed = (
        part
        for part in objective.student.modules()
        if isinstance(part, nn.Linear | nn.Conv2d) and not part.weight.any()
    )
    return {parameter for part in (objective.bound, *zeroed) for parameter in part.parameters()}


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
