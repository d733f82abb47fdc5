"""The teacher's validation score, recorded so that no later command needs the teacher."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.build.heads import Head
from kdcache.build.panel import Panel
from kdcache.build.probe import FOLDS, UNSEEN
from kdcache.inputs.batch import Batch
from kdcache.models.placement import laid_out
from kdcache.progress import progress
from kdcache.store.arrays import Array
from kdcache.store.files import digest
from kdcache.store.manifest import LOGITS
from kdcache.stream.scanned import Scanned
from kdcache.tasks.common.base import Network

ANSWERS, EMBEDDINGS = SCORED_COLUMNS = ("validation", "validation-embeddings")
_FLOAT_BYTES, _ANSWER_BYTES = 3.7, 9  # compressed


def keeps_embeddings(panel: Panel) -> bool:
    """Where a head's inputs are small enough to keep, a new fit is scored without the teacher."""
    task = panel.task
    return panel.spec.has_fitted_head and task.probe_form == "pooled" and task.scored == "logits"


def later_column_bytes(panel: Panel, validation: Scanned | None) -> int:
    """About what the validation data and a probe's weights will add, with their backups."""
    spec, count = panel.spec, len(validation.samples) if validation else 0
    width = sum(panel.feature(own.probed).layer.channels for own in spec.teachers if own.probed)
    floats = count * width * keeps_embeddings(panel)
    if spec.head == "probe":
        mixes = panel.task.input.viewer(spec.preprocessing, spec.views).mix_group > 1
        floats += (len(UNSEEN) if mixes else FOLDS) * (width + 1) * len(spec.classes)
    return round(2 * (floats * _FLOAT_BYTES + count * _ANSWER_BYTES))


def score_teacher(
    panel: Panel,
    data: Scanned,
    head: Head | None,
    before: Mapping[str, Any] | None,
    is_same_head: bool,
    columns: Mapping[str, Array],
    batch_size: int,
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The record of its scores, and the columns that go with it."""
    task, spec, samples, before = panel.task, panel.spec, data.samples, before or {}
    record = {
        "samples": len(samples),
        "left_out": data.left_out,
        "content": digest(samples.hashes.tobytes()),
        "listing": data.digest,
    }
    if is_same_head and before.get("listing") == record["listing"]:
        return dict(before) | record, {}
    kept: dict[str, Array] = {}
    if head and keeps_embeddings(panel):
        if EMBEDDINGS not in columns or before.get("content") != record["content"]:
            found = (
                _run(panel, inputs, head.arrays) for inputs, _ in _batches(panel, data, batch_size)
            )
            kept[EMBEDDINGS] = torch.cat([torch.cat(x, 1).cpu() for x in found]).numpy()
        widths = [panel.feature(name).shape[0] for name in head.arrays]
        embeddings = torch.from_numpy({**columns, **kept}[EMBEDDINGS])
        batch = Batch(embeddings, torch.from_numpy(data.labels.rows), torch.arange(len(samples)))
        scored = iter([(head.logits(embeddings.split(widths, 1)), batch)])
    else:
        scored = (
            (_predict(panel, head, x), batch) for x, batch in _batches(panel, data, batch_size)
        )
    observations, answers = [], []
    for prediction, batch in scored:
        observations.append(task.observe(prediction, batch))
        if (answer := task.answers(prediction)) is not None:
            answers.append(answer.cpu())
    if answers:
        kept[ANSWERS] = np.stack([samples.hashes, torch.cat(answers).numpy()])
    scores = task.score(observations, spec.classes)
    return record | {key: value for key, value in scores.items() if isinstance(value, float)}, kept


def _batches(panel: Panel, data: Scanned, size: int) -> Iterator[tuple[list[Tensor], Batch]]:
    """Each teacher's inputs, and the first one's batch."""
    viewers = (panel.task.input.viewer(own.preprocessing) for own in panel.spec.teachers)
    streams = [data.stream(viewer, size, panel.device).batches(0) for viewer in viewers]
    with progress("Scoring the teacher", len(data.samples)) as advance:
        for batches in zip(*streams, strict=True):
            yield [batch.inputs for batch in batches], batches[0]
            advance(len(batches[0]))


def _run(panel: Panel, inputs: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    outputs = panel.run(inputs, names)
    return [outputs[name] for name in names]


def _predict(panel: Panel, head: Head | None, inputs: Sequence[Tensor]) -> Any:
    task, spec, teacher = panel.task, panel.spec, panel.teachers[0]
    if task.scored == "predictor":
        count = task.class_count(teacher.preprocessing, len(spec.classes))
        network = Network(teacher.model.module, teacher.layers, count, None)
        with teacher.placement.autocast():
            return task.predictor(network)(laid_out(inputs[0], teacher.layout))
    if task.scored == "embedding":
        return _run(panel, inputs, [f"{spec.teachers[0].embedding}:pooled"])[0]
    return (
        head.logits(_run(panel, inputs, head.arrays)) if head else _run(panel, inputs, [LOGITS])[0]
    )
