"""Many students from one cache, ranked on data that none of them trained on."""

import copy
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Unpack, cast

from torch import nn

from kdcache.config import DistillOptions, RunOptions, SweepOptions
from kdcache.disk import is_scratch, write_atomically
from kdcache.errors import CollapsedError, KdcacheError, as_path, public, unknown
from kdcache.keywords import SweepKeywords
from kdcache.losses.catalogue import Term
from kdcache.models.placement import Placement
from kdcache.models.runs import is_run, read_run
from kdcache.models.weights import fingerprint
from kdcache.progress import say
from kdcache.report.spreadsheet import to_csv
from kdcache.results import Ranked, SweepResult
from kdcache.specs import Location
from kdcache.store.files import digest
from kdcache.stream.cache import Cache
from kdcache.tasks import get_task
from kdcache.training.fitting import fit
from kdcache.training.job import Job
from kdcache.training.run_folder import COSTS, NEXT, read_metrics, read_spec
from kdcache.training.world import World, join_world
from kdcache.workflows.distill import cached_samples, plan_distillation
from kdcache.workflows.evaluate import weak_teacher_note
from kdcache.workflows.student import Student

MARKER, TABLE = "sweep.json", "results.csv"
LABELS_ALONE = ("ce=1",)


@dataclass(frozen=True)
class Candidate:
    student: Any
    name: str  # its own, among the sweep's students
    losses: tuple[Term | str, ...]
    temperature: float | None


