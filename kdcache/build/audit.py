"""The check that a teacher agrees with the labels well enough for them to mean the same."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from kdcache.build.panel import Panel
from kdcache.build.request import Request
from kdcache.build.teacher import Teacher
from kdcache.errors import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS
from kdcache.store.spec import CacheSpec
from kdcache.stream.base import Labels, Stream
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.stream.scanned import Scanned
from kdcache.tasks.common.base import Task
from kdcache.tasks.common.evidence import MIN_SAMPLES_TO_JUDGE, Evidence

_SAMPLES_TRIED = 128
_LOGITS_AT_ONCE, _MOST_LOGITS, _MOST_PLACED_ROWS = 1 << 21, 1 << 26, 256


def is_checked(spec: CacheSpec) -> bool:
    """A probe is fitted to the labels, so it cannot mean anything else."""
    return not spec.allow_low_accuracy and spec.head != "probe" and spec.logits != "none"


def check(
    task: Task, spec: CacheSpec, pieces: Sequence[Evidence], who: str = "The teacher"
) -> None:
    if not pieces or (evidence := Evidence.join(pieces)).sample_count < MIN_SAMPLES_TO_JUDGE:
        return
    if problem := task.doubt(evidence, spec.classes):
        taken = ", ".join(
            f"{name} {value}" for name, value in spec.preprocessing.as_options.items()
        )
        raise KdcacheError(
            f"{who} {problem}. Likely causes: its classes are in another order than the labels "
            f"(name them with --teacher-classes FILE); it was not trained with {taken}; or its "
            "weights are untrained (--weights). Pass --allow-low-accuracy to go on regardless."
        )


def first_view(
    cache: Cache, task: Task, memory: int, labelled: bool = False
) -> Generator[Batch, None, None]:
    """The logits and labels of enough rows to judge by."""
    row = int(np.prod(cache.arrays[LOGITS].shape))
    reads_samples = task.labels_are_placed
    size = 4 if reads_samples else max(1, _LOGITS_AT_ONCE // row)
    most = _MOST_PLACED_ROWS if reads_samples else _MOST_LOGITS // row
    stream = ReplayStream.of(
        cache, [LOGITS], size, None, with_inputs=reads_samples, memory=memory // 4
    )
    with closing((stream.only(cache.labels.known) if labelled else stream).batches(0)) as batches:
        yield from islice(batches, max(1, most // size))


def check_cache(cache: Cache, panel: Panel, memory: int) -> None:
    is_judged = (cache.labels.known & cache.servable).sum() >= MIN_SAMPLES_TO_JUDGE
    if is_checked(cache.spec) and LOGITS in cache.arrays and is_judged:
        judge = panel.task.judge(panel.teachers[0].layers)
        batches = first_view(cache, panel.task, memory, labelled=True)
        check(panel.task, cache.spec, [judge(b.logits, b) for b in batches if b.logits is not None])


def _some_samples(
    request: Request, teacher: Teacher, label_map: Sequence[int], width: int
) -> Stream:
    """Unaugmented, and labelled ones if there are any."""
    samples, task = request.samples, request.task
    labels = Labels.of(task.labels, samples.labels, samples.values, label_map, width)
    usable = np.flatnonzero(labels.known if labels.known.any() else ~labels.known)
    chosen = np.zeros(len(samples), bool)
    chosen[np.random.default_rng(0).permutation(usable)[:_SAMPLES_TRIED]] = True
    device, preprocessing = teacher.placement.device, teacher.preprocessing
    size = min(task.inference_batch(preprocessing, device), 32)
    scanned = Scanned(request.source, samples, labels).subset(chosen)
    return scanned.stream(task.input.viewer(preprocessing), size, device)


def some_answers(request: Request, teacher: Teacher, output: str) -> tuple[Array, Array]:
    """Some labels in the data's numbering, and the teacher's top classes in its own."""
    count = len(request.classes)
    pairs = [
        torch.stack([batch.labels, teacher.run(batch.inputs, [], output)[LOGITS].argmax(1)])
        for batch in _some_samples(request, teacher, range(count), count).batches(0)
    ]
    labels, predicted = torch.cat(pairs, 1).numpy(force=True)
    return labels, predicted


def check_each_teacher(request: Request, panel: Panel) -> None:
    """The mean can hide one teacher's wrong order. Without labels, the first's answers serve."""
    spec, task, first = panel.spec, panel.task, list[Evidence]()
    for number, teacher in enumerate(panel.teachers):
        judge = task.judge(teacher.layers)
        batches = _some_samples(request, teacher, spec.label_map, len(spec.classes)).batches(0)
        found = [judge(panel.run_one(number, b.inputs, [LOGITS])[LOGITS], b) for b in batches]
        pieces = [Evidence.join(found)] if request.classes else []
        if not request.classes and not task.labels_are_placed:
            samples, predicted = (
                torch.cat([getattr(x, key) for x in found]) for key in ("samples", "predicted")
            )
            first = first or [Evidence(samples, predicted, predicted)]
            pieces = [replace(first[0], predicted=predicted)] * bool(number)
        check(task, spec, pieces, f"The teacher {teacher.name}")
