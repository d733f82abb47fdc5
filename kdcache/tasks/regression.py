"""One or several numbers for each sample, on any scale."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.errors import KdcacheError, some
from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Loss
from kdcache.models.taps import tensors_in
from kdcache.tasks.common.base import (
    Constant,
    LabelLoss,
    Network,
    Outputs,
    Scores,
    Shown,
    Targets,
    joined,
    refuse_balance,
)
from kdcache.tasks.common.evidence import Evidence
from kdcache.tasks.common.vectors import VectorTask, mean_where_known

# Quadratic within this many deviations, and linear beyond, so that a wrong label cannot rule.
_HUBER = partial(F.smooth_l1_loss, reduction="none", beta=0.5)


class Regression(VectorTask):
    name = "regression"
    metric = "mae"
    lower_is_better = True
    labels = "numbers"
    activation = None
    output_name = "values"
    output_meaning = "(batch, values), in the units of the labels"

    def candidates(self, output: Any) -> dict[str, Tensor]:
        """A model of one value often squeezes its last axis."""
        flat = {path: tensor[:, None] for path, tensor in tensors_in(output) if tensor.dim() == 1}
        return super().candidates(output) or flat

    def logits_encoding(self, chosen: str | None) -> str:
        if chosen == "int8":
            raise KdcacheError("--logits int8 puts all values on one scale. Use fp32 or fp16.")
        return super().logits_encoding(chosen or "fp32")

    def mean_logits(self, logits: list[Tensor]) -> Tensor:
        return torch.stack(logits).mean(0)

    def label_loss(self, network: Network, targets: Targets) -> LabelLoss:
        refuse_balance(targets, self)
        distance = _distance(targets)

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            assert outputs.logits is not None
            return distance(outputs.logits, batch.labels)

        return loss

    def own_form(self, name: str, loss: Loss, network: Network, targets: Targets) -> Loss:
        if name == "kd":
            return replace(loss, function=_distance(targets), options=())
        return self.refuse_softmax(name, loss)

    @contextmanager
    def training(
        self, network: Network, targets: Targets, is_trained: bool
    ) -> Iterator[Callable[[], Mapping[str, Tensor]]]:
        """The last layer learns in deviations from the mean, and is saved in the labels' units."""
        head: Any = network.layers.head(self.logits(network.layers.output, network.classes))
        if head is None or head.bias is None:  # it shapes its own output, such as with a sigmoid
            yield network.module.state_dict
            return
        mean, deviation = (x.to(head.bias.device) for x in _scale(targets))
        by_row = deviation.view(-1, *[1] * (head.weight.dim() - 1))
        has_units = is_trained & head.weight.flatten(1).any(1)  # a new row starts at zero
        with torch.no_grad():
            head.weight[has_units] = (head.weight / by_row)[has_units]
            head.bias[has_units] = ((head.bias - mean) / deviation)[has_units]

        def in_units(_: Any, inputs: Any, output: Tensor) -> Tensor:
            return (output.float().movedim(1, -1) * deviation + mean).movedim(-1, 1)

        def weights() -> dict[str, Tensor]:
            path = network.layers.by_name["penultimate"].path
            folded = {"weight": head.weight * by_row, "bias": head.bias * deviation + mean}
            return network.module.state_dict() | {f"{path}.{k}": v for k, v in folded.items()}

        try:
            with head.register_forward_hook(in_units):
                yield weights
        finally:
            network.module.load_state_dict(weights())

    def probe_loss(self, targets: Tensor, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
        return partial(mean_where_known, _HUBER)

    def doubt(self, evidence: Evidence, classes: Sequence[str]) -> str | None:
        labels = evidence.labels
        error = (evidence.predicted - labels).abs().nanmean(0)
        spread = (labels - labels.nanmean(0)).abs().nanmean(0)
        wrong = [classes[c] for c in ((error > 1.5 * spread) & (spread > 0)).nonzero()]
        on_another_scale = f"is further from {some(wrong)} than their mean is, as if in other units"
        return super().doubt(evidence, classes) or (on_another_scale if wrong else None)

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        rows = joined(observations)
        errors = np.abs(rows["outputs"].astype(float) - rows["labels"])
        counts = (~np.isnan(rows["labels"])).sum(0)
        if not counts.any():
            return {}
        errors[np.isnan(rows["labels"])] = 0
        return {
            "mae": float(errors.sum() / counts.sum()),
            "rmse": float(np.sqrt(np.square(errors).sum() / counts.sum())),
            "by_value": [
                {
                    "value": classes[c],
                    "samples": int(counts[c]),
                    "mae": float(errors[:, c].sum() / counts[c]),
                }
                for c in np.flatnonzero(counts).tolist()
            ],
        }

    def caption(self, logits: Tensor, classes: Sequence[str]) -> list[str]:
        return [f"{name} {value:.4g}" for name, value in zip(classes[:3], logits, strict=False)]

    def describe(self, prediction: Tensor, shown: Shown) -> list[Scores]:
        rows = [dict(zip(shown.classes, row, strict=True)) for row in prediction.tolist()]
        return [
            {"values": row, "summary": ", ".join(f"{name} {v:.6g}" for name, v in row.items())}
            for row in rows
        ]


def _scale(targets: Targets) -> tuple[Tensor, Tensor]:
    """Each value's mean and deviation, from the labels where there are any, or else the teacher."""
    labels = torch.from_numpy(targets.labels).double()
    mean = labels.nanmean(0)
    deviation = (labels - mean).square().nanmean(0).sqrt()
    if targets.teacher:
        mean = torch.where(deviation > 0, mean, targets.teacher[0])
        deviation = torch.where(deviation > 0, deviation, targets.teacher[1])
    return mean.nan_to_num().float(), torch.where(deviation > 0, deviation, 1).float()


def _distance(targets: Targets) -> Callable[[Tensor, Tensor], Tensor]:
    deviation = Constant(_scale(targets)[1])
    return lambda ours, theirs: mean_where_known(
        _HUBER, ours / deviation.like(ours), theirs / deviation.like(ours)
    )


TASK = Regression()
