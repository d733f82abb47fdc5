"""A linear head on the cached embeddings, cross-fitted: no image's label shapes its own logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.build.rows import Rows, encoding_errors
from kdcache.errors import KdcacheError
from kdcache.inputs.scan import is_held_out
from kdcache.progress import progress
from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS
from kdcache.store.table import EMPTY_SLOT
from kdcache.stream.cache import Cache
from kdcache.stream.encodings import encoding_of
from kdcache.stream.replay import ReplayStream

HEADS = "probe"  # the column that keeps them
FOLDS = 5
STRENGTHS = (1.0, 0.1, 0.01, 0.001, 0.0001)
_VIEWS_FITTED = 4
_ITERATIONS = 60


@dataclass(frozen=True)
class Probe:
    heads: Tensor  # (FOLDS, dimensions + 1, classes); the last row is the bias
    folds: Array  # for each sample, the head that did not see it; -1 if none did
    summary: dict[str, Any]

    def logits(self, embeddings: Tensor, folds: Array | None = None) -> Tensor:
        """Images that no head saw get the mean of the heads."""
        logits = _apply(self.heads.mean(0), embeddings)
        for fold, head in enumerate(self.heads if folds is not None else ()):
            chosen = torch.from_numpy(np.asarray(folds == fold))
            logits[chosen] = _apply(head, embeddings[chosen])
        return logits


def _apply(head: Tensor, embeddings: Tensor) -> Tensor:
    return torch.addmm(head[-1], embeddings, head[:-1])


def embedding_name(cache: Cache) -> str:
    return f"{cache.manifest.embedding}:pooled"


def folds_of(cache: Cache) -> Array:
    """Each class is spread evenly over the folds, and copies of one image share a fold."""
    table = cache.table
    # The tenth that --holdout and sweeps rank on never reaches the head.
    fitted = table.live & (table.labels >= 0) & ~is_held_out(table.hashes)
    _, first, copies = np.unique(table.hashes[fitted], return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(table.labels[fitted][first], kind="stable"))
    folds = np.full(len(fitted), -1)
    folds[fitted] = (ranks % FOLDS)[copies]
    return folds


def fit_probe(cache: Cache, memory: int, device: torch.device) -> Probe:
    table, classes, folds = cache.table, len(cache.manifest.classes), folds_of(cache)
    fitted = folds >= 0
    if fitted.sum() < 2 * classes or len(np.unique(folds[fitted])) < FOLDS:
        raise KdcacheError(
            f"--head probe needs a few labelled images of each class, and there are {fitted.sum()} "
            f"to fit for {classes} classes. Label more and run this again; the embeddings are kept."
        )
    embeddings, samples = _training_rows(cache, fitted, memory)
    labels, row_folds = (torch.from_numpy(a[samples]).to(device) for a in (table.labels, folds))
    embeddings = embeddings.to(device)
    centre, spread = embeddings.mean(0), embeddings.var(0).mean().sqrt().clamp(min=1e-12)
    inputs = embeddings.sub_(centre).div_(spread)

    heads = inputs.new_zeros(FOLDS, inputs.shape[1] + 1, classes)
    best: tuple[float, float, float, Tensor] | None = None
    with progress("Fitting the probe", len(STRENGTHS) * FOLDS, "fits") as advance:
        for strength in STRENGTHS:  # strongest first, so that each fit starts near its answer
            unseen = inputs.new_empty(len(inputs), classes)
            for fold in range(FOLDS):
                held = row_folds == fold
                heads[fold] = _fit_head(inputs[~held], labels[~held], strength, heads[fold])
                unseen[held] = _apply(heads[fold], inputs[held])
                advance(1)
            loss, scale = _calibrate(unseen, labels)
            if best and loss > best[0]:
                break
            best = (loss, strength, scale, heads.clone())
    assert best
    _, strength, scale, heads = best
    weights = heads[:, :-1] / spread
    heads = torch.cat([weights, heads[:, -1:] - (centre @ weights)[:, None]], dim=1) * scale
    summary = {"images": int(fitted.sum()), "strength": strength, "temperature": 1 / scale}
    return Probe(heads.cpu(), folds, summary)


def _training_rows(cache: Cache, fitted: Array, memory: int) -> tuple[Tensor, Array]:
    """Unmixed rows of the first few views, as many as fit in the budget."""
    name = embedding_name(cache)
    room = memory // 4 // (4 * (cache.arrays[name].shape[0] + len(cache.manifest.classes)))
    stream = ReplayStream.of(
        cache,
        names=[name],
        with_images=False,
        excluded=~fitted,
        batch_size=1024,
        seed=0,
        memory=memory,
    )
    embeddings, samples = [], []
    for batch in (
        b for view in range(min(cache.views, _VIEWS_FITTED)) for b in stream.batches(view)
    ):
        unmixed = slice(None) if batch.mix_weights is None else batch.mix_weights == 0
        embeddings.append(batch.features[name][unmixed])
        samples.append(batch.sample_ids[unmixed])
        if (room := room - len(batch)) < 0:
            break
    return torch.cat(embeddings), torch.cat(samples).numpy()


def _fit_head(inputs: Tensor, labels: Tensor, strength: float, start: Tensor) -> Tensor:
    """Logistic regression with an L2 penalty, which also keeps an unseen class's bias finite."""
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
        loss = F.cross_entropy(_apply(head, inputs), labels) + strength / 2 * head.square().sum()
        loss.backward()
        return loss

    with torch.enable_grad():
        optimizer.step(objective)
    return head.detach()


def _calibrate(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """The least cross-entropy that scaling the logits reaches, and that scale."""
    # A little smoothing keeps the scale finite where the head makes no mistake.
    smoothing = 1 / (len(labels) + 2)
    scales = np.geomspace(0.25, 16, 37).tolist()
    return min(
        (F.cross_entropy(logits * s, labels, label_smoothing=smoothing).item(), s) for s in scales
    )


def probe_rows(cache: Cache, probe: Probe, is_new_fit: bool) -> Iterator[Rows]:
    """The head's logits for every unit that lacks them."""
    source, target = cache.arrays[embedding_name(cache)], cache.arrays[LOGITS]
    for block, (start, count) in enumerate(cache.blocks()):
        samples = cache.samples_by_slot[start : start + count]
        live = np.flatnonzero(samples != EMPTY_SLOT)
        for view in range(cache.views):
            if not is_new_fit and cache.reader.is_whole(target, view, block):
                continue
            stored = cache.reader.read(source, view, start, count)
            embeddings = encoding_of(source).decode(
                {k: torch.from_numpy(v[live]) for k, v in stored.items()}
            )
            logits = probe.logits(embeddings, probe.folds[samples[live]])
            parts = encoding_of(target).encode(logits)
            errors = {LOGITS: encoding_errors(LOGITS, target, logits, parts)} if len(live) else {}
            yield Rows(
                block, view, live, samples[live], {LOGITS: parts}, ends_unit=True, errors=errors
            )
