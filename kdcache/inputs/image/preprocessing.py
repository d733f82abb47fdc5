"""The one place where a model's input size, scale and crop are chosen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kdcache.config import FitOptions, InputOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.base import Prepared, Wanted
from kdcache.inputs.image.decoding import to_canvas
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Source
from kdcache.models import hubs
from kdcache.models.loading import choose_preprocessing, load_student, load_teacher
from kdcache.models.model import Model
from kdcache.models.placement import evaluating
from kdcache.specs import Canvas, Preprocessing, Views

Scale = tuple[tuple[float, ...], tuple[float, ...]]
_USUAL_SIDE = 224
_IMAGES_MEASURED = 128
_EXAMPLE_CLASSES, _EXAMPLE_SHAPE = list("0123456789"), (3, (32, 32))


def for_teacher(
    wanted: Wanted,
    classes: int | None,
    weights: str | None,
    options: InputOptions,
    samples: Callable[[], Samples] | None,
    stored: Preprocessing | None,
) -> Prepared:
    def shape() -> tuple[int, tuple[int, int]]:
        if stored:
            return stored.channels, stored.size
        assert samples
        return samples().channels, _natural_size(samples(), wanted)

    size = options.image_size or (stored.size if stored else None)
    model = load_teacher(wanted.spec, wanted.kind, classes, shape, size, weights)
    known = stored or model.preprocessing
    if size is None and model.size_is_known:
        size = known.size if known else model.architecture.size
    scale = options.normalize or ((known.mean, known.std) if known else None)
    if size is None or scale is None:
        needed = ["--image-size N"] * (not size)
        needed += ["--normalize imagenet|none|MEAN/STD"] * (not scale)
        why = model.unknown_preprocessing or (
            "" if model.size_is_known else "its weights are yours"
        )
        raise KdcacheError(
            f"The preprocessing of {model.name} is not known{why and f' ({why})'}, and a guess "
            f"would give wrong targets in silence. Pass {' and '.join(needed)}, as it was trained."
        )
    fraction = stored.crop_fraction if stored else _crop_fraction(model, wanted)
    scale = _for_each_channel(scale, model, size, lambda: shape()[0])
    is_bgr = bool(known and known.bgr)
    return Prepared(model, choose_preprocessing(model, size, scale, fraction, is_bgr))


def for_student(
    wanted: Wanted,
    classes: Sequence[str],
    options: FitOptions,
    teacher: Preprocessing,
    views: Views,
) -> Prepared:
    canvas = views.canvas
    # Enlarging small images serves a pretrained teacher, and would only slow a built-in student.
    shrink = min(1, max(canvas.size[0] / teacher.size[0], canvas.size[1] / teacher.size[1]))
    natural = (round(teacher.size[0] * shrink), round(teacher.size[1] * shrink))
    model = _load(wanted, classes, (canvas.channels, natural), options)
    own = model.preprocessing
    fixed = own.size if own and model.fixed_size else model.architecture.size
    trained = own if own and model.pretrained else None
    order = slice(None, None, -1 if teacher.bgr else 1)  # a new student takes RGB
    scale = (trained.mean, trained.std) if trained else (teacher.mean[order], teacher.std[order])
    size, is_bgr = options.image_size or fixed or teacher.size, bool(trained and trained.bgr)
    scale = _for_each_channel(options.normalize or scale, model, size, lambda: canvas.channels)
    return Prepared(model, choose_preprocessing(model, size, scale, teacher.crop_fraction, is_bgr))


def for_learner(wanted: Wanted, options: FitOptions, source: Source, samples: Samples) -> Prepared:
    natural = _natural_size(samples, wanted)
    model = _load(wanted, samples.classes, (samples.channels, natural), options)
    known = model.preprocessing
    keeps_size = model.fixed_size or (model.pretrained and not _is_placed(wanted))
    size = options.image_size or (known.size if known and keeps_size else natural)
    scale = options.normalize or ((known.mean, known.std) if known else _measured(source, samples))
    scale = _for_each_channel(scale, model, size, lambda: samples.channels)
    fraction, is_bgr = _crop_fraction(model, wanted), bool(known and known.bgr)
    return Prepared(
        model, fitted(choose_preprocessing(model, size, scale, fraction, is_bgr), samples)
    )


def for_specimen(wanted: Wanted, weights: str | None, options: InputOptions) -> Prepared:
    spec, size = wanted.spec, options.image_size
    if weights:
        model = load_teacher(spec, wanted.kind, None, lambda: _EXAMPLE_SHAPE, size, weights)
    else:  # untrained, so that nothing is downloaded
        classes = None if hubs.is_hub_name(str(spec)) else _EXAMPLE_CLASSES
        model = load_student(spec, wanted.kind, classes, lambda: _EXAMPLE_SHAPE, size)
    known = model.preprocessing
    size = size or (known.size if known else model.architecture.size) or (_USUAL_SIDE, _USUAL_SIDE)
    scale = options.normalize or ((0.0,) * 3, (1.0,) * 3)
    return Prepared(model, choose_preprocessing(model, size, scale, None))


def customised(preprocessing: Preprocessing, options: Mapping[str, Any]) -> Preprocessing:
    teacher = preprocessing
    is_own = options["mean"] is not None or options["std"] is not None
    order = slice(None, None, -1 if teacher.bgr and is_own else 1)  # a user's own values are RGB
    try:
        means, stds = (
            default[order] if own is None else tuple(np.asarray(own, float).ravel().tolist())
            for own, default in ((options["mean"], teacher.mean), (options["std"], teacher.std))
        )
    except (TypeError, ValueError):
        means = stds = ()
    if {len(means), len(stds)} - {1, 3} or not (min(stds) > 0 and np.isfinite(means + stds).all()):
        raise KdcacheError("mean and std need one number or three, and std must be above 0.")
    channels = max(len(means), len(stds), teacher.channels)
    return Preprocessing(
        size=InputOptions.parse({"image_size": options["image_size"]}).image_size or teacher.size,
        mean=means * (channels // len(means)),
        std=stds * (channels // len(stds)),
        crop_fraction=teacher.crop_fraction,
        bgr=teacher.bgr and not is_own,
    )


def _load(
    wanted: Wanted, classes: Sequence[str], shape: tuple[int, tuple[int, int]], options: FitOptions
) -> Model:
    start = (options.pretrained, options.seed, options.weights)
    model = load_student(
        wanted.spec, wanted.kind, classes, lambda: shape, options.image_size, *start
    )
    if model.pretrained and model.unknown_preprocessing and not options.normalize:
        raise KdcacheError(
            f"The preprocessing of {model.name} is not known ({model.unknown_preprocessing}). Pass "
            "--image-size N and --normalize MEAN/STD, as it was trained."
        )
    return model


def _for_each_channel(
    scale: Scale, model: Model, size: tuple[int, int], channels: Callable[[], int]
) -> Scale:
    """One value serves every channel, and must not make a colour model's input grey."""
    is_open = len(scale[0]) == 1 and not model.input_channels and channels() == 3
    return (scale[0] * 3, scale[1] * 3) if is_open and _takes_colour(model, size) else scale


