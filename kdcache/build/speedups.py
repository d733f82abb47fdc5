"""Faster ways to run the teachers on a CPU. A trial chooses them once, and the cache keeps that."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kdcache import losses
from kdcache.build.panel import Panel
from kdcache.build.plan import Plan
from kdcache.build.request import Request
from kdcache.build.work import from_teacher, is_fitted, teacher_rows
from kdcache.errors import KdcacheError
from kdcache.inputs.pool import Decoder
from kdcache.models.placement import has_fast_bf16
from kdcache.progress import say
from kdcache.specs import Speedup
from kdcache.store.manifest import LOGITS
from kdcache.stream.base import with_partners

MOST_KL = 1e-3
# Mean shares of a row's norm. The first is half of what `verify` allows, the second is fp16's step.
_ROUGH, _FINE = 0.025, 1e-3
# The share of the time that each may save, in the order in which they are tried.
_HOPED: dict[Speedup, float] = {"bf16": 0.5, "late-bf16": 0.35, "fold": 0.08, "compile": 0.2}
_LEAST_GAIN = 0.03
_TRIAL_ROWS = 20
_SHORTEST_JOB_SECONDS, _COMPILING_SECONDS = 5.0, 120.0


def with_speedups(request: Request, panel: Panel, plan: Plan, batch_size: int) -> Panel:
    """With those that the plan has stored, as far as they apply here."""
    job = _Job(request, panel, plan, batch_size)
    return job.sped_up([way for way in plan.manifest.spec.speedups if job.allows(way)])


def choose_speedups(
    request: Request, panel: Panel, plan: Plan, batch_size: int, ranks: int
) -> tuple[Panel, Plan]:
    job, previous = _Job(request, panel, plan, batch_size), request.previous
    rows = teacher_rows(plan.manifest, plan.table, plan.work) / ranks
    if previous is None:
        ways, panel = job.fastest(rows)
    else:
        ways = list(previous.spec.speedups)
        usable = [way for way in ways if rows and job.allows(way)]
        # A new array may be more sensitive than the old ones, and the compiler may be gone.
        if "compile" in usable or plan.manifest.planned.arrays != previous.planned.arrays:
            kept, panel = job.still_close(usable)
            ways = [way for way in ways if way in kept or way not in usable]
        else:
            panel = job.sped_up(usable)
    spec = plan.manifest.spec.model_copy(update={"speedups": tuple(ways)})
    return panel, replace(plan, manifest=plan.manifest.model_copy(update={"spec": spec}))


@dataclass(frozen=True)
class _Outcome:
    outputs: dict[str, Tensor]
    row_seconds: float


@dataclass(frozen=True)
class _Job:
    request: Request
    panel: Panel
    plan: Plan
    batch_size: int

    @cached_property
    def _names(self) -> list[str]:
        manifest = self.plan.manifest
        names = from_teacher(manifest, list(manifest.planned.arrays))
        return [name for name in names if not is_fitted(manifest, name)]

    @cached_property
    def _usual_batch(self) -> int:
        """A block is cut into batches of equal size."""
        block = min(self.plan.manifest.block_size, self.plan.manifest.data.samples)
        return math.ceil(block / math.ceil(block / self.batch_size))

    @property
    def _trial_batches(self) -> int:
        return max(3, math.ceil(_TRIAL_ROWS / self._usual_batch))

    def allows(self, way: Speedup) -> bool:
        manifest, device = self.plan.manifest, self.panel.device
        arrays = [manifest.planned.arrays[name] for name in self._names]
        is_exact = "fp32" in (manifest.spec.logits, *(array.encoding for array in arrays))
        if device.type != "cpu" or manifest.spec.precision != "auto" or is_exact:
            return False
        if way in ("bf16", "late-bf16"):
            return has_fast_bf16(device)
        if way == "fold":
            return any(teacher.has_batch_norm for teacher in self.panel.teachers)
        has_one_shape = self.panel.teachers[0].example.is_floating_point()  # texts vary in length
        return has_one_shape and all(array.form != "distribution" for array in arrays)

    def sped_up(self, ways: Sequence[Speedup]) -> Panel:
        return self.panel.sped_up(ways, self._names, self._usual_batch) if ways else self.panel

    def fastest(self, rows: float) -> tuple[list[Speedup], Panel]:
        """Each way is tried only if it could win back its trial over so many rows."""
        ways: list[Speedup] = []
        best, trial_rows = self.panel, self._trial_batches * self._usual_batch
        if rows * sum(x.latency_ms for x in best.spec.teachers) / 1000 < _SHORTEST_JOB_SECONDS:
            return ways, best
        for way in filter(self.allows, _HOPED):
            saved = _HOPED[way] * rows
            if saved < 2 * trial_rows or (way == "late-bf16" and "bf16" in ways):
                continue
            if not ways:
                row_seconds = self._exact.row_seconds
            if way == "compile":
                if self.request.options.dry_run or saved * row_seconds < _COMPILING_SECONDS:
                    continue
                say("Trying torch.compile on the teacher, which can take a few minutes.")
            tried = self._attempt([*ways, way])
            if tried and tried[1] < (1 - _LEAST_GAIN) * row_seconds:
                ways, (best, row_seconds) = [*ways, way], tried
        if ways:
            gain = self._exact.row_seconds / row_seconds
            say(f"The teacher runs {gain:.1f} times as fast with: {', '.join(ways)}.")
        return ways, best

    def still_close(self, ways: Sequence[Speedup]) -> tuple[list[Speedup], Panel]:
        """Those of `ways` that still work."""
        kept: list[Speedup] = []
        panel = self.panel
        for way in ways:
            if tried := self._attempt([*kept, way]):
                kept, panel = [*kept, way], tried[0]
        return kept, panel

    def _attempt(self, ways: Sequence[Speedup]) -> tuple[Panel, float] | None:
        """The teachers and their seconds a row, unless they fail or stray."""
        exact = self._exact.outputs
        try:
            outcome = self._run(panel := self.sped_up(ways))
        except KdcacheError:
            return None
        is_close = all(self._is_close(name, outcome.outputs[name], exact[name]) for name in exact)
        return (panel, outcome.row_seconds) if is_close else None

    def _is_close(self, name: str, fast: Tensor, exact: Tensor) -> bool:
        spec, activation = self.panel.spec, self.panel.task.activation
        if name == LOGITS:
            divergences: dict[str | None, Callable[[Tensor, Tensor, float], Tensor]] = {
                "softmax": losses.kd,
                "sigmoid": losses.sigmoid_kd,
            }
            is_fine = activation is None
            if not is_fine and not divergences[activation](fast, exact, 1.0) <= MOST_KL:
                return False
        elif any(name == own.probed for own in spec.teachers):
            # A probe is fitted to the very features that are stored, and reads how they vary.
            # Quantities and a zero-shot head's scaled cosines need more digits.
            is_fine = spec.head != "probe" or activation is None or spec.feature_encoding == "fp16"
            if not is_fine:
                fast, exact = fast - exact.mean(0), exact - exact.mean(0)
        else:
            is_fine = spec.feature_encoding == "fp16"
        gaps, norms = (x.flatten(1).norm(dim=1) for x in (fast - exact, exact))
        shares = (gaps / norms).where(gaps != 0, 0)
        return bool(shares.mean() <= (_FINE if is_fine else _ROUGH))

    @cached_property
    def _exact(self) -> _Outcome:
        return self._run(self.panel)

    def _run(self, panel: Panel) -> _Outcome:
        """The best batch is timed, since the first warms up and any may be disturbed."""
        pieces, seconds = [], []
        for inputs in self._batches:
            started = time.perf_counter()
            pieces.append(panel.run(inputs, self._names))
            seconds.append(time.perf_counter() - started)
        outputs = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        return _Outcome(outputs, min(seconds) / self._usual_batch)

    @cached_property
    def _batches(self) -> list[list[Tensor]]:
        """Views like the cache's own, each as every teacher takes it."""
        spec, table, rng = self.panel.spec, self.plan.table, np.random.default_rng(0)
        kind, batches = self.panel.task.input, []
        viewers = [kind.viewer(own.preprocessing, spec.views) for own in spec.teachers]
        decoder = Decoder(self.request.source, table.keys, table.hashes, table.sizes, viewers[0])
        for _ in range(self._trial_batches):
            own = rng.choice(np.flatnonzero(table.live), self._usual_batch, replace=False)
            parameters = viewers[0].draw(rng, table.sizes[own])
            partners = own[np.arange(len(own)) + viewers[0].mixing(parameters)[0]]
            decoded = decoder.decode(with_partners(own, partners))
            planes = {name: torch.from_numpy(values) for name, values in decoded.items()}
            pairs = zip(viewers, self.panel.teachers, strict=True)
            batches.append([v.render(planes, parameters, teacher.layout) for v, teacher in pairs])
        return batches
