"""Sentence encoders whose vectors stand in for the teacher's, judged on scored pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdcache.store.arrays import Array
from kdcache.tasks.common.base import Scores, joined
from kdcache.tasks.common.text import TextTask
from kdcache.tasks.embedding import Embedding


class TextEmbedding(TextTask, Embedding):
    name = "text-embedding"
    model_kind = "text encoder"
    labels = "pairs"
    heads = ("teacher",)
    recipe = "vectors"
    metric = "spearman"

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        rows = joined(observations)
        order = np.argsort(rows["labels"][:, 0], kind="stable")
        embeddings, (pairs, scores) = rows["embeddings"][order], rows["labels"][order].T
        first = np.flatnonzero((pairs[:-1] == pairs[1:]) & ~np.isnan(scores[1:]))
        similarities, scores = (embeddings[first] * embeddings[first + 1]).sum(1), scores[first]
        if len(first) < 3 or not (np.ptp(similarities) and np.ptp(scores)):
            return {}
        return {
            "spearman": 100 * float(np.corrcoef(_ranks(similarities), _ranks(scores))[0, 1]),
            "pearson": 100 * float(np.corrcoef(similarities, scores)[0, 1]),
            "pairs": len(first),
        }


def _ranks(values: Array) -> Array:
    """Ties share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (counts.cumsum() - (counts - 1) / 2)[which]
    return ranks


TASK = TextEmbedding()
