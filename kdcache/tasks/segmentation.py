from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache import losses
from kdcache.errors import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Loss
from kdcache.losses.forms import resize
from kdcache.models.placement import evaluating
from kdcache.models.taps import Layer, Layers, run_tapped
from kdcache.specs import IGNORED_PIXEL, Layout
from kdcache.store.arrays import Array
from kdcache.tasks.common import drawing
from kdcache.tasks.common.base import (
    LabelLoss,
    Network,
    Outputs,
    Predictor,
    Scores,
    Shown,
    Targets,
    Task,
    refuse_balance,
)
from kdcache.tasks.common.evidence import Evidence

_VALUES_AT_ONCE = 1 << 24
_BALANCE, _RAREST = 0.75, 1e-3  # in full balance, rare classes would spill far over their edges


def enlarge(logits: Tensor, size: Sequence[int]) -> Tensor:
    return (
        logits if logits.shape[2:] == size else F.interpolate(logits, tuple(size), mode="bilinear")
    )


class Segmentation(Task):
    name = "segmentation"
    recipe = "dense"
    metric = "miou"
    temperature = 1.0
    layer_strength = 0.1  # dense logits teach each place already, and these would crowd them out
    batch_size = 16
    labels = "masks"
    labels_are_placed = True
    model_kind = "segmenter"
    output_meaning = "(batch, classes, height, width) for the whole image, before the softmax"
    layout = Layout(kind="chw")
    heads = ("teacher", "probe", "subset")
    probe_form = "map"

    def logits_layer(self, layers: Layers, logits: Tensor) -> Layer | None:
        """The layer that the model only enlarges bilinearly to make its output, if there is one."""
        candidates = [
            layer
            for layer in layers.by_name.values()
            if layer.path and layer.shape[0] == logits.shape[1] and len(layer.shape) == 3
            if layer.shape[1] < logits.shape[2]
        ]
        matches, tolerance = [], 1e-3 * logits.std().item()

        def compare(layer: Layer, small: Tensor) -> None:
            if torch.allclose(enlarge(small, logits.shape[2:]), logits, atol=tolerance):
                matches.append(layer)

        with evaluating(layers.module):
            run_tapped(layers.module, lambda: layers.module(layers.inputs), candidates, compare)
        return matches[-1] if matches else None

    def mean_logits(self, logits: list[Tensor]) -> Tensor:
        return super().mean_logits([resize(x, logits[0].shape[2:]) for x in logits])

    def label_loss(self, network: Network, targets: Targets) -> LabelLoss:
        refuse_balance(targets, self)

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            assert outputs.logits is not None and batch.masks is not None
            labels = batch.masks.masked_fill(batch.masks == IGNORED_PIXEL, -1)
            logits = enlarge(outputs.logits, labels.shape[1:])
            # Where masks are few, the one in a batch must not weigh as much as a whole batch.
            labelled = (labels >= 0).flatten(1).any(1).float().mean()
            return labelled * losses.ce(logits, labels, label_smoothing=targets.smoothing)

        return loss

    def own_form(self, name: str, loss: Loss, network: Network, targets: Targets) -> Loss:
        if name == "dkd":
            raise KdcacheError(
                "dkd needs one label for each image. For segmentation use kd or cwd."
            )
        if loss.takes != "logits" and name != "cwd":
            return loss

        def on_the_teachers_grid(ours: Tensor, theirs: Tensor, **options: Any) -> Tensor:
            return loss.function(resize(ours, theirs.shape[2:]), theirs, **options)

        return replace(loss, function=on_the_teachers_grid, takes="logits", adaptor=None)

    def probe_targets(self, batch: Batch, features: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Each class's share of each patch."""
        assert batch.masks is not None
        (count, height, width), (rows, columns) = batch.masks.shape, features.shape[1:3]
        ys, xs = torch.arange(height) * rows // height, torch.arange(width) * columns // width
        patches = (torch.arange(count)[:, None, None] * rows + ys[:, None]) * columns + xs
        cells = (patches * classes + batch.masks)[batch.masks != IGNORED_PIXEL]
        counts = cells.bincount(minlength=count * rows * columns * classes)
        counts = counts.view(count, rows, columns, classes)
        return counts / counts.sum(3, keepdim=True).clamp(min=1), counts.any(3)

    def probe_loss(self, targets: Tensor, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
        """mIoU counts a rare class like any other, and an unweighted head hardly ever names one."""
        shares = targets.mean(0)
        weights = torch.where(shares > 0, shares.clamp(min=_RAREST) ** -_BALANCE, 1)
        weights /= weights @ shares
        return lambda logits, known: F.cross_entropy(logits, known, weights, label_smoothing=1e-4)

    def judge(self, layers: Layers) -> Callable[[Tensor, Batch], Evidence]:
        def votes(logits: Tensor, batch: Batch) -> Evidence:
            """For each class in each mask, what the teacher takes most of its pixels for."""
            confusion = _confusion(logits, batch)
            rows, labels = confusion.any(2).nonzero(as_tuple=True)
            return Evidence(batch.sample_ids[rows], labels, confusion[rows, labels].argmax(1))

        return votes

    def predictor(self, network: Network) -> Predictor:
        logits = super().predictor(network)
        return lambda images: enlarge(logits(images), images.shape[2:])

    def observe(self, prediction: Tensor, batch: Batch) -> Array:
        return _confusion(prediction, batch).sum(0).numpy(force=True)

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        confusion = np.sum(observations, axis=0)
        present = np.flatnonzero(confusion.sum(1))
        if not len(present):
            return {}
        hits = confusion.diagonal()
        iou = 100 * hits / np.maximum(confusion.sum(0) + confusion.sum(1) - hits, 1)
        return {
            "miou": float(iou[present].mean()),
            "pixel_accuracy": 100 * float(hits.sum() / confusion.sum()),
            "by_class": [
                {"class": classes[c], "pixels": int(confusion[c].sum()), "iou": float(iou[c])}
                for c in present.tolist()
            ],
        }

    def describe(self, prediction: Tensor, shown: Shown) -> list[Scores]:
        rows = []
        for mask in prediction.argmax(1).flatten(1):
            found = enumerate((mask.bincount() / len(mask)).tolist())
            shares = {shown.classes[c]: share for c, share in found if share}
            summary = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
            rows.append({"shares": shares, "summary": summary})
        return rows

    def picture(self, prediction: Tensor, row: int, sample: Any, shown: Shown) -> dict[str, Any]:
        mask = _mask(prediction[row], sample.size[::-1])
        return {".mask.png": drawing.mask_image(mask), ".jpg": drawing.with_mask(sample, mask)}

    def sketch(self, batch: Batch, row: int, sample: Any, classes: Sequence[str]) -> dict[str, Any]:
        masks = {}
        if batch.masks is not None and (batch.masks[row] != IGNORED_PIXEL).any():
            masks["the mask"] = batch.masks[row].numpy()
        if batch.logits is not None:
            masks["the teacher"] = _mask(batch.logits[row], sample.size[::-1])
        return {caption: drawing.with_mask(sample, mask) for caption, mask in masks.items()}


def _confusion(logits: Tensor, batch: Batch) -> Tensor:
    """(N, true class, predicted class) counts of pixels."""
    assert batch.masks is not None
    masks, classes = batch.masks, logits.shape[1]
    predicted = enlarge(logits, masks.shape[1:]).max(1).indices
    rows = torch.arange(len(masks), device=masks.device)[:, None, None]
    cells = ((rows * classes + masks) * classes + predicted)[masks != IGNORED_PIXEL]
    return cells.bincount(minlength=len(masks) * classes**2).view(-1, classes, classes)


def _mask(logits: Tensor, size: tuple[int, int]) -> Array:
    """The top class of each pixel at `size`, a few classes at a time, as a photo can be large."""
    step = max(1, _VALUES_AT_ONCE // (size[0] * size[1]))
    best, mask = logits.new_full(size, -torch.inf), logits.new_zeros(size, dtype=torch.long)
    for first in range(0, len(logits), step):
        top = enlarge(logits[None, first : first + step], size)[0].max(0)
        mask = torch.where(top.values > best, top.indices + first, mask)
        best = best.maximum(top.values)
    return mask.numpy(force=True)


TASK = Segmentation()
