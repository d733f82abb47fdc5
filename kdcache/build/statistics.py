"""What `inspect` shows about the teacher. It is gathered once, at the end of a build."""

from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch

from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.tasks import TASKS
from kdcache.tasks.classification import joined

TEMPERATURES = (1, 2, 4, 8)
RANKS_SHOWN, DISPUTED_SHOWN, CONFIDENCE_BINS = 10, 24, 20
_MOST_LOGITS, _MOST_DENSE_ROWS = 1 << 26, 256


def first_view(cache: Cache, memory: int) -> tuple[dict[str, Array], dict[str, list[float]]]:
    """Observations of a classifier's first view, and its mean sorted softmax by temperature."""
    classes = len(cache.manifest.classes)
    batch_size = max(1, (1 << 21) // classes)
    stream = ReplayStream.of(
        cache,
        names=[LOGITS],
        with_images=False,
        batch_size=batch_size,
        seed=None,
        memory=memory // 4,
    )
    observations, ranked = [], []
    with closing(stream.batches(0)) as batches:
        for batch in islice(batches, _MOST_LOGITS // (batch_size * classes) + 1):
            assert batch.logits is not None
            observed = TASKS["classification"].observe(batch.logits, batch)
            if batch.mix_weights is not None:  # a mixed view has no one right answer
                observed["labels"] = np.where(batch.mix_weights > 0, -1, observed["labels"])
            observations.append(observed)
            softened = torch.stack(
                [(batch.logits[:64] / t).softmax(1) for t in TEMPERATURES], dim=1
            )
            ranked.append(softened.topk(min(RANKS_SHOWN, classes)).values)
    means = torch.cat(ranked).mean(0).tolist()
    return joined(observations), dict(zip(map(str, TEMPERATURES), means, strict=True))


def classifier_statistics(
    cache: Cache, rows: dict[str, Array], softened: dict[str, list[float]]
) -> dict[str, Any]:
    wrong = np.flatnonzero((rows["labels"] >= 0) & (rows["labels"] != rows["predicted"]))
    disputed = wrong[np.argsort(rows["label_probability"][wrong])[:DISPUTED_SHOWN]]
    keys = ("samples", "labels", "predicted", "confidence")
    return TASKS["classification"].score([rows], cache.manifest.classes) | {
        "rows": len(rows["labels"]),
        "confidence": 100 * float(rows["confidence"].mean()),
        "entropy": float(rows["entropy"].mean()),
        "confidence_histogram": np.histogram(rows["confidence"], CONFIDENCE_BINS, (0, 1))[
            0
        ].tolist(),
        "softened": softened,
        "disputed": [[rows[key][row].item() for key in keys] for row in disputed],
    }


def segmenter_statistics(cache: Cache, memory: int) -> dict[str, Any]:
    task = TASKS["segmentation"]
    stream = ReplayStream.of(cache, names=[LOGITS], batch_size=4, seed=None, memory=memory // 4)
    with closing(stream.batches(0)) as batches:
        seen = [(len(b), task.observe(b.logits, b)) for b in islice(batches, _MOST_DENSE_ROWS // 4)]
    counts, observations = zip(*seen, strict=True)
    return task.score(list(observations), cache.manifest.classes) | {"rows": sum(counts)}
