"""kdcache as users run it, and the models' own compute under the same process settings."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from operator import truediv
from typing import Any

import torch
from benchmarks.commands import command
from benchmarks.race import rates
from benchmarks.workloads import LOSSES, RATE, Workload, written_out_loss

import kdcache
from kdcache.cli.process import tune_process
from kdcache.config import DistillOptions
from kdcache.models.placement import Placement
from kdcache.stream.cache import Cache
from kdcache.tasks import get_task
from kdcache.workflows.distill import plan_distillation

EPOCHS = 3


def distill(
    work: Workload,
    from_python: bool = False,
    tuned: bool = False,
    epochs: int = EPOCHS,
    with_first: bool = False,
) -> Iterator[float]:
    """The median epoch after the first, which also decodes the images, or else all together."""
    if tuned:
        kdcache.keep_freed_memory()
    options = work.distill_options() | {"epochs": epochs}
    while True:
        with tempfile.TemporaryDirectory() as out:
            if from_python:
                run = kdcache.distill(work.cache, work.student, out, **options)
            else:
                given = {"from_cache": work.cache, "student": work.student, "out": out}
                run = command("distill", code=work.code, **given, **options).result
        samples, seconds = (
            [epoch[key] for epoch in run["epochs"]] for key in ("samples", "seconds")
        )
        if with_first:
            yield sum(samples) / sum(seconds)
        else:
            yield statistics.median(map(truediv, samples[1:], seconds[1:]))


def build(work: Workload, whole: bool = False, kept: bool = False) -> Iterator[float]:
    """From the first batch decoded to the last shard committed, or all that follows the imports.

    With `kept`, the first becomes the workload's cache.
    """
    while True:
        with tempfile.TemporaryDirectory() as scratch:
            out = work.cache if kept and not work.cache.exists() else scratch
            given = {"teacher": work.teacher, "data": work.data, "out": out}
            built = command("build-cache", code=work.code, **given, **work.options()).result
        yield built["rows_computed"] / built["seconds"] if whole else built["rows_per_second"]


def _timed(work: Workload, call: Callable[[], object], rows: int) -> Iterator[float]:
    repeats = 1 if work.device == "cpu" else 20

    def once() -> int:
        for _ in range(repeats):
            call()
        Placement(torch.device(work.device)).synchronize()
        return rows * repeats

    once()
    once()
    return rates(once, 2.5)


def step_alone(work: Workload, tuned: bool = True, live: bool = False) -> Iterator[float]:
    """The training step on ready tensors. `live` adds the teacher's forward pass."""
    if tuned:
        tune_process()
    placement = Placement.choose(work.device, "auto", training=True)
    if work.losses != LOSSES or work.task != "classification":
        options = DistillOptions.parse(work.distill_options())
        job = plan_distillation(
            Cache.open(work.cache), work.student, None, options, placement.device, work.home / "run"
        )
        [batch, *_], module = job.stream.batches(0), job.objective(job.terms)

        def loss() -> torch.Tensor:
            return module(batch)[0]
    else:  # written out, so that none of kdcache's overhead is on this side
        module, images = work.model(work.student), work.images(work.batch_size)
        targets = torch.randn(work.batch_size, work.classes, device=work.device)
        labels = targets.argmax(1)

        def loss() -> torch.Tensor:
            return written_out_loss(module(images), targets, labels)

    module.to(work.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    forward = _teacher_forward(work, work.batch_size) if live else None

    def step() -> None:
        if forward:
            forward()
        with placement.autocast():
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _timed(work, step, work.batch_size)


def _teacher_forward(work: Workload, rows: int) -> Callable[[], object]:
    teacher = work.model(work.teacher).eval().to(memory_format=torch.channels_last)
    images, placement = work.images(rows), Placement.choose(work.device, "auto")

    def forward() -> object:
        with torch.no_grad(), placement.autocast():
            return get_task(work.task).call(teacher, images)

    return forward


def teacher_alone(work: Workload, rows: int) -> Iterator[float]:
    tune_process()
    return _timed(work, _teacher_forward(work, rows), rows)


def dataset(cache: object, batch_size: int, **options: Any) -> Iterator[float]:
    """Whole epochs after the first."""
    batches = kdcache.CachedDataset(cache, batch_size, **options)
    list(map(len, batches))
    return rates(lambda: sum(map(len, batches)), 1)


def runs_of(*arguments: str) -> Iterator[float]:
    line = [sys.executable, *arguments]
    return rates(lambda: bool(subprocess.run(line, capture_output=True, check=True)), 1)
