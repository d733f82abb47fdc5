"""Finding the weights and the rate that the user left open, in short runs that are then undone."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
import torch
from torch import nn

from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Term
from kdcache.models.placement import Placement
from kdcache.progress import progress, say
from kdcache.stream.base import Stream
from kdcache.stream.order import batch_edges
from kdcache.training.objective import Objective
from kdcache.training.optimizers import learning_rate
from kdcache.training.spec import Race, RunSpec
from kdcache.training.stepper import Stepper, seed_step, undone
from kdcache.training.weighting import balanced_weights, gradient_sizes
from kdcache.training.world import World

BUDGET = 0.2  # of the run's steps
_RACES, _FEWEST_STEPS, _MOST_STEPS = 4, 16, 1000
_SCOUT_STEPS, _MEASURED_BATCHES = 48, 2
_HELD_BACK, _MOST_HELD_BACK, _FEWEST_HELD_BACK = 0.1, 512, 16
_RATE_STEP = 3.0
_CLEAR_LEAD = 0.03  # a short race is noisy, so the first guess stands unless it loses by this share


def tune(
    objective: Objective, stream: Stream, spec: RunSpec, placement: Placement, world: World
) -> tuple[RunSpec, list[Term]]:
    steps = spec.epochs * math.ceil(stream.rows(0) / world.size / spec.batch_size / spec.accumulate)
    budget, terms = int(BUDGET * steps), objective.terms
    track = _Track(objective, spec, placement, world)
    if any(term.weight is None for term in terms):
        scouted = int(np.clip(budget // 6, 2, _SCOUT_STEPS))
        terms, budget = track.weigh(stream, scouted), budget - scouted
    is_open = [
        asked.weight is None and asked.loss.is_on_layers and track.judge != number
        for number, asked in enumerate(objective.terms)
    ]
    races = _run_races(track, stream, terms, is_open, budget)
    if races:
        best = _winner(races)
        terms = _scaled(terms, is_open, best.strength)
        spec = spec.model_copy(update={"lr": best.lr, "races": tuple(races)})
        lines = (f"\n  {_describe(race, any(is_open))}" for race in races)
        say(
            f"Races of {best.steps} steps, by {terms[track.judge].name} on held-back rows:{''.join(lines)}"
        )
    return spec.model_copy(update={"loss": tuple(map(str, terms))}), terms


def _describe(race: Race, has_strength: bool) -> str:
    strength = f", layer losses x{race.strength:g}" * has_strength
    return f"rate {race.lr:g}{strength}: {'diverged' if race.loss is None else f'{race.loss:.4g}'}"


def _scaled(terms: Sequence[Term], is_open: Sequence[bool], strength: float) -> list[Term]:
    return [
        replace(term, weight=float(f"{(term.weight or 0) * strength:.3g}")) if scales else term
        for term, scales in zip(terms, is_open, strict=True)
    ]


def _winner(races: Sequence[Race]) -> Race:
    best = races[0]
    for race in races[1:]:
        if race.loss is not None and (
            best.loss is None or race.loss < best.loss * (1 - _CLEAR_LEAD)
        ):
            best = race
    return best


def _run_races(
    track: "_Track", stream: Stream, terms: Sequence[Term], is_open: Sequence[bool], budget: int
) -> list[Race]:
    spec = track.spec
    races_rate = "lr" not in spec.given
    held = _held_back(stream, spec.seed)
    scoring = math.ceil(held.sum() / 3 / spec.batch_size / track.world.size)  # in steps
    most = (_RACES - 1 if races_rate else 1) + any(is_open)
    steps = min(budget // most - scoring, _MOST_STEPS)
    if most < 2 or steps < _FEWEST_STEPS or held.sum() < _FEWEST_HELD_BACK:
        return []
    training, scored, races = stream.only(~held), stream.only(held), []
    if not (training.rows(0) >= 2 * track.world.size and scored.rows(0) >= 2):
        return []

    def wins(lr: float, strength: float = 1.0) -> bool:
        lr = float(f"{lr:.2g}")
        loss = track.race(training, scored, _scaled(terms, is_open, strength), lr, steps)
        races.append(Race(lr=lr, strength=strength, steps=steps, loss=loss))
        return _winner(races) is races[-1]

    wins(spec.lr)
    if races_rate:
        goes_on = wins(spec.lr * _RATE_STEP)
        wins(spec.lr * _RATE_STEP**2 if goes_on else spec.lr / _RATE_STEP)
    if any(is_open):
        wins(_winner(races).lr, 0.0)
    return races


def _held_back(stream: Stream, seed: int) -> np.ndarray:
    samples = np.flatnonzero(stream.included)
    size = min(int(_HELD_BACK * len(samples)), _MOST_HELD_BACK)
    held = np.zeros_like(stream.included)
    held[np.random.default_rng([seed, 3]).choice(samples, size, replace=False)] = True
    return held


@dataclass(frozen=True)
class _Track:
    """Short runs of one objective, each from the same start."""

    objective: Objective
    spec: RunSpec
    placement: Placement
    world: World

    @property
    def judge(self) -> int:
        """The term that a race is scored by. The teacher's logits need no labels and vary least."""
        terms = self.objective.terms
        order = (
            ("layers", "logits", "labels")
            if self.objective.task.is_open_set
            else ("logits", "labels", "layers")
        )
        kinds = ["layers" if term.loss.is_on_layers else str(term.loss.takes) for term in terms]
        return min(range(len(terms)), key=lambda number: order.index(kinds[number]))

    def weigh(self, stream: Stream, steps: int) -> list[Term]:
        """Gradients at the very start say little, so measure again as a short run goes on."""
        objective, terms = self.objective, self.objective.terms
        if len(terms) == 1:
            return [replace(terms[0], weight=1.0)]
        with undone(objective), closing(self._batches(stream)) as batches:
            stepper = Stepper(objective, objective, self.spec, self.placement)
            for step in range(steps + 1):
                if step in (0, steps // 4, steps // 2, steps):
                    measured = islice(batches, _MEASURED_BATCHES if step == steps else 1)
                    sizes = np.mean(
                        [gradient_sizes(objective, b, self.placement) for b in measured], 0
                    )
                    weights = balanced_weights(terms, np.mean(self.world.gather(sizes), 0))
                    objective.weights.copy_(torch.tensor(weights))
                if step < steps:
                    self._step(stepper, batches, self.spec.lr * min(1, (step + 1) / steps) / 2)
        return [replace(term, weight=weight) for term, weight in zip(terms, weights, strict=True)]

    def race(
        self, training: Stream, scored: Stream, terms: Sequence[Term], lr: float, steps: int
    ) -> float | None:
        objective, spec = self.objective, self.spec.model_copy(update={"lr": lr})
        with undone(objective), closing(self._batches(training)) as batches:
            objective.weights.copy_(torch.tensor([term.weight for term in terms]))
            stepper = Stepper(objective, objective, spec, self.placement)
            with progress(f"Racing rate {lr:g}", steps, "steps") as advance:
                for step in range(steps):
                    self._step(stepper, batches, learning_rate(spec, (step + 0.5) / steps))
                    advance(1)
            loss = self._score(scored)
        return loss if math.isfinite(loss) else None

    def _batches(self, stream: Stream) -> Generator[Batch, None, None]:
        for epoch in count():
            edges = batch_edges(
                stream.rows(epoch), stream.batch_size, self.world.share, no_single=True
            )
            with closing(stream.between(epoch, edges)) as batches:
                for step, batch in enumerate(batches):
                    seed_step(self.placement.device, self.spec.seed, epoch, step, self.world.rank)
                    yield batch

    def _step(self, stepper: Stepper, batches: Iterator[Batch], rate: float) -> None:
        self.objective.train()
        for batch in islice(batches, self.spec.accumulate):
            stepper.backward(batch, 1 / self.spec.accumulate)
        self.world.average([p.grad for p in self.objective.parameters() if p.grad is not None])
        stepper.update(rate)

    def _score(self, stream: Stream) -> float:
        """With each batch's own statistics, since BatchNorm's running ones lag in so short a run."""
        total, rows = torch.zeros((), device=self.placement.device), 0
        edges = batch_edges(stream.rows(0), stream.batch_size, self.world.share, no_single=True)
        for part in self.objective.modules():
            if isinstance(part, nn.Dropout):
                part.eval()
        with torch.no_grad(), self.placement.autocast():
            for batch in stream.between(0, edges):
                total += self.objective.values(batch)[self.judge] * len(batch)
                rows += len(batch)
        totals, counts = zip(*self.world.gather((total.item(), rows)), strict=True)
        return float(sum(totals) / sum(counts))
