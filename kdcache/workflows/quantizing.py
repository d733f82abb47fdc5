"""An ONNX export in int8, as far as that keeps its answers."""

from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.config import ExportOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.inputs.scan import scan
from kdcache.models.onnx_files import Named, OnnxModel
from kdcache.models.onnx_int8 import Quantizer
from kdcache.progress import progress
from kdcache.stream.base import Labels, Stream
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.stream.scanned import Scanned
from kdcache.training import held_out
from kdcache.workflows.student import Student

_BATCH = 16
_CALIBRATED, _RANKED, _CHOSEN, _SCORED = 8, 2, 16, 256  # batches
_MOST_IN_FLOAT = 0.5  # of the layers' weights


def quantize(
    student: Student,
    path: Path,
    ranges: Mapping[str, Tensor],
    options: ExportOptions,
    data: Any,
    val: Any,
) -> dict[str, Any]:
    """Replace the file at `path`. Training views choose its layers, and other data judges it.

    A student that was trained for int8 has `ranges`, and needs no choice.
    """
    views, exact = _training_views(student, options, data), OnnxModel(path)
    named = [student.task.input.to_named(x.inputs) for x in _first(views, _CALIBRATED + _CHOSEN)]
    quantizer, tried = Quantizer(path), named[-_CHOSEN:]
    if ranges:
        spared = {layer for layer, values in ranges.items() if values.isinf().any()}
        stored = [layer for layer in quantizer.layers if layer not in spared]
        computing = [layer for layer in quantizer.computable if layer in ranges.keys() - spared]
    else:
        expected = _outputs(exact, tried)

        def drift(computing: Sequence[str], stored: Sequence[str], batches: int) -> float:
            quantizer.write(path, computing, stored, named[: min(batches, _CALIBRATED)])
            return _drift(student, expected[:batches], _outputs(OnnxModel(path), tried[:batches]))

        computing, stored = _choose(quantizer, drift, options.margin)
    quantizer.write(path, computing, stored, named[:_CALIBRATED], ranges)
    cost = _cost(student, exact, OnnxModel(path), views, val)
    if student.task.gain(cost["float"], cost["int8"]) > _margin(student, cost, options.margin):
        advice = (
            "Train it for more --epochs"
            if ranges
            else "Train it for int8 with 'distill --student RUN --quantize int8'"
        )
        raise KdcacheError(
            f"int8 takes {cost['metric']} from {cost['float']:.2f} to {cost['int8']:.2f} on "
            f"{cost['measured_on']}, so nothing was written. {advice}, or accept the loss with a "
            "larger --margin."
        )
    counts = {"layers_in_int8": len(computing), "layers_stored_in_int8": len(stored)}
    return cost | counts | {"layers": len(quantizer.layers)}


def _choose(
    quantizer: Quantizer, drift: Callable[[Sequence[str], Sequence[str], int], float], margin: float
) -> tuple[list[str], list[str]]:
    """The layers that compute in int8, and those that store their weights so."""
    computing, stored, sizes = quantizer.computable, list(quantizer.layers), quantizer.layers
    if drift(computing, stored, _CHOSEN) <= margin:
        return computing, stored
    if drift([], stored, _CHOSEN) > margin / 2:
        stored = _ranked(stored, lambda layer: drift([], [layer], _RANKED) / sizes[layer])
        # Past a point, more float would not be int8 at all.
        sums = np.cumsum([sizes[layer] for layer in stored])
        fewest = int((sums < (1 - _MOST_IN_FLOAT) * sums[-1]).sum()) + 1
        stored = _most_that_hold(stored, fewest, lambda x: drift([], x, _CHOSEN) <= margin / 2)
    computing = [layer for layer in computing if layer in stored]
    computing = _ranked(computing, lambda layer: drift([layer], [], _RANKED))
    return _most_that_hold(computing, 0, lambda x: drift(x, stored, _CHOSEN) <= margin), stored


