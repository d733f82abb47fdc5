"""Weights that give each loss its share of the student's gradient."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Term
from kdcache.models.placement import Placement
from kdcache.store.arrays import Array
from kdcache.tasks.common.base import Task
from kdcache.training.objective import Objective

_VECTORS_TO_LEARN_FROM = 2000  # a new model learns fewer by heart, at the cost of its other losses
_HALF_SCALE = 256.0  # keeps small gradients from vanishing in fp16


def gradient_sizes(objective: Objective, batch: Batch, placement: Placement) -> Array:
    """For each term without a weight: its gradient's norm, and that of the others together.

    Both are over the student's parameters that the term reaches. Where the others do not reach
    those, as behind a head that starts at zero, theirs is over all.
    """
    parameters = [p for p in objective.student.parameters() if p.requires_grad]
    scale = _HALF_SCALE if placement.dtype == torch.float16 else 1.0

    def gradients(value: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(value * scale, parameters, retain_graph=True, allow_unused=True)

    def norm(chosen: Sequence[Tensor | None]) -> float:
        return float(torch.nn.utils.get_total_norm([x for x in chosen if x is not None]))

    with placement.autocast():
        values = objective.train().values(batch)
    fixed = _fixed_weights(objective.terms)
    reference = gradients(torch.stack([values[n] * weight for n, weight in fixed.items()]).sum())
    sizes = np.zeros((len(values), 2))
    for number in set(range(len(values))) - fixed.keys():
        own = gradients(values[number])
        shared = [theirs for ours, theirs in zip(own, reference, strict=True) if ours is not None]
        sizes[number] = norm(own), norm(shared) or norm(reference)
    return sizes


def tempered(term: Term, task: Task, samples: int, is_trained: bool) -> Term:
    """A loss on layers, weakened where at full strength it would cost more than it teaches."""
    strength = term.loss.strength * (task.layer_strength if term.loss.is_on_layers else 1)
    if term.loss.takes[0] == "pooled" and not is_trained:
        strength *= min(samples / _VECTORS_TO_LEARN_FROM, 1)
    return replace(term, loss=replace(term.loss, strength=strength))


def balanced_weights(terms: Sequence[Term], sizes: Array, earlier: Sequence[float]) -> list[float]:
    """Gradients then stand to each other as the shares do. Without both, `earlier` stands."""
    fixed = _fixed_weights(terms)
    # Of a recipe, the fixed terms have their own shares. Named ones count as one whole together.
    is_recipe = any(term.share != 1 for term in terms)
    whole = sum(terms[number].share for number in fixed) if is_recipe else 1
    weights = [fixed.get(number, weight) for number, weight in enumerate(earlier)]
    for number, (own, reference) in enumerate(sizes.tolist()):
        if 0 < own < np.inf and 0 < reference < np.inf:
            share = terms[number].share * terms[number].loss.strength / whole
            weights[number] = float(f"{share * reference / own:.3g}")
    return weights


def _fixed_weights(terms: Sequence[Term]) -> dict[int, float]:
    """With no anchor and no weight given, the first term sets the scale."""
    fixed = {n: term.weight for n, term in enumerate(terms) if term.weight is not None}
    return fixed or {0: 1.0}
