"""The optimiser, first rate and weight decay that suit a model and the length of its run."""

import math

import numpy as np
from torch import nn

from kdcache.models import builtins
from kdcache.models.model import Model
from kdcache.tasks.common.base import Network
from kdcache.training.optimizers import cheap_matrices

_RATE_PER_WEIGHT = 0.01  # AdamW's step on trained weights, as a share of their size
_MOST_FOR_TRAINED = 3e-3  # however large the weights, a higher rate unlearns them
_USUAL_DECAY, _MOST_DECAY = 0.05, 0.7
_SHRINKAGE = 0.35  # rate x decay x the root of the steps


def default_optimizer(network: Network, samples_a_step: int) -> str:
    return "muon" if cheap_matrices(network, samples_a_step) else "adamw"


def first_rate(model: Model, optimizer: str) -> float:
    if optimizer == "sgd":
        return 0.01 if model.pretrained else 0.1
    if model.pretrained and (size := _weight_size(model.module)):
        rate = _RATE_PER_WEIGHT * size
    else:
        rate = 6e-3 if builtins.is_builtin(model.name) else 3e-3
    if any(isinstance(part, nn.LayerNorm) for part in model.module.modules()):
        rate /= 3
    rate *= 2 if optimizer == "muon" else 1
    return float(f"{min(rate, _MOST_FOR_TRAINED) if model.pretrained else rate:.2g}")


def _weight_size(module: nn.Module) -> float:
    """Published weights of one architecture can differ sevenfold in size, and so do their rates."""
    matrices = (x.detach().float() for x in module.parameters() if x.dim() > 1 and x.any())
    return float(np.median([x.square().mean().sqrt().item() for x in matrices] or [0]))


def default_decay(model: Model, optimizer: str, rate: float, steps: int) -> float:
    """Decay acts in each step, so a short run needs more. Much would erase trained weights."""
    if optimizer == "sgd":
        return 5e-4
    if model.pretrained:
        return _USUAL_DECAY
    decay = _SHRINKAGE / rate / math.sqrt(steps)
    return float(f"{np.clip(decay, _USUAL_DECAY, _MOST_DECAY):.2g}")
