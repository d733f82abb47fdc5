"""The training loop of every command and task."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import cast

import torch
from torch import Tensor

from kdcache.errors import KdcacheError
from kdcache.progress import progress, say
from kdcache.results import Epoch
from kdcache.stream.base import Stream
from kdcache.stream.order import batch_edges
from kdcache.tasks.common.base import Scores
from kdcache.training import checkpoints
from kdcache.training.checkpoints import Position
from kdcache.training.norms import NewNorms
from kdcache.training.optimizers import learning_rate
from kdcache.training.run_folder import RunWriter
from kdcache.training.signals import stop_requests
from kdcache.training.stepper import Stepper, seed_step
from kdcache.training.tally import Tally
from kdcache.training.world import World

SECONDS_BETWEEN_CHECKPOINTS = 600
# Reading a loss makes the host wait for a GPU, and a vote makes ranks wait for each other.
_STEPS_BETWEEN_CHECKS = 200
_STEPS_BETWEEN_VOTES = 20


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        stream: Stream,
        validate: Callable[[], Scores] | None,
        weights: Callable[[], Mapping[str, Tensor]],
        run: RunWriter,
        world: World,
    ) -> None:
        self.stepper, self.stream, self.validate, self.weights = stepper, stream, validate, weights
        self.run, self.world, self.spec, self.objective = (
            run,
            world,
            stepper.spec,
            stepper.objective,
        )
        self.position = Position()
        self._norms = NewNorms(self.objective.student)  # before a checkpoint fills them in
        if checkpoint := run.load_checkpoint():
            self.position = checkpoints.restore(stepper, checkpoint, world)
            say(f"Resuming at step {self.position.step} of epoch {self.position.epoch + 1}.")
        self.records = run.rewind(self.position.epoch)
        self._tally = Tally(self.objective, self.position.sums, stepper.scaler.is_enabled())
        self._saved_at = time.monotonic()

    def fit(self) -> list[Epoch]:
        with stop_requests() as stop, ExitStack() as stack:
            stack.callback(self._norms.restore)
            while self.position.epoch < self.spec.epochs:
                self._train_epoch(stop)
                self._end_epoch()
                if self.position.epoch < self.spec.epochs:
                    self._save_if_due(stop, always=True)
                self._report(self.records[-1])
        return self.records

    def _train_epoch(self, stop: threading.Event) -> None:
        position, spec, device = self.position, self.spec, self.stepper.placement.device
        epoch, rows = position.epoch, self.stream.rows(position.epoch)
        edges = batch_edges(rows, self.stream.batch_size, self.world.share, no_single=True)
        steps = len(edges) - 1
        edges = edges[min(position.step, steps) :]
        self.objective.train()
        started = time.perf_counter() - position.seconds
        with (
            closing(self.stream.between(epoch, edges)) as batches,
            progress(f"Epoch {epoch + 1}/{spec.epochs}", int(edges[-1] - edges[0])) as advance,
        ):
            for batch in batches:
                first = position.step - position.step % spec.accumulate
                group = min(spec.accumulate, steps - first)
                ends_group = position.step == first + group - 1
                seed_step(device, spec.seed, epoch, position.step, self.world.rank)
                self._norms.average(epoch * steps + position.step)
                is_usual = (
                    spec.compile and len(batch) == spec.batch_size and self._norms.have_settled
                )
                terms = self.stepper.backward(batch, 1 / group, ends_group, is_usual)
                self._tally.add(terms, len(batch))
                position.step += 1
                position.samples += len(batch)
                if device.type == "cpu" or position.step % _STEPS_BETWEEN_CHECKS == 0:
                    self._tally.check(position)
                if ends_group:
                    done = (epoch + (first + group / 2) / steps) / spec.epochs
                    self.stepper.update(learning_rate(spec, done))
                    position.seconds = time.perf_counter() - started
                    if self.world.size == 1 or first // spec.accumulate % _STEPS_BETWEEN_VOTES == 0:
                        self._save_if_due(stop, always=False)
                advance(len(batch))
        self._tally.check(position)
        position.seconds = time.perf_counter() - started

    def _end_epoch(self) -> None:
        position, terms, task = self.position, self.objective.terms, self.objective.task
        counts, sums = zip(*self.world.gather((position.samples, self._tally.sums())), strict=True)
        means = [sum(column) / max(sum(counts), 1) for column in zip(*sums, strict=True)]
        record: Scores = {
            "epoch": position.epoch + 1,
            "seconds": position.seconds,
            "samples": sum(counts),
            "loss": sum(mean * (term.weight or 0) for mean, term in zip(means, terms, strict=True)),
            "terms": {term.label: mean for term, mean in zip(terms, means, strict=True)},
        }
        if self.validate:
            if self.world.size > 1:  # each rank's BatchNorm has seen its own batches
                for buffer in self.objective.student.buffers():
                    torch.distributed.broadcast(buffer, 0)
            record |= {k: v for k, v in self.validate().items() if isinstance(v, float)}
        if task.metric in record:
            earlier = (cast(Scores, x).get(task.metric) for x in self.records)
            if all(score is None or task.gain(record[task.metric], score) > 0 for score in earlier):
                self.run.save_weights("best", self.weights(), self.objective.companions())
        self.records.append(cast(Epoch, record))
        self.run.log(self.records[-1])
        self.position = Position(position.epoch + 1)
        self._tally.reset()

    def _report(self, record: Epoch) -> None:
        metric, scores = self.objective.task.metric, cast(Scores, record)
        score = f", {metric} {scores[metric]:.4g}" if metric in scores else ""
        rate = f"{record['samples'] / record['seconds']:,.0f} {self.objective.task.input.noun}/s"
        say(f"Epoch {record['epoch']}/{self.spec.epochs}: loss {record['loss']:.4f}{score}, {rate}")

    def _save_if_due(self, stop: threading.Event, always: bool) -> None:
        overdue = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        stops, dues = zip(*self.world.gather((stop.is_set(), overdue)), strict=True)
        if always or any(stops) or any(dues):
            self._tally.check(self.position)
            self.position.sums = self._tally.sums()
            self.run.save_checkpoint(*checkpoints.pack(self.stepper, self.position, self.world))
            self._saved_at = time.monotonic()
        if any(stops):
            self.world.barrier()
            raise KdcacheError(
                f"Stopped by a signal in epoch {self.position.epoch + 1}, with a checkpoint saved. "
                "Run the same command again to resume."
            )
