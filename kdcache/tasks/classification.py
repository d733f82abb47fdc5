from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.batch import Batch
from kdcache.store.arrays import Array
from kdcache.tasks.common.base import Scores, Shown, Task, joined, on_host

CALIBRATION_BINS = 15
TEMPERATURES = (1, 2, 4, 8)
RANKS_SHOWN, DISPUTED_SHOWN, CONFIDENCE_BINS = 10, 24, 20


class Classification(Task):
    name = "classification"
    metric = "top1"

    def answers(self, prediction: Tensor) -> Tensor:
        return prediction.argmax(1)

    def observe(self, prediction: Tensor, batch: Batch) -> dict[str, Array]:
        logs = prediction.float().log_softmax(1)
        top = logs.topk(min(5, logs.shape[1]))
        labels = batch.labels
        if batch.mix_weights is not None:  # a mixed view has no one right answer
            labels = labels.masked_fill(batch.mix_weights > 0, -1)
        return on_host(
            samples=batch.sample_ids,
            labels=labels,
            predicted=top.indices[:, 0],
            confidence=top.values[:, 0].exp(),
            in_top5=(top.indices == labels[:, None]).any(1),
            entropy=torch.special.entr(logs.exp()).sum(1),
            label_probability=logs.gather(1, labels.clamp(min=0)[:, None])[:, 0].exp(),
        )

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        rows = joined(observations)
        rows = {key: values[rows["labels"] >= 0] for key, values in rows.items()}
        labels, correct = rows["labels"], rows["predicted"] == rows["labels"]
        if not len(labels):
            return {}
        bins = np.minimum(rows["confidence"] * CALIBRATION_BINS, CALIBRATION_BINS - 1)
        gaps = np.bincount(np.nan_to_num(bins).astype(int), rows["confidence"] - correct)
        counts, hits = np.bincount(labels), np.bincount(labels, correct)
        recalls = {c: 100 * float(hits[c] / counts[c]) for c in np.flatnonzero(counts).tolist()}
        return {
            "top1": 100 * float(correct.mean()),
            "balanced_accuracy": sum(recalls.values()) / len(recalls),
            "top5": 100 * float(rows["in_top5"].mean()),
            "calibration_error": 100 * float(np.abs(gaps).sum() / len(labels)),
            "by_class": [
                {"class": classes[c], "samples": int(counts[c]), "recall": recall}
                for c, recall in recalls.items()
            ],
        }

    def statistics(self, batches: Iterable[Batch], classes: Sequence[str]) -> Scores:
        observations, ranked = [], []
        for batch in batches:
            assert batch.logits is not None
            observations.append(self.observe(batch.logits, batch))
            some = batch.logits[:: max(1, len(batch) * len(classes) >> 16)]
            softened = torch.stack([(some / t).softmax(1) for t in TEMPERATURES], dim=1)
            ranked.append(softened.topk(min(RANKS_SHOWN, len(classes))).values)
        rows, means = joined(observations), torch.cat(ranked).mean(0).tolist()
        wrong = np.flatnonzero((rows["labels"] >= 0) & (rows["labels"] != rows["predicted"]))
        disputed = wrong[np.argsort(rows["label_probability"][wrong])[:DISPUTED_SHOWN]]
        keys = ("samples", "labels", "predicted", "confidence")
        histogram, _ = np.histogram(rows["confidence"], CONFIDENCE_BINS, (0, 1))
        return self.score([rows], classes) | {
            "rows": len(rows["labels"]),
            "confidence": 100 * float(rows["confidence"].mean()),
            "entropy": float(rows["entropy"].mean()),
            "confidence_histogram": histogram.tolist(),
            "softened": dict(zip(map(str, TEMPERATURES), means, strict=True)),
            "disputed": [[rows[key][row].item() for key in keys] for row in disputed],
        }

    def describe(self, prediction: Tensor, shown: Shown) -> list[Scores]:
        top = prediction.float().softmax(1).topk(min(5, prediction.shape[1]))
        rows = []
        for ids, shares in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            pairs = [(shown.classes[c], share) for c, share in zip(ids, shares, strict=True)]
            rows.append(
                {
                    "class": pairs[0][0],
                    "top": [{"class": name, "probability": share} for name, share in pairs],
                    "summary": ", ".join(f"{name} {share:.1%}" for name, share in pairs[:3]),
                }
            )
        return rows


TASK = Classification()
