"""From a MODEL argument and its weights to a teacher, a student or a run's model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdcache.errors import KdcacheError
from kdcache.models.blueprints import Blueprint, is_named
from kdcache.models.hubs import from_torchvision
from kdcache.models.model import Model
from kdcache.models.onnx_teacher import load_onnx
from kdcache.models.runs import RunInfo, is_run, read_run
from kdcache.models.trained import (
    WeightsFile,
    start_from_file,
    start_from_hub,
    with_foreign_weights,
)
from kdcache.models.weights import load_strictly
from kdcache.specs import ModelKind, Preprocessing

# The channels and size for a built-in. A function, because finding them out means reading the data.
DataShape = Callable[[], tuple[int, tuple[int, int]]]


def load_teacher(
    spec: Any,
    kind: ModelKind,
    classes: int | None,
    shape: DataShape,
    size: tuple[int, int] | None = None,
    weights: str | None = None,
) -> Model:
    """`classes` is the data's count. It sizes only the head of a factory that has no weights."""
    if folder := _run_folder(spec):
        return load_run(folder, weights=Path(weights) if weights else None)[0]
    if _is_onnx(spec):
        if weights:
            raise KdcacheError(f"{spec} holds its own weights. Drop --weights.")
        return load_onnx(Path(spec), kind)
    file = WeightsFile.read(weights) if weights else None
    if file and file.run:
        return _restore(spec, file.run, file)
    if file:
        return with_foreign_weights(_plan(spec, kind, shape, size, True), file, classes, size)
    blueprint = _plan(spec, kind, shape, size, True)
    if blueprint.is_builtin:
        raise KdcacheError(
            f"{spec} is built in, so it has no pretrained weights. Give --weights FILE, or train "
            f"it with 'kdcache train --model {spec}' and give the run folder as --teacher."
        )
    return blueprint.build(classes if blueprint.factory else None, pretrained=True)


def load_student(
    spec: Any,
    kind: ModelKind,
    classes: Sequence[str] | None,
    shape: DataShape,
    size: tuple[int, int] | None = None,
    pretrained: bool = False,
    seed: int = 0,
    weights: str | None = None,
) -> Model:
    """`classes` is None for the model's own head, and empty for no head.

    A run folder gives its architecture, and under `pretrained` its weights too.
    """
    if _is_onnx(spec):
        raise KdcacheError(f"{spec} can teach, but not be trained. Name a PyTorch model instead.")
    file = WeightsFile.read(weights) if weights else None
    run = file.run if file else None
    if folder := _run_folder(spec):
        own = read_run(folder)
        _require_portable(own, folder)
        if pretrained and not file:
            file = replace(WeightsFile.read(_checkpoint(folder, own, "last")), run=own)
        run = run or own
        blueprint = Blueprint.of(own.architecture.name, kind, own.architecture)
    elif run:
        blueprint = Blueprint.of(spec, kind, run.architecture)
    else:
        blueprint = _plan(spec, kind, shape, size, pretrained or bool(file))
    if pretrained and blueprint.is_builtin and not file:
        raise KdcacheError(f"{spec} has no published weights. Drop --pretrained.")
    blueprint = blueprint.but(auxiliary_heads=False, size=size or blueprint.architecture.size)

    if classes is None and run:
        classes = run.classes
    if classes is None and file:
        return replace(with_foreign_weights(blueprint, file, None, size), pretrained=True)
    count = None if classes is None else len(classes)
    model = blueprint.build(count, pretrained and not file, seed)
    if classes is None:
        return replace(model, pretrained=pretrained)
    if file:
        start_from_file(model, blueprint, file, classes)
    elif pretrained and classes and not blueprint.factory:
        start_from_hub(model, blueprint, classes)
    return replace(
        model,
        preprocessing=_for_images(run) if run else model.preprocessing,
        fixed_size=model.fixed_size or run is not None,
        class_names=list(classes) if model.has_head else model.class_names if classes else None,
        pretrained=pretrained or file is not None,
        has_published_head=False,
        reduces_labels=False,
        trained_on=None,
    )


def load_run(
    folder: Path, checkpoint: str = "last", code: Any = None, weights: Path | None = None
) -> tuple[Model, RunInfo]:
    """`code` is the user's --model, for a run that was made from a factory or an object."""
    info = read_run(folder)
    if code is None:
        _require_portable(info, folder)
    file = WeightsFile.read(weights or _checkpoint(folder, info, checkpoint))
    return _restore(info.architecture.name if code is None else code, info, file), info


def choose_preprocessing(
    model: Model,
    size: tuple[int, int],
    scale: tuple[tuple[float, ...], tuple[float, ...]],
    crop_fraction: float | None,
    bgr: bool = False,
) -> Preprocessing:
    """Fit a mean and deviation to the number of channels that the model takes."""
    mean, std = scale
    channels = model.input_channels or len(mean)
    if channels < len(mean):
        mean, std = (sum(mean) / 3,), (sum(std) / 3,)
    repeat = channels // len(mean)
    return Preprocessing(
        size=size,
        mean=mean * repeat,
        std=std * repeat,
        crop_fraction=crop_fraction,
        bgr=bgr and channels == 3,
    )


def _for_images(run: RunInfo) -> Preprocessing | None:
    return run.preprocessing if isinstance(run.preprocessing, Preprocessing) else None


def _run_folder(spec: Any) -> Path | None:
    return Path(spec) if isinstance(spec, str | os.PathLike) and is_run(Path(spec)) else None


def _is_onnx(spec: Any) -> bool:
    is_path = isinstance(spec, str | os.PathLike) and not is_named(os.fspath(spec))
    return is_path and Path(spec).suffix.lower() == ".onnx" and not Path(spec).is_dir()


def _checkpoint(folder: Path, info: RunInfo, which: str) -> Path:
    path = folder / f"{which}.safetensors"
    if not info.finished and which == "last":
        raise KdcacheError(
            f"The run in {folder} is unfinished. Run its command again to finish it."
        )
    if which == "best" and not path.exists():
        raise KdcacheError(f"{folder} has no best checkpoint: it was trained without --val.")
    return path


def _require_portable(info: RunInfo, folder: Path) -> None:
    name = info.architecture.name
    if info.architecture.is_code or not is_named(name):
        raise KdcacheError(
            f"The run in {folder} was made from code ({name}), which kdcache runs only when you "
            f"name it. Pass --model FILE.py:FACTORY; as a teacher or to train it further, give the "
            f"factory with --weights {folder / 'last.safetensors'}."
        )


def _plan(
    spec: Any, kind: ModelKind, shape: DataShape, size: tuple[int, int] | None, trained: bool
) -> Blueprint:
    blueprint = Blueprint.of(spec, kind)
    if blueprint.is_builtin:
        channels, natural = shape()
        return blueprint.but(channels=channels, size=size or natural)
    rescales = trained and blueprint.architecture.name in from_torchvision.RESCALING
    return blueprint.but(size=size, transform_input=rescales)


def _restore(spec: Any, run: RunInfo, file: WeightsFile) -> Model:
    model = Blueprint.of(spec, run.kind, run.architecture).build(run.architecture.classes)
    load_strictly(model.module, file.named_for(model), file.origin)
    return replace(
        model,
        preprocessing=_for_images(run),
        unknown_preprocessing=None,
        fixed_size=True,
        class_names=list(run.classes) or None,
        headless=not run.classes,
        has_head=bool(run.classes),
        trained_on=run.labels if run.classes else None,
    )
