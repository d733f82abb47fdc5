"""What several workflows do with data: streams over it, its validation split, its natural shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kdcache.config import BatchOptions
from kdcache.errors import KdcacheError, some
from kdcache.inputs.image.sources.opening import CODE_KINDS, open_held_out
from kdcache.inputs.image.views.draw import parse_augment, plain_canvas
from kdcache.inputs.pool import Decoder, Pool
from kdcache.inputs.scan import Samples, scan
from kdcache.inputs.source import Source
from kdcache.models.classes import match_names, numbered
from kdcache.models.model import Model
from kdcache.specs import Canvas, Preprocessing
from kdcache.stream.cache import Cache
from kdcache.stream.fresh import FreshStream
from kdcache.tasks.base import Task

_USUAL_SIDE = 224


@dataclass(frozen=True)
class Images:
    """A source that has been scanned, and where its classes go among a model's."""

    source: Source
    samples: Samples
    label_map: Sequence[int]

    def stream(
        self,
        preprocessing: Preprocessing,
        memory: int,
        canvas: Canvas | None = None,
        **settings: Any,
    ) -> FreshStream:
        """By default, unaugmented and in order."""
        samples = self.samples
        canvas = canvas or plain_canvas(preprocessing)
        decoder = Decoder(self.source, samples.keys, samples.hashes, samples.sizes, canvas)
        defaults: dict[str, Any] = {"preset": parse_augment("none"), "seed": None}
        return FreshStream(
            pool=Pool(decoder, memory, settings["device"]),
            preprocessing=preprocessing,
            sizes=samples.sizes,
            data_labels=samples.labels,
            label_map=self.label_map,
            **(defaults | settings),
        )


def cached_images(cache: Cache, chosen: np.ndarray[Any, Any]) -> Images:
    """Some of a cache's images, as its source has them. `chosen` is a mask over sample ids."""
    table, manifest = cache.table, cache.manifest
    channels, classes = manifest.canvas.channels, list(manifest.data.classes)
    samples = Samples(table.keys, table.labels, table.hashes, table.sizes, channels, classes, [])
    return Images(cache.source, samples.subset(chosen), manifest.label_map)


def validation_source(val: Any, training: Source | None, task: Task) -> Source | None:
    """What the user named, or else the training data's own labelled validation split."""
    if val is not None:
        return open_held_out(val, task.labels)
    own = training.validation() if training else None
    return own if own and own.listing.classes else None


def validation_images(
    source: Source, task: Task, classes: Sequence[str], skip_unreadable: bool
) -> Images:
    """Labels are matched by name. An embedding is judged on classes that it has never seen."""
    samples = scan(source, skip_unreadable)
    names = samples.classes
    if not names:
        raise KdcacheError(f"{source} has no labels to score against. Give labelled images.")
    are_numbers = names == numbered(len(names)) and (source.kind in CODE_KINDS or task.is_dense)
    if task.name == "embedding" or (
        are_numbers and len(names) <= len(classes) and "0" not in classes
    ):
        return Images(source, samples, range(len(names)))
    matched = match_names(names, classes)
    if strangers := [name for name, match in zip(names, matched, strict=True) if match is None]:
        raise KdcacheError(
            f"{source} has classes that the model lacks: {some(strangers)}. The model's are "
            f"{some(classes)}. Rename or remove them."
        )
    return Images(source, samples, [match or 0 for match in matched])


def natural_size(samples: Samples, task: Task) -> tuple[int, int]:
    """The input size for a model that fits itself to the data."""
    height, width = (int(side) for side in np.median(samples.sizes, axis=0))
    if task.is_dense:
        scale = min(1, 2 * _USUAL_SIDE / min(height, width))
        return round(height * scale), round(width * scale)
    if (samples.sizes == samples.sizes[0]).all() and max(height, width) <= _USUAL_SIDE:
        return height, width
    side = min(height, width, _USUAL_SIDE)
    return side, side


def crop_fraction(
    model: Model, size: tuple[int, int], samples: Samples, task: Task
) -> float | None:
    """The model's usual centre crop, unless the images have no margin to give up."""
    fraction = model.preprocessing.crop_fraction if model.preprocessing else 1.0
    if task.is_dense or fraction is None:
        return None
    has_margin = all(np.array(samples.largest_size) > size)
    return fraction if has_margin else 1.0


def inference_batch_size(
    options: BatchOptions, size: tuple[int, int], device: torch.device, fitting: int = 1024
) -> int:
    """A CPU is fastest while the activations stay in its caches; a GPU needs far more work.

    `fitting` is how many rows the memory budget has room for.
    """
    pixels = 1 << 18 if device.type == "cpu" else 1 << 23
    return options.batch_size or int(np.clip(min(pixels // (size[0] * size[1]), fitting), 2, 1024))


def check_holdout(held: np.ndarray[Any, Any], val: Any) -> None:
    if val is not None:
        raise KdcacheError("--holdout and --val both choose the validation data. Give one of them.")
    if held.all() or not held.any():
        raise KdcacheError(f"{len(held)} images are too few to hold out a tenth. Give --val.")
