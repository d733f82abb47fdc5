from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdcache import losses
from kdcache.errors import KdcacheError
from kdcache.losses.forms import resize
from kdcache.models.placement import evaluating
from kdcache.models.taps import Layer, Layers, run_tapped
from kdcache.specs import IGNORED_PIXEL
from kdcache.store.arrays import Array
from kdcache.stream.batch import Batch
from kdcache.tasks.base import Outputs, Predictor, Scores, Task


def enlarge(logits: Tensor, size: Sequence[int]) -> Tensor:
    return (
        logits if logits.shape[2:] == size else F.interpolate(logits, tuple(size), mode="bilinear")
    )


class Segmentation(Task):
    name = "segmentation"
    recipe = "classification"  # the layer losses of "segmentation" can swamp a small student
    metric = "miou"
    temperature = 1.0
    labels = "masks"
    model_kind = "segmenter"
    is_dense = True
    logits_rank = 4
    logits_layout = "chw"

    def logits_layer(self, layers: Layers) -> Layer | None:
        """The layer that the model only enlarges bilinearly to make its output, if there is one."""
        full = self.logits(layers.output)
        if full is None:
            return None
        candidates = [
            layer
            for layer in layers.by_name.values()
            if layer.path and layer.shape[0] == full.shape[1] and len(layer.shape) == 3
            if layer.shape[1] < full.shape[2]
        ]
        matches = []

        def compare(layer: Layer, logits: Tensor) -> None:
            if torch.allclose(enlarge(logits, full.shape[2:]), full, atol=1e-3 * full.std().item()):
                matches.append(layer)

        with evaluating(layers.module):
            run_tapped(layers.module, lambda: layers.module(layers.images), candidates, compare)
        return matches[-1] if matches else None

    def label_loss(self, outputs: Outputs, batch: Batch, smoothing: float) -> Tensor:
        assert outputs.logits is not None and batch.masks is not None
        labels = batch.masks.masked_fill(batch.masks == IGNORED_PIXEL, -1)
        return losses.ce(
            enlarge(outputs.logits, labels.shape[1:]), labels, label_smoothing=smoothing
        )

    def logits_loss(
        self, function: Callable[..., Tensor], module: nn.Module
    ) -> Callable[..., Tensor]:
        if function is losses.dkd:
            raise KdcacheError(
                "dkd needs one label for each image. For segmentation use kd or cwd."
            )
        return lambda ours, theirs, **options: function(
            resize(ours, theirs.shape[2:]), theirs, **options
        )

    def predictor(self, module: nn.Module, layers: Layers, has_logits: bool) -> Predictor:
        logits = super().predictor(module, layers, has_logits)
        return lambda images: enlarge(logits(images), images.shape[2:])

    def observe(self, prediction: Tensor, batch: Batch) -> Array:
        """The confusion matrix."""
        assert batch.masks is not None
        classes, known = prediction.shape[1], batch.masks != IGNORED_PIXEL
        predicted = enlarge(prediction, batch.masks.shape[1:]).max(1).indices
        cells = (batch.masks * classes + predicted)[known].bincount(minlength=classes**2)
        return cells.view(classes, classes).numpy(force=True)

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
                {"class": classes[c], "samples": int(confusion[c].sum()), "iou": float(iou[c])}
                for c in present.tolist()
            ],
        }

    def describe(self, prediction: Tensor, classes: Sequence[str]) -> list[Scores]:
        masks = prediction.argmax(1).flatten(1)
        shares = [(mask.bincount() / len(mask)).tolist() for mask in masks]
        return [{"shares": {classes[c]: s for c, s in enumerate(row) if s}} for row in shares]
