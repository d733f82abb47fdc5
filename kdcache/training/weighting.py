"""Weights that give each loss its share of the student's gradient."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Term
from kdcache.models.placement import Placement
from kdcache.store.arrays import Array
from kdcache.training.objective import Objective

_HALF_SCALE = 256.0  # keeps small gradients from vanishing in fp16


def gradient_sizes(objective: Objective, batch: Batch, placement: Placement) -> Array:
    """For each term without a weight: its gradient's norm, and that of the others together.

    Both are over the student's parameters that the term reaches.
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
        sizes[number] = norm(own), norm(shared)
    return sizes


def balanced_weights(terms: Sequence[Term], sizes: Array) -> list[float]:
    """Until both gradients exist, as behind a head that starts at zero, a term waits at 0."""
    fixed = _fixed_weights(terms)
    # The shares of a recipe are of one whole, of which the anchors have only a part.
    whole = (
        sum(term.share for number, term in enumerate(terms) if number in fixed)
        if any(t.share != 1 for t in terms)
        else 1
    )
    weights = []
    for number, (term, (own, reference)) in enumerate(zip(terms, sizes.tolist(), strict=True)):
        ratio = reference / own if 0 < own < np.inf and reference < np.inf else 0.0
        weights.append(fixed.get(number, float(f"{term.share / whole * ratio:.3g}")))
    return weights


def _fixed_weights(terms: Sequence[Term]) -> dict[int, float]:
    """With no anchor and no weight given, the first term sets the scale."""
    fixed = {n: term.weight for n, term in enumerate(terms) if term.weight is not None}
    return fixed or {0: 1.0}
