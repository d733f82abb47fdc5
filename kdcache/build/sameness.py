"""Refusing a build whose rows would not mean what the cache's do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdcache.build.request import Request, mismatch
from kdcache.build.teacher import Teacher
from kdcache.store.manifest import LOGITS
from kdcache.store.spec import CacheSpec

_RESPONSE_TOLERANCE = 0.03  # of the largest value; other devices round differently


def _refuse_changes(request: Request, compared: dict[str, tuple[Any, Any]]) -> None:
    if changes := [
        f"{name}: {a} in the cache, {b} now" for name, (a, b) in compared.items() if a != b
    ]:
        raise mismatch(request.files, "; ".join(changes))


def check_same_teachers(request: Request, teachers: Sequence[Teacher], augment: str) -> None:
    assert request.previous
    before, options = request.previous.spec, request.options
    compared: dict[str, tuple[Any, Any]] = {
        "--augment": (before.views.augment, augment),
        "--seed": (before.seed, options.seed),
        "--head": (before.head, request.head),
        "--pixel-range": (before.reading.pixel_range or options.pixel_range, options.pixel_range),
    }
    if LOGITS in request.previous.planned.arrays and options.logits == "none":
        compared["--logits"] = (request.previous.planned.arrays[LOGITS].encoding, "none")
    for old, new in zip(before.teachers, teachers, strict=True):
        compared[f"{new.prefix}the teacher's weights"] = (old.weights, new.weights)
        for name, value in old.preprocessing.as_options.items():
            compared[f"{new.prefix}{name}"] = (value, new.preprocessing.as_options[name])
    _refuse_changes(request, compared)
    for old, new in zip(before.teachers, teachers, strict=True):
        tolerance = _RESPONSE_TOLERANCE * np.abs(old.response).max()
        if len(old.response) != len(new.response) or not np.allclose(
            old.response, new.response, 0, tolerance
        ):
            was, now = (np.round(values[:3], 3).tolist() for values in (old.response, new.response))
            raise mismatch(
                request.files, f"the teacher's code: a fixed input gave {was}, and gives {now} now"
            )


def check_same_logits(request: Request, spec: CacheSpec) -> None:
    assert request.previous
    for old, new in zip(request.previous.spec.teachers, spec.teachers, strict=True):
        compared: dict[str, tuple[Any, Any]] = {
            "the layer that the head reads": (old.probed, new.probed)
        }
        if old.logits and new.logits:
            compared["--teacher-output"] = (
                old.logits.output or new.logits.output,
                new.logits.output,
            )
            compared["--teacher-gives"] = (old.logits.gives or "logits", new.logits.gives)
            compared["the teacher's classes that are stored"] = (old.logits.order, new.logits.order)
        _refuse_changes(request, compared)
