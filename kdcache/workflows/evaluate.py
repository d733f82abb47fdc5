"""A run's scores on held-out data, beside its teacher's."""

from typing import Any

import numpy as np

from kdcache.config import EvaluateOptions, Location
from kdcache.inputs.image.sources.opening import open_held_out
from kdcache.models.weights import load_tensors
from kdcache.store.files import digest
from kdcache.tasks.classification import joined
from kdcache.training.run_folder import TEACHER
from kdcache.training.validation import Validation
from kdcache.training.world import join_world
from kdcache.workflows.inputs import Images, validation_images
from kdcache.workflows.student import Student


def evaluate(run: Location, data: Any, *, model: Any = None, **options: Any) -> dict[str, Any]:
    """Score a run on `data`, or on its validation split if it has one."""
    settings = EvaluateOptions.parse(options)
    student = Student(run, model, settings)
    task, info = student.task, student.info
    images = validation_images(
        open_held_out(data, task.labels), task, info.classes, settings.skip_unreadable
    )
    with join_world(student.placement.device) as world:
        validation = Validation(
            task, student.stream(images), info.classes, student.placement, world
        )
        observations = validation.observe(student.module, student.predict)
    result = {
        "run": str(run),
        "task": task.name,
        "metric": task.metric,
        "samples": len(images.samples),
        **task.score(observations, info.classes),
        "parameters": student.model.parameters,
        "bytes": (student.folder / f"{settings.checkpoint}.safetensors").stat().st_size,
        "latency_ms": student.latency_ms(),
    }
    if info.teacher:
        result["teacher"] = teacher_beside(info.teacher, images, task.metric)
        if task.name == "classification":
            result |= _agreement(student, images, joined(observations)["predicted"])
    if settings.baseline:
        alone = evaluate(settings.baseline, images.source, model=model, device=settings.device)
        result["baseline"] = {key: alone.get(key) for key in ("run", task.metric)}
    result["notes"] = _notes(result, task.metric)
    return result


def teacher_beside(teacher: dict[str, Any], images: Images, metric: str) -> dict[str, Any]:
    """The teacher's score is shown only if it was measured on these very images."""
    recorded = teacher.get("validation") or {}
    same_images = recorded.get("images") == digest(np.sort(images.samples.hashes).tobytes())
    facts = {key: value for key, value in teacher.items() if key != "validation"}
    return facts | ({metric: recorded[metric]} if same_images and metric in recorded else {})


def _agreement(
    student: Student, images: Images, predicted: np.ndarray[Any, Any]
) -> dict[str, float]:
    if not (student.folder / TEACHER).exists():
        return {}
    stored, _ = load_tensors(student.folder / TEACHER)
    _, ours, theirs = np.intersect1d(
        images.samples.hashes, stored["hashes"].numpy(), return_indices=True
    )
    agrees = predicted[ours] == stored["predicted"].numpy()[theirs]
    return {"agreement": 100 * float(agrees.mean())} if len(agrees) else {}


def weak_teacher_note(
    teacher: float | None, alone: float | None, who: str = "the student alone"
) -> list[str]:
    if teacher is None or alone is None or teacher > alone:
        return []
    return [
        f"The teacher ({teacher:.2f}) is no better than {who} ({alone:.2f}), so it has little to "
        "teach. Try a stronger teacher."
    ]


def _notes(result: dict[str, Any], metric: str) -> list[str]:
    teacher = result.get("teacher")
    if teacher is None:
        return []
    if metric not in teacher:
        return ["The teacher was not scored on these images. Give them to build-cache as --val."]
    if "baseline" in result:
        return weak_teacher_note(teacher[metric], result["baseline"][metric])
    return weak_teacher_note(teacher[metric], result.get(metric), "this student")
