"""From a MODEL argument to a model."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kdcache import usercode
from kdcache.errors import KdcacheError, unknown
from kdcache.models import builtins, hubs
from kdcache.models.model import Architecture, Model
from kdcache.models.runs import RunInfo, is_run, read_run
from kdcache.models.weights import assign, load_tensors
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
    """`classes` is the data's count. It goes only to built-ins and factories."""
    if folder := _run_folder(spec):
        return load_run(folder, weights=Path(weights) if weights else None)[0]
    tensors, notes = load_tensors(Path(weights)) if weights else (None, {})
    if "architecture" in notes:  # saved by kdcache, so it says how it was built
        assert tensors
        return _restore(RunInfo.model_validate(notes), tensors, weights, spec)
    if isinstance(spec, str) and builtins.is_builtin(spec) and not weights:
        raise KdcacheError(
            f"{spec} is built in, so it has no pretrained weights. Give --weights FILE, or train "
            f"it with 'kdcache train --model {spec}' and give the run folder as --teacher."
        )
    if _is_hub_name(spec) or (tensors and isinstance(spec, str) and builtins.is_builtin(spec)):
        # The last vector of a classifier's weights is its head's bias.
        heads = [v for k, v in (tensors or {}).items() if k.endswith("bias") and _is_head(k)]
        classes = len(heads[-1]) if heads else None
    model = _build(spec, _wanted(spec, classes, shape, size), kind, pretrained=not weights, seed=0)
    if tensors is not None:
        assign(model.module, tensors, weights)
    return model


def load_student(
    spec: Any,
    kind: ModelKind,
    classes: int | None,
    shape: DataShape,
    size: tuple[int, int] | None = None,
    pretrained: bool = False,
    seed: int = 0,
) -> Model:
    """A run folder gives its architecture, and under `pretrained` its weights too."""
    if folder := _run_folder(spec):
        if pretrained:
            return load_run(folder)[0]
        info = read_run(folder)
        _require_portable(info, folder)
        wanted = info.architecture.model_copy(update={"classes": classes})
        model = _build(wanted.name, wanted, kind, pretrained=False, seed=seed)
        model.preprocessing, model.fixed_size = info.preprocessing, True
        return model
    if pretrained and isinstance(spec, str) and builtins.is_builtin(spec):
        raise KdcacheError(f"{spec} has no published weights. Drop --pretrained.")
    return _build(spec, _wanted(spec, classes, shape, size), kind, pretrained, seed)


def load_run(
    folder: Path, checkpoint: str = "last", code: Any = None, weights: Path | None = None
) -> tuple[Model, RunInfo]:
    """`code` is the user's --model, for a run that was made from a factory or an object."""
    info = read_run(folder)
    if code is None:
        _require_portable(info, folder)
    weights = weights or folder / f"{checkpoint}.safetensors"
    if not info.finished and checkpoint == "last":
        raise KdcacheError(
            f"The run in {folder} is unfinished. Run its command again to finish it."
        )
    if checkpoint == "best" and not weights.exists():
        raise KdcacheError(f"{folder} has no best checkpoint: it was trained without --val.")
    spec = info.architecture.name if code is None else code
    return _restore(info, load_tensors(weights)[0], weights, spec), info


def _restore(info: RunInfo, tensors: dict[str, Any], origin: object, spec: Any) -> Model:
    model = _build(spec, info.architecture, info.kind, pretrained=False, seed=0)
    assign(model.module, tensors, origin)
    model.preprocessing, model.fixed_size = info.preprocessing, True
    model.class_names, model.headless = list(info.classes) or None, not info.classes
    return model


def _require_portable(info: RunInfo, folder: Path) -> None:
    name = info.architecture.name
    if info.architecture.is_code or not (builtins.is_builtin(name) or _is_hub_name(name)):
        raise KdcacheError(
            f"The run in {folder} was made from code ({name}), which kdcache runs only when you "
            f"name it. Pass --model FILE.py:FACTORY; as a teacher, give the factory with --weights "
            f"{folder / 'last.safetensors'}."
        )


def _run_folder(spec: Any) -> Path | None:
    return Path(spec) if isinstance(spec, str | os.PathLike) and is_run(Path(spec)) else None


def _is_hub_name(spec: Any) -> bool:
    return isinstance(spec, str) and ":" in spec and spec.partition(":")[0] in hubs.HUBS


def _is_head(key: str) -> bool:
    return key.partition(".")[0] in ("head", "heads", "fc", "classifier")


def _wanted(
    spec: Any, classes: int | None, shape: DataShape, size: tuple[int, int] | None
) -> Architecture:
    if isinstance(spec, str) and builtins.is_builtin(spec):
        channels, natural = shape()
        return Architecture(name=spec, classes=classes, channels=channels, size=size or natural)
    return Architecture(name=str(spec)[:200], classes=classes, size=size)


def _build(spec: Any, wanted: Architecture, kind: ModelKind, pretrained: bool, seed: int) -> Model:
    # Seeded, so that a rerun builds the same model; forked, so that the caller's stream is kept.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if isinstance(spec, str) and builtins.is_builtin(spec):
            if kind in ("segmenter", "detector"):
                raise KdcacheError(f"{spec} is a classifier. For {kind}, see docs/tasks.md.")
            assert wanted.size
            module = builtins.build(spec, wanted.classes or 0, wanted.channels, wanted.size)
            return Model(module, wanted, headless=not wanted.classes, fixed_size=True)
        if _is_hub_name(spec):
            return hubs.load(wanted.model_copy(update={"name": spec}), kind, pretrained)
        name, module = _from_code(spec, wanted.classes)
    return hubs.describe(module, wanted.model_copy(update={"name": name, "is_code": True}))


def _from_code(spec: Any, classes: int | None) -> tuple[str, nn.Module]:
    if isinstance(spec, nn.Module):
        return f"{type(spec).__name__} object", spec
    if callable(spec):
        name, factory = getattr(spec, "__name__", "factory"), spec
    elif usercode.names_code(name := os.fspath(spec)):
        factory = usercode.load_function(name)
    else:
        raise unknown(
            "model",
            name,
            builtins.EXAMPLES,
            "Or give timm:NAME, torchvision:NAME, hf:REPO, file.py:factory or a run folder.",
        )
    takes_classes = classes and "num_classes" in inspect.signature(factory).parameters
    module = usercode.call(factory, name, **({"num_classes": classes} if takes_classes else {}))
    if not isinstance(module, nn.Module):
        raise KdcacheError(f"{name} returned a {type(module).__name__}, not a torch.nn.Module.")
    return name, module


def choose_preprocessing(
    model: Model,
    size: tuple[int, int],
    scale: tuple[tuple[float, ...], tuple[float, ...]],
    crop_fraction: float | None,
) -> Preprocessing:
    """Fit a mean and deviation to the number of channels that the model takes."""
    mean, std = scale
    channels = model.input_channels or len(mean)
    if channels < len(mean):
        mean, std = (sum(mean) / 3,), (sum(std) / 3,)
    repeat = channels // len(mean)
    return Preprocessing(
        size=size, mean=mean * repeat, std=std * repeat, crop_fraction=crop_fraction
    )