@public
def sweep(
    from_cache: Location,
    student: Any,
    out: Location,
    *,
    data: Any = None,
    val: Any = None,
    **options: Unpack[SweepKeywords],
) -> SweepResult:
    """Train every combination that is not yet in `out`. `student` is one model or a list."""
    settings, folder = SweepOptions.parse(options), Path(as_path(out, "out"))
    if (
        folder.exists()
        and not _is_sweep(folder)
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


def _own_copy(student: Any) -> Any:
    return copy.deepcopy(student) if isinstance(student, nn.Module) else student


def _is_sweep(folder: Path) -> bool:
    """Other tools write a sweep.json too."""
    try:
        return bool(json.loads((folder / MARKER).read_bytes()).keys() == {"cache"})
    except (OSError, ValueError, AttributeError):
        return False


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
        self.task = get_task(options.task or cache.spec.task)
        self._known_costs: dict[str, dict[str, Any]] = {}
        self.has_labels = cache.manifest.data.labelled > 0
        if val is None and not self.has_labels:
            raise KdcacheError(f"{cache} has no labels to rank the students on. Give --val.")

    def run(self, students: Sequence[Any]) -> SweepResult:
        # Each student and mix is planned first, so that a mistake does not wait for its turn.
        candidates: list[Candidate] = []
        for student in students:
            candidates += self._candidates(student, {candidate.name for candidate in candidates})
        names = {
            x.name for candidate in candidates for x in candidate.losses if isinstance(x, Term)
        }
        for name in self.options.loss_options.keys() - names - {"ce"}:
            raise unknown("loss in loss_options", name, sorted(names))
        if not candidates:
            raise KdcacheError(
                "There is nothing to sweep. Give a --student, and a loss on the teacher."
            )
        if self.world.is_lead:
            write_atomically(self.folder / MARKER, json.dumps({"cache": str(self.cache)}).encode())
        rows, collapsed = [], []
        for number, candidate in enumerate(candidates, 1):
            losses = " ".join(map(str, candidate.losses))
            say(f"Sweep {number}/{len(candidates)}: {candidate.name} with {losses}")
            seeds = self.options.seeds or (self.options.seed,)
            try:
                runs = [self._trained(candidate, seed) for seed in seeds]
            except CollapsedError as error:  # a finding, which must not cost the others their turn
                collapsed.append(f"{candidate.name} with {losses} is not ranked. {error}")
                continue
            scores = [self._score(run) for run in runs]
            rows.append(
                {
                    "student": candidate.name,
                    "losses": losses,
                    "temperature": candidate.temperature,
                    "score": statistics.mean(scores),
                    "spread": statistics.stdev(scores) if len(scores) > 1 else None,
                    **self._costs(candidate, runs[0]),
                    "runs": [str(run) for run in runs],
                }
            )
        if not rows:
            raise CollapsedError(collapsed[0])
        result = self._rank(rows)
        result["notes"] += collapsed
        return result

    def _costs(self, candidate: Candidate, run: Path) -> dict[str, Any]:
        """Measured once for each student, and kept, so that a rerun gives the same table."""
        if candidate.name not in self._known_costs:
            costs: dict[str, Any] = {}
            if self.world.is_lead:
                if not (path := run / COSTS).exists():
                    code = (
                        _own_copy(candidate.student) if read_run(run).architecture.is_code else None
                    )
                    student = Student(run, code, RunOptions(device=str(self.placement.device)))
                    costs = {"parameters": student.parameters, "latency_ms": student.latency_ms()}
                    write_atomically(path, json.dumps(costs).encode())
                costs = json.loads(path.read_bytes())
            self._known_costs[candidate.name] = self.world.from_lead(costs)
        return self._known_costs[candidate.name]

    def _score(self, run: Path) -> float:
        last: Any = read_metrics(run, read_spec(run).epochs)[-1]
        if self.task.metric not in last:
            raise KdcacheError("The held-out samples have too few labels to rank on. Give --val.")
        return float(last[self.task.metric])

    def _candidates(self, student: Any, taken: set[str]) -> list[Candidate]:
        mixes = [mix.split() for mix in self.options.mix] or [[]]
        found: dict[tuple[tuple[str, ...], float | None], Candidate] = {}
        for specs in (g for mix in mixes for g in _weight_grid([*self.options.loss, *mix])):
            job = self._plan(student, specs, None, self.options.seed)
            names = (job.model.name + f" #{n}" * (n > 1) for n in range(1, len(taken) + 2))
            name = next(name for name in names if name not in taken)
            if self.has_labels and job.info.classes:
                found[LABELS_ALONE, None] = Candidate(student, name, LABELS_ALONE, None)
            steps = range(1, len(job.terms) + 1) if self.options.one_at_a_time else [len(job.terms)]
            for chosen in (tuple(job.terms[:count]) for count in steps):
                softens = any("temperature" in term.loss.options for term in chosen)
                temperatures = self.options.temperature or (self.task.temperature,)
                for t in (
                    (temperatures if softens else (None,))
                    if [x.name for x in chosen] != ["ce"]
                    else ()
                ):
                    found[tuple(map(str, chosen)), t] = Candidate(student, name, chosen, t)
        return list(found.values())

    def _plan(
        self, student: Any, losses: Sequence[Term | str], temperature: float | None, seed: int
    ) -> Job:
        student = _own_copy(student)
        shared = {k: v for k, v in self.options.chosen.items() if k in DistillOptions.model_fields}
        names = {str(spec).partition("@")[0].partition("=")[0] for spec in losses}
        settings = DistillOptions.parse(
            shared
            | {
                "loss": losses,
                "temperature": temperature,
                "seed": seed,
                "holdout": self.val is None,
            }
            | {"loss_options": {k: v for k, v in self.options.loss_options.items() if k in names}}
        )
        # Every run lies directly in the folder, so one name serves for the paths that it stores.
        return plan_distillation(
            self.cache, student, self.val, settings, self.placement.device, self.folder / NEXT
        )

    def _trained(self, candidate: Candidate, seed: int) -> Path:
        job = self._plan(candidate.student, candidate.losses, candidate.temperature, seed)
        job = self._fair_baseline(job) if candidate.losses == LABELS_ALONE else job
        # Two students of one class or factory are told apart by what they are, not by their name.
        start = fingerprint(job.model.module.state_dict()) + candidate.name
        shares = [term.share for term in job.terms]
        identity = self.world.from_lead(digest(f"{job.spec.identity}{start}{shares}".encode()))
        run = self.folder / f"run-{identity[:10]}-seed{seed}"
        is_done = is_run(run) and read_run(run).finished and not self.options.overwrite
        if not self.world.from_lead(is_done):
            fit(job, run, self.placement, self.world)
        self.world.barrier()
        return run

    def _fair_baseline(self, job: Job) -> Job:
        """Labels alone get as many steps as the others, and fresh views where the samples allow."""
        labelled, renderer = job.stream.included, job.stream.renderer
        epochs = round(job.spec.epochs * len(job.seen["trained"]) / labelled.sum())
        job = replace(job, spec=job.spec.model_copy(update={"epochs": max(epochs, 1)}))
        if self.cache.embedded:
            return job
        settings = (job.spec.batch_size, renderer.device, job.spec.memory // 2, job.spec.seed)
        return replace(
            job, stream=cached_samples(self.cache, labelled).stream(renderer.viewer, *settings)
        )

    def _rank(self, rows: list[dict[str, Any]]) -> SweepResult:
        task = self.task
        alone = {row["student"]: row["score"] for row in rows if row["losses"] == LABELS_ALONE[0]}
        rows = sorted(rows, key=lambda row: task.gain(0, row["score"]))
        ranking = [
            {
                "rank": rank,
                **row,
                "gain": task.gain(row["score"], alone[row["student"]])
                if row["student"] in alone
                else None,
                "best_for_size": _beats_all_cheaper(rows, rank - 1, "parameters"),
                "best_for_latency": _beats_all_cheaper(rows, rank - 1, "latency_ms"),
            }
            for rank, row in enumerate(rows, 1)
        ]
        if self.world.is_lead:
            named = [
                {task.metric if key == "score" else key: value for key, value in row.items()}
                for row in ranking
            ]
            write_atomically(self.folder / TABLE, to_csv(named))
        # The teacher's score on other data, or on augmented views, would be no fair match.
        recorded = self.cache.manifest.statistics.get("validation") or {}
        scored_on = read_spec(Path(rows[0]["runs"][0])).depends_on["the validation data"]
        teacher = recorded.get(task.metric) if recorded.get("listing") == scored_on else None
        best = max(alone.values(), key=lambda score: task.gain(score, 0), default=None)
        return {
            "metric": task.metric,
            "ranked_on": "a held-out tenth of the cache" if self.val is None else str(self.val),
            "ranking": cast(list[Ranked], ranking),
            "csv": str(self.folder / TABLE),
            "notes": weak_teacher_note(task, teacher, best),
        }


def _beats_all_cheaper(ranked: Sequence[dict[str, Any]], place: int, cost: str) -> bool:
    """Whether no other row scores as well for the same cost or less."""
    own = ranked[place]
    ties = (row for row in ranked[place:] if row["score"] == own["score"])
    is_cheapest_of_ties = own[cost] == min(row[cost] for row in ties)
    return is_cheapest_of_ties and all(row[cost] > own[cost] for row in ranked[:place])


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
