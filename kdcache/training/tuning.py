"""Finding the weights and the rate that the user left open, in short runs that are then undone."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
import torch
from torch import nn

from kdcache.errors import KdcacheError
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
from kdcache.training.weighting import balanced_weights, gradient_sizes, tempered
from kdcache.training.world import World

BUDGET = 0.2  # of the run's steps
_RATE_RACES, _RATE_STEP = 3, 3.0
_FEWEST_STEPS, _MOST_STEPS = 32, 1000  # shorter races reward whatever is quickest off the mark
_SCOUT_STEPS, _MEASURED_BATCHES = 48, 2
_HELD_BACK, _MOST_HELD_BACK, _FEWEST_HELD_BACK = 0.1, 512, 8
# A race is noisy, so what leads stands until it is beaten by this share of its loss.
_CLEAR_LEAD, _LEAD_ON_ONE_ROW = 0.03, 0.3
_STEPS_TO_PAY, _LEAD_TO_DROP = 100, 0.1  # losses on layers slow the first steps, and pay later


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
    races, best = _run_races(track, stream, terms, is_open, budget)
    if best:
        lines = (f"\n  {_describe(race, any(is_open))}" for race in races)
        judge = terms[track.judge].name
        say(f"Races of {best.steps} steps, by {judge} on held-back rows:{''.join(lines)}")
        terms = _scaled(terms, is_open, best.strength)
        # A long run does best at a lower rate than a short one, so go only half way up.
        lr = best.lr if best.lr <= spec.lr else float(f"{math.sqrt(best.lr * spec.lr):.2g}")
        spec = spec.model_copy(update={"lr": lr, "races": tuple(races)})
    return spec.model_copy(update={"loss": tuple(map(str, terms))}), terms


def _describe(race: Race, has_strength: bool) -> str:
    strength = f", layer losses x{race.strength:g}" * has_strength
    return f"rate {race.lr:g}{strength}: {'diverged' if race.loss is None else f'{race.loss:.4g}'}"


def _scaled(terms: Sequence[Term], is_open: Sequence[bool], strength: float) -> list[Term]:
    return [
        replace(term, weight=float(f"{(term.weight or 0) * strength:.3g}")) if scales else term
        for term, scales in zip(terms, is_open, strict=True)
    ]


def _run_races(
    track: "_Track", stream: Stream, terms: Sequence[Term], is_open: Sequence[bool], budget: int
) -> tuple[list[Race], Race | None]:
    """All that were run, and the winner. Where the budget is short, the rate comes first."""
    spec, held = track.spec, _held_back(stream, track.spec.seed)
    scoring = math.ceil(held.sum() / 3 / spec.batch_size / track.world.size)  # in steps
    races_rate = "lr" not in spec.given and budget // (_FEWEST_STEPS + scoring) >= _RATE_RACES
    rates = _RATE_RACES if races_rate else 1
    races_strength = any(is_open) and budget // (_STEPS_TO_PAY + scoring) > rates
    if not (races_rate or races_strength) or held.sum() < _FEWEST_HELD_BACK:
        return [], None
    steps = min(budget // (rates + races_strength) - scoring, _MOST_STEPS)
    training, scored = stream.only(~held), stream.only(held)
    if min(training.rows(0), scored.rows(0)) < 2 * track.world.size:
        return [], None
    races, clear = [], max(_CLEAR_LEAD, _LEAD_ON_ONE_ROW / math.sqrt(held.sum()))

    def run(lr: float, strength: float = 1.0) -> Race:
        loss = track.race(training, scored, _scaled(terms, is_open, strength), lr, steps)
        races.append(Race(lr=lr, strength=strength, steps=steps, loss=loss))
        return races[-1]

    best = first = run(spec.lr)
    if races_rate:
        best = _better(best, run(float(f"{spec.lr * _RATE_STEP:.2g}")), clear)
        factor = 1 / _RATE_STEP if best is first else _RATE_STEP**2
        best = _better(best, run(float(f"{spec.lr * factor:.2g}")), clear)
    if races_strength:
        best = _better(best, run(best.lr, 0.0), max(clear, _LEAD_TO_DROP))
    return races, best


def _better(leader: Race, challenger: Race, lead: float) -> Race:
    if challenger.loss is None:
        return leader
    if leader.loss is None or challenger.loss < leader.loss - lead * abs(leader.loss):
        return challenger
    return leader


def _held_back(stream: Stream, seed: int) -> np.ndarray:
    """A tenth of the samples, or up to a quarter where they are few."""
    samples = np.flatnonzero(stream.included)
    size = int(np.clip(_HELD_BACK * len(samples), 2 * _FEWEST_HELD_BACK, _MOST_HELD_BACK))
    size, held = min(size, len(samples) // 4), np.zeros_like(stream.included)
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
        weights, samples = [0.0] * len(terms), int(stream.included.sum())
        weakened = [tempered(x, objective.task, samples, self.spec.starts_trained) for x in terms]
        with undone(objective), closing(self._batches(stream)) as batches:
            stepper = Stepper(objective, objective, self.spec, self.placement)
            for step in range(steps + 1):
                if step in (0, steps // 4, steps // 2, steps):
                    measured = islice(batches, _MEASURED_BATCHES if step == steps else 1)
                    sizes = np.mean(
                        [gradient_sizes(objective, b, self.placement) for b in measured], 0
                    )
                    sizes = np.mean(self.world.gather(sizes), 0)
                    weights = balanced_weights(weakened, sizes, weights)
                    objective.weights.copy_(torch.tensor(weights))
                if step < steps:
                    self._step(stepper, batches, self.spec.lr * min(1, (step + 1) / steps) / 2)
        for term, weight in zip(terms, weights, strict=True):
            if not weight and "loss" not in self.spec.given:  # as when the body is frozen
                say(f"The recipe drops {term.label}: it reaches no parameter that is trained.")
            elif not weight:
                raise KdcacheError(
                    f"The loss {term.label} cannot be weighed: its gradient, or that of the other "
                    "losses, is zero or not finite. Drop it, or choose other layers."
                )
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
        """With each batch's own statistics, since BatchNorm's running ones lag in a short run."""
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