def _takes_colour(model: Model, size: tuple[int, int]) -> bool:
    like = next(model.module.parameters(), torch.zeros(()))
    try:
        with evaluating(model.module):
            model.module(like.new_zeros(2, 3, *size))
    except Exception:  # the model's code can raise anything
        return False
    return True


def _is_placed(wanted: Wanted) -> bool:
    """Labels that have a place in the image need all of it."""
    return wanted.labels in ("masks", "boxes")


def _natural_size(samples: Samples, wanted: Wanted) -> tuple[int, int]:
    """The input size for a model that fits itself to the data."""
    height, width = (int(side) for side in np.median(samples.sizes, axis=0))
    if _is_placed(wanted):
        scale = min(1, 2 * _USUAL_SIDE / min(height, width))
        return round(height * scale), round(width * scale)
    if (samples.sizes == samples.sizes[0]).all() and max(height, width) <= _USUAL_SIDE:
        return height, width
    side = min(height, width, _USUAL_SIDE)
    return side, side


def _crop_fraction(model: Model, wanted: Wanted) -> float | None:
    if _is_placed(wanted):
        return None
    return model.preprocessing.crop_fraction if model.preprocessing else 1.0


def fitted(preprocessing: Preprocessing, samples: Samples) -> Preprocessing:
    """Without the model's usual centre crop, if the images have no margin to give up."""
    has_margin = all(np.array(samples.largest_size) > preprocessing.size)
    if has_margin or preprocessing.crop_fraction is None:
        return preprocessing
    return preprocessing.model_copy(update={"crop_fraction": 1.0})


def _measured(source: Source, samples: Samples) -> Scale:
    """Each channel's mean and deviation, over images from all through the data."""
    side = min(max(samples.largest_size), 64)
    canvas = Canvas(size=(side, side), channels=samples.channels, crop_fraction=None)
    chosen = np.unique(np.linspace(0, len(samples) - 1, _IMAGES_MEASURED).astype(int))
    contents = (source.read(samples.keys[sample]) for sample in chosen)
    pixels = np.stack([to_canvas(c, canvas, source.reading.pixel_range) for c in contents])
    values = pixels.reshape(-1, samples.channels) / 255
    mean, std = values.mean(0).round(3), values.std(0).round(3).clip(0.05)
    return tuple(mean.tolist()), tuple(std.tolist())
