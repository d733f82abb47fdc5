"""Faces, re-identification and few-shot learning: models that are judged by their embeddings."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.batch import Batch
from kdcache.losses.forms import reduce
from kdcache.losses.numerics import unit
from kdcache.models.taps import Layer, run_tapped
from kdcache.padding import mask_of
from kdcache.store.arrays import Array
from kdcache.tasks import classification
from kdcache.tasks.common.base import Network, Predictor, Scores, Shown, Task, joined, on_host

RECALL_AT = (1, 5, 10)
PAIRS = 6000
WAYS, SHOTS, EPISODES, QUERIES = 5, (1, 5), 600, 15
_SIMILARITIES_AT_ONCE = 1 << 24


class Embedding(Task):
    name = "embedding"
    recipe = "embedding"
    metric = "recall_at_1"
    is_open_set = True
    output_name = "embedding"
    output_meaning = "(batch, dimensions), to compare by cosine"
    scored = "embedding"

    def predictor(self, network: Network) -> Predictor:
        module, embedding = network.module, network.embedding
        assert embedding

        def predict(inputs: Tensor) -> Tensor:
            found = []

            def keep(layer: Layer, tensor: Tensor) -> None:
                found.append(reduce(tensor.float(), "pooled", layer.layout, mask_of(inputs)))

            run_tapped(module, lambda: self.call(module, inputs), [embedding], keep)
            return found[0]

        return predict

    def statistics(self, batches: Iterable[Batch], classes: Sequence[str]) -> Scores:
        return classification.TASK.statistics(batches, classes)

    def observe(self, prediction: Tensor, batch: Batch) -> dict[str, Array]:
        return on_host(embeddings=unit(prediction), labels=batch.labels)

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        rows = joined(observations)
        labelled = rows["labels"] >= 0
        embeddings, labels = rows["embeddings"][labelled], rows["labels"][labelled]
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        if len(groups) < 2 or max(map(len, groups)) < 2:
            return {}
        rng = np.random.default_rng(0)
        scores = _recall(torch.from_numpy(embeddings), torch.from_numpy(labels))
        scores["verification"] = _verification(embeddings, groups, rng)
        for shots in SHOTS:
            usable = [group for group in groups if len(group) > shots]
            if (ways := min(WAYS, len(usable))) > 1:
                scores[f"{ways}_way_{shots}_shot"] = _few_shot(embeddings, usable, ways, shots, rng)
        return scores

    def describe(self, prediction: Tensor, shown: Shown) -> list[Scores]:
        summary = f"an embedding of {prediction.shape[1]} values; see --json"
        return [{"embedding": row, "summary": summary} for row in prediction.tolist()]


def _recall(embeddings: Tensor, labels: Tensor) -> Scores:
    """The share of images with one of their own class among their k nearest, where there is one."""
    hits = []
    for rows in torch.arange(len(labels)).split(max(1, _SIMILARITIES_AT_ONCE // len(labels))):
        similarity = embeddings[rows] @ embeddings.T
        similarity[torch.arange(len(rows)), rows] = -torch.inf
        nearest = similarity.topk(min(max(RECALL_AT), len(labels) - 1)).indices
        hits.append(labels[nearest] == labels[rows, None])
    found = torch.cat(hits)[labels.bincount()[labels] > 1]
    return {f"recall_at_{k}": 100 * found[:, :k].any(1).float().mean().item() for k in RECALL_AT}


def _verification(embeddings: Array, groups: list[Array], rng: np.random.Generator) -> float:
    """Accuracy on as many same as different pairs, with a threshold from the other half."""
    several = [group for group in groups if len(group) > 1]
    pairs: list[Any] = []
    for _ in range(PAIRS // 2):
        pairs.append(rng.choice(several[rng.integers(len(several))], 2, replace=False))
        pairs.append([rng.choice(groups[i]) for i in rng.choice(len(groups), 2, replace=False)])
    first, second = np.array(pairs).T
    halves = (embeddings[first] * embeddings[second]).sum(1).reshape(2, -1)
    same = np.arange(halves.shape[1]) % 2 == 0
    accuracies = []
    for fit, test in (halves, halves[::-1]):
        threshold = fit[((fit >= fit[:, None]) == same).mean(1).argmax()]
        accuracies.append(((test >= threshold) == same).mean())
    return 100 * float(np.mean(accuracies))


def _few_shot(
    embeddings: Array, groups: list[Array], ways: int, shots: int, rng: np.random.Generator
) -> float:
    """The accuracy of the nearest class mean."""
    accuracies = []
    for _ in range(EPISODES):
        chosen = [groups[i] for i in rng.choice(len(groups), ways, replace=False)]
        drawn = [rng.choice(g, min(len(g), shots + QUERIES), replace=False) for g in chosen]
        means = np.stack([embeddings[rows[:shots]].mean(0) for rows in drawn])
        means /= np.linalg.norm(means, axis=1, keepdims=True) + 1e-12
        for way, rows in enumerate(drawn):
            accuracies.append(((embeddings[rows[shots:]] @ means.T).argmax(1) == way).mean())
    return 100 * float(np.mean(accuracies))


TASK = Embedding()
