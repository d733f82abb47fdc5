"""Whether a teacher's outputs mean what the labels mean, judged from some labelled rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kdcache.errors import some

MIN_SAMPLES_TO_JUDGE = 32
_MIN_VOTES_OF_A_CLASS = 6


@dataclass(frozen=True)
class Evidence:
    """A row for each labelled thing: a sample, a region of a mask, or a box."""

    samples: Tensor
    labels: Tensor
    predicted: Tensor

    @staticmethod
    def join(pieces: Sequence["Evidence"]) -> "Evidence":
        """On the host, and without the rows that have no label."""
        columns = zip(*((x.samples, x.labels, x.predicted) for x in pieces), strict=True)
        samples, labels, predicted = (torch.cat([x.cpu() for x in column]) for column in columns)
        known = labels >= 0 if labels.dim() == 1 else ~labels.isnan().all(1)
        return Evidence(samples[known], labels[known], predicted[known])

    @property
    def sample_count(self) -> int:
        return len(self.samples.unique())


def doubt_votes(evidence: Evidence, classes: Sequence[str]) -> str | None:
    """It scores near chance, or takes some classes for each other throughout."""
    labels, predicted = evidence.labels.numpy(), evidence.predicted.numpy()
    accuracy, chance = float((labels == predicted).mean()), 1 / len(classes)
    if accuracy < chance + 0.02 + 2.5 * math.sqrt(chance * (1 - chance) / len(labels)):
        return f"scores {accuracy:.1%} on {len(labels):,} labels, near chance ({chance:.1%})"
    goes_to = {}
    for label in np.flatnonzero(np.bincount(labels) >= _MIN_VOTES_OF_A_CLASS).tolist():
        votes = np.bincount(predicted[labels == label])
        if votes.max() >= 0.6 * votes.sum():
            goes_to[label] = int(votes.argmax())
    return _doubt_order(goes_to, classes)


def doubt_columns(evidence: Evidence, classes: Sequence[str]) -> str | None:
    """The same for a label of several numbers: each should go with its own logit."""
    labels, logits = evidence.labels, evidence.predicted.float()
    labels = (labels - labels.nanmean(0)).nan_to_num()
    varied = labels.abs().amax(0) > 0
    if not varied.any():
        return None
    first, second = (
        torch.nn.functional.normalize(x, dim=0) for x in (labels, logits - logits.mean(0))
    )
    correlations = first.T @ second
    own = correlations.diagonal()
    if (mean := own[varied].mean().item()) < 2 / math.sqrt(len(labels) * int(varied.sum())):
        return f"has outputs that do not follow the labels (their correlation is {mean:.2f})"
    best = correlations.max(1)
    is_clear = varied & (best.values > own + 4 / math.sqrt(len(labels)))
    goes_to = torch.where(is_clear, best.indices, torch.arange(len(own)))
    return _doubt_order(dict(enumerate(goes_to.tolist())), classes)


def _doubt_order(goes_to: dict[int, int], classes: Sequence[str]) -> str | None:
    """A hard class goes to one that keeps its own too. In a wrong order, that one has moved on."""
    moved = {ours: theirs for ours, theirs in goes_to.items() if goes_to.get(theirs) != theirs}
    if not any(theirs in moved for theirs in moved.values()):
        return None
    pairs = [f"{classes[ours]} for {classes[theirs]}" for ours, theirs in moved.items()]
    return f"almost always takes {some(pairs)}"
