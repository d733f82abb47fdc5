"""What tasks share whose label is a number for each logit."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kdcache.errors import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Loss
from kdcache.models.taps import Layers
from kdcache.store.arrays import Array
from kdcache.tasks.common.base import Task, on_host
from kdcache.tasks.common.evidence import Evidence, doubt_columns


def mean_where_known(
    loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, labels: Tensor
) -> Tensor:
    """The mean of an unreduced loss over the labels that are not NaN."""
    if labels.is_cpu and not labels.sum().isnan():  # a GPU would have to wait for the answer
        return loss(outputs.float(), labels).mean()
    known = ~labels.isnan()
    return (loss(outputs.float(), labels.nan_to_num()) * known).sum() / known.sum().clamp(min=1)


class VectorTask(Task):
    fewest_classes = 1
    heads = ("teacher", "probe", "subset")

    def refuse_softmax(self, name: str, loss: Loss) -> Loss:
        if loss.needs_softmax:
            raise KdcacheError(f"{name} compares softmaxes, which {self.name} has not. Use kd.")
        return loss

    def logits_encoding(self, chosen: str | None) -> str:
        if chosen and chosen.startswith("top"):
            raise KdcacheError(
                f"--logits {chosen} keeps a softmax's tail. For {self.name} use fp16."
            )
        return super().logits_encoding(chosen)

    def probe_targets(self, batch: Batch, features: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return batch.labels, ~batch.labels.isnan().all(1)

    def judge(self, layers: Layers) -> Callable[[Tensor, Batch], Evidence]:
        return lambda logits, batch: Evidence(batch.sample_ids, batch.labels, logits)

    def doubt(self, evidence: Evidence, classes: Sequence[str]) -> str | None:
        return doubt_columns(evidence, classes)

    def observe(self, prediction: Tensor, batch: Batch) -> dict[str, Array]:
        labels = batch.labels
        if batch.mix_weights is not None:  # a mixed view has no one right answer
            labels = labels.masked_fill(batch.mix_weights[:, None] > 0, torch.nan)
        return on_host(outputs=prediction.float(), labels=labels)
