from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.store.arrays import Array
from kdcache.stream.batch import Batch
from kdcache.tasks.base import Scores, Task

CALIBRATION_BINS = 15


def joined(observations: list[dict[str, Array]]) -> dict[str, Array]:
    return {key: np.concatenate([item[key] for item in observations]) for key in observations[0]}


class Classification(Task):
    name = "classification"
    recipe = "classification"
    metric = "top1"

    def observe(self, prediction: Tensor, batch: Batch) -> dict[str, Array]:
        logs = prediction.float().log_softmax(1)
        top = logs.topk(min(5, logs.shape[1]))
        columns = {
            "samples": batch.sample_ids,
            "labels": batch.labels,
            "predicted": top.indices[:, 0],
            "confidence": top.values[:, 0].exp(),
            "in_top5": (top.indices == batch.labels[:, None]).any(1),
            "entropy": torch.special.entr(logs.exp()).sum(1),
            "label_probability": logs.gather(1, batch.labels.clamp(min=0)[:, None])[:, 0].exp(),
        }
        return {key: values.numpy(force=True) for key, values in columns.items()}

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        rows = joined(observations)
        rows = {key: values[rows["labels"] >= 0] for key, values in rows.items()}
        labels, correct = rows["labels"], rows["predicted"] == rows["labels"]
        if not len(labels):
            return {}
        bins = np.minimum(rows["confidence"] * CALIBRATION_BINS, CALIBRATION_BINS - 1)
        gaps = np.bincount(np.nan_to_num(bins).astype(int), rows["confidence"] - correct)
        counts, hits = np.bincount(labels), np.bincount(labels, correct)
        return {
            "top1": 100 * float(correct.mean()),
            "top5": 100 * float(rows["in_top5"].mean()),
            "calibration_error": 100 * float(np.abs(gaps).sum() / len(labels)),
            "by_class": [
                {
                    "class": classes[c],
                    "samples": int(counts[c]),
                    "recall": 100 * float(hits[c] / counts[c]),
                }
                for c in np.flatnonzero(counts).tolist()
            ],
        }

    def describe(self, prediction: Tensor, classes: Sequence[str]) -> list[Scores]:
        top = prediction.float().softmax(1).topk(min(5, prediction.shape[1]))
        return [
            {
                "class": classes[ids[0]],
                "top": [
                    {"class": classes[i], "probability": p} for i, p in zip(ids, row, strict=True)
                ],
            }
            for ids, row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