def _ranked(layers: Sequence[str], cost: Callable[[str], float]) -> list[str]:
    """The cheapest first."""
    costs = {}
    with progress("Measuring each layer in int8", len(layers), "layers") as advance:
        for layer in layers:
            costs[layer] = cost(layer)
            advance(1)
    return sorted(layers, key=costs.__getitem__)


def _most_that_hold(
    layers: list[str], fewest: int, holds: Callable[[list[str]], bool]
) -> list[str]:
    counts = range(fewest + 1, len(layers) + 1)
    return layers[: fewest + bisect(counts, False, key=lambda count: not holds(layers[:count]))]


def _margin(student: Student, cost: dict[str, Any], points: float) -> float:
    """An error has its own units, so there a point is a hundredth of it."""
    return points * cost["float"] / 100 if student.task.lower_is_better else points


def _outputs(model: OnnxModel, batches: Sequence[Named]) -> list[Tensor]:
    return [next(iter(model(inputs).values())) for inputs in batches]


def _drift(student: Student, expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """In points: the probability that has moved, or for other outputs the share of their spread."""
    ours, theirs, task = torch.cat(list(found)), torch.cat(list(expected)), student.task
    if task.activation == "softmax" and not task.is_open_set:
        moved = (ours.softmax(1) - theirs.softmax(1)).abs().sum(1) / 2
        return 100 * moved.mean().item()
    return 100 * ((ours - theirs).square().mean() / theirs.var(0).mean().clamp(min=1e-12)).item()


def _training_views(student: Student, options: ExportOptions, data: Any) -> Stream:
    info, kind = student.info, student.task.input
    if location := options.from_cache or (info.cache and info.cache.find(student.folder)):
        return ReplayStream.of(
            Cache.open(location, data), [], _BATCH, 0, preprocessing=info.preprocessing
        )
    if data is None and info.data is None:
        raise KdcacheError("This run has no cache to calibrate on. Give --from-cache or --data.")
    place = info.data.find(student.folder) if data is None and info.data else data
    samples = scan(source := kind.open(place, info.labels, info.reading, run_code=data is not None))
    labels = Labels.of(info.labels, samples.labels * 0 - 1, None, (), len(info.classes))
    viewer = kind.viewer(info.preprocessing)
    return Scanned(source, samples, labels).stream(viewer, _BATCH, student.placement.device, seed=0)


def _first(stream: Stream, count: int | None, epoch: int = 0) -> Iterator[Batch]:
    with closing(stream.batches(epoch)) as batches:
        yield from islice(batches, count)


def _cost(
    student: Student, exact: OnnxModel, quantized: OnnxModel, views: Stream, val: Any
) -> dict[str, Any]:
    task, info = student.task, student.info
    batches, measured_on = _first(views, _SCORED, epoch=1), "training views"
    if source := held_out.named_source(val, info.val, student.folder, task, info.reading):
        scanned = held_out.for_scoring(source, task, student.trained, False)
        batches, measured_on = _first(student.stream(scanned), None), str(source)
    observed: tuple[list[Any], list[Any]] = ([], [])
    agreements = []
    for batch in batches:
        inputs = [task.input.to_named(batch.inputs)]
        [before], [after] = _outputs(exact, inputs), _outputs(quantized, inputs)
        if task.activation == "softmax" and not task.is_open_set:
            agreements.append(
                (before.argmax(1) == after.argmax(1)).float().reshape(len(batch), -1).mean(1)
            )
        else:
            agreements.append(torch.cosine_similarity(before, after))
        for observations, prediction in zip(observed, (before, after), strict=True):
            observations.append(task.observe(prediction, batch))
    scores = [task.score(one, info.classes).get(task.metric) for one in observed]
    cost = {
        "metric": task.metric,
        "float": scores[0],
        "int8": scores[1],
        "measured_on": measured_on,
    }
    if None in scores:  # no labels, so compare with the float model's own answers
        agreement = 100 * torch.cat(agreements).mean().item()
        cost |= {"metric": "agreement", "float": 100.0, "int8": agreement}
    return cost
