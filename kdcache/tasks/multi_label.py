"""Any number of classes for each sample, each with its own sigmoid."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Loss
from kdcache.losses.logits import sigmoid_kd
from kdcache.store.arrays import Array
from kdcache.tasks.common.base import (
    Constant,
    LabelLoss,
    Network,
    Outputs,
    Scores,
    Shown,
    Targets,
    joined,
)
from kdcache.tasks.common.vectors import VectorTask, mean_where_known

_BCE = partial(F.binary_cross_entropy_with_logits, reduction="none")


class MultiLabel(VectorTask):
    name = "multi-label"
    metric = "map"
    labels = "classes"
    activation = "sigmoid"
    output_meaning = "(batch, classes), before each class's sigmoid"

    def mean_logits(self, logits: list[Tensor]) -> Tensor:
        stacked = torch.stack(logits)
        return F.logsigmoid(stacked).logsumexp(0) - F.logsigmoid(-stacked).logsumexp(0)

    def label_loss(self, network: Network, targets: Targets) -> LabelLoss:
        yes, no = ((targets.labels == value).sum(0).clip(1) for value in (1, 0))
        prior = Constant(np.log(yes / no) * targets.balance)  # as a classifier's is adjusted

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            assert outputs.logits is not None
            labels = batch.labels
            if batch.mix_labels is not None and batch.mix_weights is not None:
                shares = batch.mix_weights[:, None]
                labels = torch.where(shares > 0, labels.lerp(batch.mix_labels, shares), labels)
            labels = labels * (1 - targets.smoothing) + targets.smoothing / 2
            return mean_where_known(_BCE, outputs.logits + prior.like(labels), labels)

        return loss

    def own_form(self, name: str, loss: Loss, network: Network, targets: Targets) -> Loss:
        if name == "kd":
            return replace(loss, function=sigmoid_kd, options=("temperature",))
        return self.refuse_softmax(name, loss)

    def probe_loss(self, targets: Tensor, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
        smoothing = 1 / (len(targets) + 2)
        return lambda logits, labels: mean_where_known(
            _BCE, logits, labels * (1 - 2 * smoothing) + smoothing
        )

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        rows = joined(observations)
        logits, labels = rows["outputs"], rows["labels"]
        counts = (labels == 1).sum(0)
        precisions = {
            c: _average_precision(logits[:, c], labels[:, c])
            for c in np.flatnonzero(counts).tolist()
        }
        if not precisions:
            return {}
        said = (logits > 0) & ~np.isnan(labels)
        return {
            "map": sum(precisions.values()) / len(precisions),
            "f1": 200 * float((said & (labels == 1)).sum() / (said.sum() + counts.sum())),
            "by_class": [
                {"class": classes[c], "samples": int(counts[c]), "ap": precision}
                for c, precision in precisions.items()
            ],
        }

    def caption(self, logits: Tensor, classes: Sequence[str]) -> list[str]:
        top = logits.sigmoid().topk(min(3, len(classes)))
        return [f"{share:.0%} {classes[c]}" for share, c in zip(*top, strict=True)]

    def describe(self, prediction: Tensor, shown: Shown) -> list[Scores]:
        rows = []
        for row in prediction.float().sigmoid().tolist():
            shares = dict(sorted(zip(shown.classes, row, strict=True), key=lambda pair: -pair[1]))
            named = [name for name, share in shares.items() if share >= shown.threshold]
            summary = ", ".join(f"{name} {shares[name]:.1%}" for name in named) or "no class"
            rows.append({"classes": named, "probabilities": shares, "summary": summary})
        return rows


def _average_precision(logits: Array, labels: Array) -> float:
    """The mean precision at each positive's score. Equal scores are taken together."""
    everything, positives = np.sort(logits[~np.isnan(labels)]), np.sort(logits[labels == 1])
    hits, taken = (len(x) - x.searchsorted(positives) for x in (positives, everything))
    return 100 * float(np.mean(hits / taken))


TASK = MultiLabel()
