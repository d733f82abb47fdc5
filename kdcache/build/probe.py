"""A linear head on cached features, cross-fitted: no label shapes the logits of a view that shows
its sample."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.errors import KdcacheError
from kdcache.inputs.scan import is_held_out
from kdcache.losses.forms import as_map
from kdcache.progress import progress
from kdcache.store.arrays import Array
from kdcache.store.manifest import ArraySpec
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.tasks.common.base import Task

FOLDS = 5
# The folds that each head does not see. Only a view that mixes two samples needs the pairs.
UNSEEN = (*((fold,) for fold in range(FOLDS)), *combinations(range(FOLDS), 2))
STRENGTHS = (1.0, 0.1, 0.01, 0.001, 0.0001)
_VIEWS_FITTED = 4
_ITERATIONS = 60

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Probe:
    heads: Tensor  # (heads, dimensions + 1, classes), as in UNSEEN; the last row is the bias
    folds: Array  # of each sample; -1 if no head saw it

    def logits(self, vectors: Tensor, shown: Array | None) -> Tensor:
        """Views of samples that no head saw get the mean of the heads."""
        heads = self.heads.to(vectors.device)
        logits = _apply(heads[:FOLDS].mean(0), vectors)
        if shown is not None:
            seen = np.bitwise_or.reduce((1 << (self.folds[shown] + 1)) >> 1, axis=0)
            for head, unseen in zip(heads, UNSEEN, strict=False):
                chosen = torch.from_numpy(seen == sum(1 << fold for fold in unseen))
                logits[chosen] = _apply(head, vectors[chosen])
        return logits


def _apply(head: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ head[:-1] + head[-1]


def as_vectors(features: Tensor, array: ArraySpec) -> Tensor:
    """(N, D), or (N, H, W, D) for a map."""
    return as_map(features, array.layout).permute(0, 2, 3, 1) if array.form == "map" else features


def folds_of(cache: Cache) -> Array:
    """Each class is spread evenly over the folds, and copies of one sample share a fold."""
    table = cache.table
    # The tenth that --holdout and sweeps rank on never reaches the head.
    fitted = table.live & (table.labels >= 0) & ~is_held_out(table.hashes)
    _, first, copies = np.unique(table.hashes[fitted], return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(table.labels[fitted][first], kind="stable"))
    folds = np.full(len(fitted), -1)
    folds[fitted] = (ranks % FOLDS)[copies]
    return folds


def fit_probe(
    cache: Cache, array: str, task: Task, memory: int, device: torch.device
) -> tuple[Probe, dict[str, Any]]:
    classes, folds = len(cache.spec.classes), folds_of(cache)
    fitted = folds >= 0
    fewest = 2 * classes if task.labels == "class" else 0
    if fitted.sum() < fewest or len(np.unique(folds[fitted])) < FOLDS:
        raise KdcacheError(
            "--head probe needs a few labelled samples of each class, and there are "
            f"{fitted.sum()} to fit for {classes} classes. Label more and run this again; the "
            "features are kept."
        )
    inputs, targets, samples = (
        x.to(device) for x in _training_rows(cache, array, task, fitted, memory)
    )
    row_folds = torch.from_numpy(folds).to(device)[samples]
    centre, spread = inputs.mean(0), inputs.var(0).mean().sqrt().clamp(min=1e-12)
    inputs.sub_(centre).div_(spread)
    offset, unit = inputs.new_zeros(classes), inputs.new_ones(classes)
    if task.activation is None:  # quantities on any scale
        offset = targets.nanmean(0).nan_to_num()
        unit = (targets - offset).square().nanmean(0).sqrt().nan_to_num().clamp(min=1e-30)
        targets = (targets - offset) / unit
    loss = task.probe_loss(targets, classes)
    scales = np.geomspace(0.25, 16, 37).tolist() if task.activation else [1.0]

    def fit(unseen: tuple[int, ...], strength: float, start: Tensor) -> Tensor:
        seen = ~torch.isin(row_folds, row_folds.new_tensor(unseen))
        return _fit_head(inputs[seen], targets[seen], loss, strength, start)

    heads = [inputs.new_zeros(inputs.shape[1] + 1, classes)] * FOLDS
    best: tuple[float, float, float, list[Tensor]] | None = None
    with progress("Fitting the probe", len(STRENGTHS) * FOLDS, "fits") as advance:
        for strength in STRENGTHS:  # strongest first, so that each fit starts near its answer
            heads = [
                fit(unseen, strength, head) for unseen, head in zip(UNSEEN, heads, strict=False)
            ]
            held_out = inputs.new_empty(len(inputs), classes)
            for fold, head in enumerate(heads):
                held_out[row_folds == fold] = _apply(head, inputs[row_folds == fold])
            error, scale = min((loss(held_out * scale, targets).item(), scale) for scale in scales)
            advance(FOLDS)
            if best and error > best[0]:
                break
            best = (error, strength, scale, heads)
    assert best
    _, strength, scale, heads = best
    if cache.viewer.mix_group > 1:  # from zero, since any other start has seen one of the folds
        heads += [fit(unseen, strength, torch.zeros_like(heads[0])) for unseen in UNSEEN[FOLDS:]]
    stacked = torch.stack(heads) * scale * unit
    weights = stacked[:, :-1] / spread
    stacked = torch.cat([weights, stacked[:, -1:] + offset - (centre @ weights)[:, None]], dim=1)
    summary = {"images": int(fitted.sum()), "strength": strength, "temperature": 1 / scale}
    return Probe(stacked.cpu(), folds), summary


def _training_rows(
    cache: Cache, array: str, task: Task, fitted: Array, memory: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Vectors, targets and samples of unmixed rows of the first few views, as many as fit."""
    spec, classes, placed = cache.arrays[array], len(cache.spec.classes), task.labels_are_placed
    stream = ReplayStream.of(
        cache, [array], 8 if placed else 1024, 0, with_inputs=placed, memory=memory
    )
    stream, room, rows = stream.only(fitted), memory // 4, []
    for batch in (
        b for view in range(min(cache.views, _VIEWS_FITTED)) for b in stream.batches(view)
    ):
        vectors = as_vectors(batch.features[array], spec)
        targets, known = task.probe_targets(batch, vectors, classes)
        by_row = (-1, *[1] * (known.dim() - 1))
        if batch.mix_weights is not None:
            known = known & (batch.mix_weights == 0).view(by_row)
        rows.append(
            (vectors[known], targets[known], batch.sample_ids.view(by_row).expand_as(known)[known])
        )
        if (room := room - 4 * int(known.sum()) * (vectors.shape[-1] + classes)) < 0:
            break
    if sum(len(samples) for _, _, samples in rows) < FOLDS:
        raise KdcacheError(
            "--head probe learns from unmixed views, and there are too few. Mix less."
        )
    vectors, targets, samples = (torch.cat(column) for column in zip(*rows, strict=True))
    return vectors, targets, samples


def _fit_head(
    inputs: Tensor, targets: Tensor, loss: Loss, strength: float, start: Tensor
) -> Tensor:
    """With an L2 penalty, which also keeps an unseen class's bias finite."""
    head = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [head],
        max_iter=_ITERATIONS,
        history_size=10,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        value = loss(_apply(head, inputs), targets) + strength / 2 * head.square().sum()
        value.backward()
        return value

    with torch.enable_grad():
        if len(inputs):
            optimizer.step(objective)
    return head.detach()
