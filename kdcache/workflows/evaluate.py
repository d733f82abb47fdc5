"""A run's scores on held-out data, beside its teacher's."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np

from kdcache.config import EvaluateOptions
from kdcache.errors import KdcacheError, public
from kdcache.keywords import EvaluateKeywords
from kdcache.models.runs import read_run
from kdcache.models.weights import load_tensors
from kdcache.results import Evaluation
from kdcache.specs import Location
from kdcache.store.arrays import Array
from kdcache.stream.scanned import Scanned
from kdcache.tasks.common.base import Scores, Task
from kdcache.training.held_out import for_scoring
from kdcache.training.run_folder import TEACHER
from kdcache.training.validation import Validation
from kdcache.training.world import join_world
from kdcache.workflows.exported import open_student
from kdcache.workflows.student import Answering, Student


@public
def evaluate(
    run: Location, data: Any, *, model: Any = None, **options: Unpack[EvaluateKeywords]
) -> Evaluation:
    """Score a run or an ONNX export on `data`, or on its validation split if it has one."""
    settings = EvaluateOptions.parse(options)
    student = open_student(run, model, settings)
    task, info = student.task, student.info
    task.check_extras()
    source = task.input.open_held_out(data, task.labels, student.reading(settings.reading))
    scanned = for_scoring(source, task, student.trained, settings.skip_unreadable)
    scores, answers = _score(student, scanned)
    result: dict[str, Any] = {
        "run": str(run),
        "task": task.name,
        "metric": task.metric,
        "samples": len(scanned.samples),
        "left_out": scanned.left_out,
        **scores,
        "parameters": student.parameters,
        "bytes": student.file.stat().st_size,
        "latency_ms": student.latency_ms(),
    }
    if info.teacher:
        result["teacher"] = _teacher_beside(info.teacher, scanned)
        result |= _agreement(student, scanned, answers)
    if settings.baseline:
        result["baseline"] = _baseline(settings, model, student, scanned)
    notes = _notes(result, task, scanned)
    if not isinstance(student, Student):
        notes.append(
            f"An export does not list the {source.unit} it was trained on: none were left out."
        )
    return cast(Evaluation, result | {"notes": notes})


def _score(student: Answering, scanned: Scanned) -> tuple[Scores, Array | None]:
    task, classes = student.task, student.info.classes
    with join_world(student.placement.device) as world:
        validation = Validation(task, student.stream(scanned), classes, student.placement, world)
        seen = validation.observe(
            student.module,
            student.predict,
            lambda prediction, batch: (task.observe(prediction, batch), task.answers(prediction)),
        )
    observations, answers = zip(*seen, strict=True)
    return task.score(list(observations), classes), None if answers[0] is None else np.concatenate(
        [x.cpu() for x in answers]
    )


def _baseline(
    settings: EvaluateOptions, model: Any, student: Answering, scanned: Scanned
) -> Scores:
    """On the same samples, whatever the baseline itself was trained on."""
    assert settings.baseline
    own = settings.model_copy(update={"checkpoint": "last", "projection": False})
    code = model if read_run(Path(settings.baseline)).architecture.is_code else None
    alone, task = Student(settings.baseline, code, own), student.task
    if alone.task.metric != task.metric:
        raise KdcacheError(
            f"{settings.baseline} is a run of {alone.task.name}, not of {task.name}."
        )
    trained = replace(student.trained, classes=alone.info.classes, label_map=alone.info.label_map)
    same = for_scoring(scanned.source, task, trained, settings.skip_unreadable)
    return {"run": settings.baseline, task.metric: _score(alone, same)[0].get(task.metric)}


def _teacher_beside(teacher: dict[str, Any], scanned: Scanned) -> dict[str, Any]:
    """Its scores are shown only if they were measured on these very samples and labels."""
    recorded = teacher.get("validation") or {}
    facts = {key: value for key, value in teacher.items() if key != "validation"}
    scores = {key: value for key, value in recorded.items() if isinstance(value, float)}
    return facts | (scores if recorded.get("listing") == scanned.digest else {})


def _agreement(student: Answering, scanned: Scanned, answers: Array | None) -> dict[str, float]:
    if answers is None or not (path := student.file.with_name(TEACHER)).exists():
        return {}
    stored, _ = load_tensors(path)
    _, ours, theirs = np.intersect1d(
        scanned.samples.hashes, stored["hashes"].numpy(), return_indices=True
    )
    agrees = answers[ours] == stored["predicted"].numpy()[theirs]
    return {"agreement": 100 * float(agrees.mean())} if len(agrees) else {}


def weak_teacher_note(
    task: Task, teacher: float | None, alone: float | None, who: str = "the student alone"
) -> list[str]:
    if teacher is None or alone is None or task.gain(teacher, alone) > 0:
        return []
    return [
        f"The teacher ({teacher:.2f}) is no better than {who} ({alone:.2f}), so it has little to "
        "teach. Try a stronger teacher."
    ]


def _notes(result: dict[str, Any], task: Task, scanned: Scanned) -> list[str]:
    teacher, metric, unit = result.get("teacher"), task.metric, scanned.source.unit
    notes = [
        f"{scanned.left_out:,} more {unit} were left out: the run was trained on them."
    ] * bool(scanned.left_out)
    if teacher is None:
        return notes
    if metric not in teacher:
        return [
            *notes,
            f"The teacher was not scored on these {unit} and labels. Give them to build-cache as "
            "--val, before distilling.",
        ]
    if "baseline" in result:
        return notes + weak_teacher_note(task, teacher[metric], result["baseline"][metric])
    return notes + weak_teacher_note(task, teacher[metric], result.get(metric), "this student")
