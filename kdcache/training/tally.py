"""Each loss's sum over an epoch, kept on the device, and a watch for non-finite ones."""

import torch
from torch import Tensor

from kdcache.errors import KdcacheError
from kdcache.training.checkpoints import Position
from kdcache.training.objective import Objective

# In fp16 a step can overflow by chance, and the scaler skips it. This many in a row are no chance.
_OVERFLOWS_FORGIVEN = 20


class Tally:
    def __init__(self, objective: Objective, sums: list[float], has_scaler: bool) -> None:
        self._terms = objective.terms
        self._sums = torch.tensor(sums or [0.0] * len(self._terms)).to(objective.weights.device)
        self._forgiven = _OVERFLOWS_FORGIVEN * has_scaler
        # How many steps in a row each term has not been finite. The first to fail spoils the
        # weights and so the others, and is the one with the longest streak.
        self._streaks = torch.zeros_like(self._sums)

    def add(self, terms: Tensor, samples: int) -> None:
        is_finite = terms.isfinite()
        self._sums.add_(terms.where(is_finite, 0), alpha=samples)
        if self._forgiven:
            self._streaks.add_(1).mul_(~is_finite)
        else:
            self._streaks.add_(self._streaks.bool() | ~is_finite)

    def sums(self) -> list[float]:
        return self._sums.tolist()

    def reset(self) -> None:
        self._sums.zero_()

    def check(self, position: Position) -> None:
        streaks = self._streaks.tolist()
        if max(streaks) > self._forgiven:
            raise KdcacheError(
                f"The loss {self._terms[streaks.index(max(streaks))].label} is not finite by step "
                f"{position.step} of epoch {position.epoch + 1}. Lower --lr or that loss's weight, "
                "or set --clip, and start again with --overwrite."
            )
