"""Many students from one cache, ranked on data that none of them trained on."""

import copy
import inspect
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from kdcache.config import DistillOptions, Location, SweepOptions
from kdcache.disk import is_scratch, write_atomically
from kdcache.errors import KdcacheError
from kdcache.inputs.image.views.draw import parse_augment
from kdcache.inputs.scan import is_held_out
from kdcache.models.placement import Placement
from kdcache.models.runs import is_run, read_run
from kdcache.progress import say
from kdcache.report.spreadsheet import to_csv
from kdcache.store.files import digest
from kdcache.stream.cache import Cache
from kdcache.training.run_folder import METRICS
from kdcache.training.world import World, join_world
from kdcache.workflows.distill import plan_distillation
from kdcache.workflows.evaluate import weak_teacher_note
from kdcache.workflows.fitting import Job, fit
from kdcache.workflows.inputs import cached_images

MARKER, TABLE = "sweep.json", "results.csv"
LABELS_ALONE = ("ce=1",)
# These do not change what a run learns, so a sweep may resume with other values.
_FREE_OPTIONS = {"device", "tensorboard", "local_copy", "overwrite"}


@dataclass(frozen=True)
class Candidate:
    student: Any
    name: str
    losses: tuple[str, ...]
    temperature: float | None


def sweep(
    from_cache: Location,
    student: Any,
    out: Location,
    *,
    data: Any = None,
    val: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Train every combination that is not yet in `out`. `student` is one model or a list."""
    settings = SweepOptions.parse(options)
    folder = Path(out)
    if (
        folder.exists()
        and not (folder / MARKER).exists()
        and not all(is_scratch(p.name) for p in folder.iterdir())
    ):
        raise KdcacheError(
            f"{folder} is not a kdcache sweep and is not empty. Choose another --out."
        )
    placement = Placement.choose(settings.device, settings.precision, training=True)
    with join_world(placement.device) as world:
        cache = Cache.open(from_cache, data, settings.local_copy)
        students = student if isinstance(student, list | tuple) else [student]
        return _Sweep(cache, val, settings, folder, placement, world).run(students)


class _Sweep:
    def __init__(
        self,
        cache: Cache,
        val: Any,
        options: SweepOptions,
        folder: Path,
        placement: Placement,
        world: World,
    ) -> None:
        self.cache, self.val, self.options = cache, val, options
        self.folder, self.placement, self.world = folder, placement, world
        self.has_labels = cache.manifest.data.labelled > 0
        if val is None and not self.has_labels:
            raise KdcacheError(f"{cache} has no labels to rank the students on. Give --val.")

    def run(self, students: Sequence[Any]) -> dict[str, Any]:
        # Each student and mix is planned first, so that a mistake does not wait for its turn.
        candidates = [candidate for student in students for candidate in self._candidates(student)]
        if self.world.is_lead:
            write_atomically(self.folder / MARKER, json.dumps({"cache": str(self.cache)}).encode())
        seeds = self.options.seeds or (self.options.seed,)
        rows = []
        for number, candidate in enumerate(candidates, 1):
            say(
                f"Sweep {number}/{len(candidates)}: {candidate.name} with "
                f"{' '.join(candidate.losses)}"
            )
            runs = [self._trained(candidate, seed) for seed in seeds]
            scores = [
                json.loads((run / METRICS).read_text().splitlines()[-1])[self.metric]
                for run in runs
            ]
            rows.append(
                {
                    "student": candidate.name,
                    "losses": " ".join(candidate.losses),
                    "temperature": candidate.temperature,
                    "score": statistics.mean(scores),
                    "spread": statistics.stdev(scores) if len(scores) > 1 else None,
                    "runs": [str(run) for run in runs],
                }
            )
        return self._rank(rows)

    def _candidates(self, student: Any) -> Iterator[Candidate]:
        mixes = [mix.split() for mix in self.options.mix] or [[]]
        seen = set()
        for specs in (g for mix in mixes for g in _weight_grid([*self.options.loss, *mix])):
            job = self._plan(student, specs, None, self.options.seed)
            self.metric, terms = job.task.metric, job.objective.terms
            steps = range(1, len(terms) + 1) if self.options.one_at_a_time else [len(terms)]
            found = [Candidate(student, job.model.name, LABELS_ALONE, None)] * bool(
                self.has_labels and job.info.classes
            )
            for chosen in (terms[:count] for count in steps):
                if [term.name for term in chosen] == ["ce"]:
                    continue
                softens = any(
                    "temperature" in inspect.signature(t.loss.function).parameters for t in chosen
                )
                temperatures = (
                    (self.options.temperature or (job.task.temperature,)) if softens else (None,)
                )
                found += [
                    Candidate(student, job.model.name, tuple(map(str, chosen)), t)
                    for t in temperatures
                ]
            for candidate in found:
                if (key := (candidate.losses, candidate.temperature)) not in seen:
                    seen.add(key)
                    yield candidate

    def _settings(
        self, losses: Sequence[str], temperature: float | None, seed: int
    ) -> DistillOptions:
        shared = {key: value for key, value in self.options if key in DistillOptions.model_fields}
        names = {str(spec).partition("@")[0].partition("=")[0] for spec in losses}
        own = {k: v for k, v in self.options.loss_options.items() if not losses or k in names}
        own_settings = {
            "loss": losses,
            "temperature": temperature,
            "seed": seed,
            "loss_options": own,
        }
        return DistillOptions(**shared | own_settings | {"holdout": self.val is None})

    def _plan(
        self, student: Any, losses: Sequence[str], temperature: float | None, seed: int
    ) -> Job:
        student = copy.deepcopy(student) if isinstance(student, nn.Module) else student
        settings = self._settings(losses, temperature, seed)
        return plan_distillation(self.cache, student, self.val, settings, self.placement.device)

    def _trained(self, candidate: Candidate, seed: int) -> Path:
        manifest = self.cache.manifest
        settings = self._settings(candidate.losses, candidate.temperature, seed)
        identity = (
            candidate.name,
            settings.model_dump_json(exclude=_FREE_OPTIONS),
            manifest.id,
            self.cache.views,
        )
        held = (
            manifest.columns["samples"].digest,
            self.val if isinstance(self.val, str | Path) else None,
        )
        run = self.folder / f"run-{digest(repr((identity, str(held))).encode())[:10]}-seed{seed}"
        is_done = is_run(run) and read_run(run).finished and not self.options.overwrite
        if not self.world.from_lead(is_done):
            job = self._plan(candidate.student, candidate.losses, candidate.temperature, seed)
            fit(
                self._fair_baseline(job) if candidate.losses == LABELS_ALONE else job,
                run,
                self.placement,
                self.world,
            )
        self.world.barrier()
        return run

    def _fair_baseline(self, job: Job) -> Job:
        """Labels alone get as many steps as the others, and fresh views where the images allow."""
        cache, table = self.cache, self.cache.table
        trained = table.live & (~is_held_out(table.hashes) if self.val is None else True)
        labelled = trained if job.task.is_dense else trained & (table.labels >= 0)
        assert job.options.epochs
        epochs = round(job.options.epochs * np.count_nonzero(trained) / np.count_nonzero(labelled))
        job = replace(job, options=job.options.model_copy(update={"epochs": epochs}))
        if cache.embeds_images:
            return job
        stream = cached_images(cache, labelled).stream(
            job.stream.preprocessing,
            job.options.memory // 2,
            cache.manifest.canvas,
            preset=parse_augment(cache.manifest.augment),
            seed=job.options.seed,
            batch_size=job.stream.batch_size,
            device=job.stream.device,
        )
        return replace(job, stream=stream)

    def _rank(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        alone = {row["student"]: row["score"] for row in rows if row["losses"] == LABELS_ALONE[0]}
        ranking = [
            {
                "rank": rank,
                **row,
                "gain": row["score"] - alone[row["student"]] if row["student"] in alone else None,
            }
            for rank, row in enumerate(sorted(rows, key=lambda row: -row["score"]), 1)
        ]
        if self.world.is_lead:
            named = [
                {self.metric if key == "score" else key: value for key, value in row.items()}
                for row in ranking
            ]
            write_atomically(self.folder / TABLE, to_csv(named))
        recorded = self.cache.manifest.statistics
        teacher = recorded.get("training" if self.val is None else "validation") or {}
        return {
            "metric": self.metric,
            "ranked_on": "a held-out tenth of the cache's images"
            if self.val is None
            else str(self.val),
            "ranking": ranking,
            "csv": str(self.folder / TABLE),
            "notes": weak_teacher_note(teacher.get(self.metric), max(alone.values(), default=None)),
        }


def _weight_grid(specs: Sequence[Any]) -> Iterator[tuple[str, ...]]:
    """kd=0.3,0.7 stands for kd=0.3 and for kd=0.7."""
    choices = []
    for spec in specs:
        if not isinstance(spec, str):
            raise KdcacheError(
                "A sweep takes its losses by name. Give your own as file.py:function."
            )
        name, equals, weights = spec.partition("=")
        choices.append([f"{name}{equals}{weight}" for weight in weights.split(",")])
    return product(*choices)
