"""The training loop of every command and task."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kdcache.config import FitOptions
from kdcache.errors import KdcacheError
from kdcache.models.placement import Placement
from kdcache.progress import progress, say
from kdcache.stream.base import Stream
from kdcache.stream.batch import Batch
from kdcache.stream.order import batch_edges
from kdcache.tasks.base import Scores
from kdcache.training.objective import Objective
from kdcache.training.run_folder import CHECKPOINT, RunFolder
from kdcache.training.world import World

SECONDS_BETWEEN_CHECKPOINTS = 600
# Reading a loss makes the host wait for a GPU, and a vote makes ranks wait for each other.
_STEPS_BETWEEN_CHECKS = 200
_STEPS_BETWEEN_VOTES = 20


@dataclass
class Position:
    """How far a run has come."""

    epochs: list[dict[str, Any]] = field(default_factory=list)
    step: int = 0  # within the current epoch, as are the fields below
    samples: int = 0
    seconds: float = 0.0
    sums: list[float] = field(default_factory=list)  # of each term over the samples


def make_optimizer(module: nn.Module, options: FitOptions) -> torch.optim.Optimizer:
    """Biases and normalisation layers get no weight decay."""
    assert options.lr and options.weight_decay is not None
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": options.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, options.lr, momentum=0.9, nesterov=True, fused=True)
    return torch.optim.AdamW(groups, options.lr, fused=True)


def learning_rate(options: FitOptions, done: float) -> float:
    """The rate when the share `done` of the run is over."""
    assert options.lr
    if done < options.warmup:
        return options.lr * done / options.warmup
    if options.schedule == "constant":
        return options.lr
    return options.lr * (1 + math.cos(math.pi * (done - options.warmup) / (1 - options.warmup))) / 2


class Trainer:
    def __init__(
        self,
        objective: Objective,
        stream: Stream,
        validate: Callable[[], Scores] | None,
        run: RunFolder,
        options: FitOptions,
        placement: Placement,
        world: World,
    ) -> None:
        assert options.epochs
        self.objective, self.stream, self.validate, self.run = objective, stream, validate, run
        self.options, self.placement, self.world = options, placement, world
        self.epochs = options.epochs
        self.optimizer = make_optimizer(objective, options)
        self.scaler = torch.GradScaler(
            placement.device.type, enabled=placement.dtype == torch.float16
        )
        self.position = Position()
        self._sums = torch.zeros_like(objective.weights)
        self._stop_requested = False
        self._saved_at = time.monotonic()
        self._resume()
        self.module: nn.Module = objective
        if world.size > 1:
            # Heads that no loss reads get no gradient, and DDP must be told to expect that.
            reads_logits = any(isinstance(term.loss.takes, str) for term in objective.terms)
            has_side_heads = any("aux" in name.lower() for name, _ in objective.named_modules())
            unused = has_side_heads or not reads_logits
            self.module = DistributedDataParallel(objective, find_unused_parameters=unused)

    def fit(self) -> list[dict[str, Any]]:
        device = self.placement.device
        own_randomness = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with own_randomness, torch.enable_grad(), self._catching_signals():
            while len(self.position.epochs) < self.epochs:
                self._train_epoch()
                self._end_epoch()
        return self.position.epochs

    def _train_epoch(self) -> None:
        position, options = self.position, self.options
        epoch = len(position.epochs)
        rows = self.stream.rows(epoch)
        edges = batch_edges(rows, self.stream.batch_size, self.world.share, no_single=True)
        steps = len(edges) - 1
        if steps == 0:
            raise KdcacheError(f"{rows} images are too few for {self.world.size} processes.")
        edges = edges[min(position.step, steps) :]
        self.objective.train()
        started = time.perf_counter() - position.seconds
        with (
            closing(self.stream.between(epoch, edges)) as batches,
            progress(f"Epoch {epoch + 1}/{self.epochs}", int(edges[-1] - edges[0])) as advance,
        ):
            for batch in batches:
                first = position.step - position.step % options.accumulate
                group = min(options.accumulate, steps - first)
                ends_group = position.step == first + group - 1
                self._seed(epoch, position.step)
                self._backward(batch, 1 / group, ends_group)
                position.step += 1
                position.samples += len(batch)
                if (
                    self.placement.device.type == "cpu"
                    or position.step % _STEPS_BETWEEN_CHECKS == 0
                ):
                    self._check_finite()
                if ends_group:
                    self._update(
                        learning_rate(options, (epoch + (first + group / 2) / steps) / self.epochs)
                    )
                    position.seconds = time.perf_counter() - started
                    if (
                        self.world.size == 1
                        or first // options.accumulate % _STEPS_BETWEEN_VOTES == 0
                    ):
                        self._save_if_due(always=False)
                advance(len(batch))
        self._check_finite()
        position.seconds = time.perf_counter() - started

    def _seed(self, epoch: int, step: int) -> None:
        """Dropout depends on the position alone, so a checkpoint needs no generator state."""
        seed = hash((self.options.seed, epoch, step, self.world.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.placement.device.type == "cuda":
            torch.cuda.default_generators[self.placement.device.index].manual_seed(seed)

    def _backward(self, batch: Batch, weight: float, synchronise: bool) -> None:
        waits = isinstance(self.module, DistributedDataParallel) and not synchronise
        with self.module.no_sync() if waits else nullcontext():  # type: ignore[operator]
            with self.placement.autocast():
                loss, terms = self.module(batch)
            self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        self._sums.add_(terms, alpha=len(batch))

    def _update(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if self.options.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.options.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _check_finite(self) -> None:
        self.position.sums = self._sums.tolist()
        for term, total in zip(self.objective.terms, self.position.sums, strict=True):
            if not math.isfinite(total):
                raise KdcacheError(
                    f"The loss {term.label} is not finite by step {self.position.step} of epoch "
                    f"{len(self.position.epochs) + 1}. Lower --lr or that loss's weight, or set "
                    "--clip."
                )

    def _end_epoch(self) -> None:
        position, terms = self.position, self.objective.terms
        counts, sums = zip(*self.world.gather((position.samples, position.sums)), strict=True)
        means = [sum(column) / sum(counts) for column in zip(*sums, strict=True)]
        record = {
            "epoch": len(position.epochs) + 1,
            "seconds": position.seconds,
            "samples": sum(counts),
            "loss": sum(mean * (term.weight or 0) for mean, term in zip(means, terms, strict=True)),
            "terms": {term.label: mean for term, mean in zip(terms, means, strict=True)},
        }
        summary = f"Epoch {record['epoch']}/{self.epochs}: loss {record['loss']:.4f}"
        metric = self.objective.task.metric
        if self.validate:
            if self.world.size > 1:  # each rank's BatchNorm has seen its own batches
                for buffer in self.objective.student.buffers():
                    torch.distributed.broadcast(buffer, 0)
            record |= {k: v for k, v in self.validate().items() if isinstance(v, float)}
        if metric in record:
            summary += f", {metric} {record[metric]:.2f}"
            if all(record[metric] > earlier.get(metric, -1) for earlier in position.epochs):
                self.run.save_weights("best", self.objective.student)
        self.position = Position([*position.epochs, record])
        self._sums.zero_()
        self.run.log(self.position.epochs)
        if len(self.position.epochs) < self.epochs:
            self._save_if_due(always=True)
        say(f"{summary}, {sum(counts) / position.seconds:,.0f} images/s")

    def _save_if_due(self, always: bool) -> None:
        overdue = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        stops, dues = zip(*self.world.gather((self._stop_requested, overdue)), strict=True)
        if always or any(stops) or any(dues):
            self._check_finite()
            self._save()
        if any(stops):
            self.world.barrier()
            raise KdcacheError(
                f"Stopped by a signal in epoch {len(self.position.epochs) + 1}, with a checkpoint "
                "saved. Run the same command again to resume."
            )

    def _save(self) -> None:
        tensors = {f"model.{name}": value for name, value in self.objective.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{key}": value for key, value in state.items()}
        positions = self.world.gather(asdict(self.position))
        self.run.save(CHECKPOINT, tensors, {"ranks": positions, "scaler": self.scaler.state_dict()})
        self._saved_at = time.monotonic()

    def _resume(self) -> None:
        if (checkpoint := self.run.load_checkpoint()) is None:
            return
        tensors, notes = checkpoint
        model = {k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")}
        self.objective.load_state_dict(model)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for name, value in tensors.items():
            if name.startswith("optimizer."):
                _, index, key = name.split(".")
                # Fused optimisers need each state in its parameter's memory layout.
                like = parameters[int(index)]
                laid_out = torch.empty_like(like).copy_(value) if key != "step" else value
                state.setdefault(int(index), {})[key] = laid_out
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if notes["scaler"]:
            self.scaler.load_state_dict(notes["scaler"])
        self.position = Position(**notes["ranks"][0])
        if len(notes["ranks"]) == self.world.size:
            self.position = Position(**notes["ranks"][self.world.rank])
            self._sums.copy_(torch.tensor(self.position.sums))
        else:  # the epoch was divided among another number of ranks, so it starts again
            self.position = Position(self.position.epochs)
        say(f"Resuming at step {self.position.step} of epoch {len(self.position.epochs) + 1}.")

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first SIGTERM or Ctrl-C saves a checkpoint and stops. A second acts as usual."""

        def request_stop(number: int, frame: object) -> None:
            self._stop_requested = True
            signal.signal(number, previous[signal.Signals(number)])

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
