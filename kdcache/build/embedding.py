"""Whether a cache holds its own samples, and in what form."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kdcache.build.request import Request
from kdcache.inputs.base import PACKED, Viewer
from kdcache.inputs.pool import room_for_samples
from kdcache.progress import say
from kdcache.specs import AnyPreprocessing
from kdcache.store.arrays import Array
from kdcache.store.manifest import ArraySpec, Part

# While most samples fit in memory, decoding the rest costs little more than unpacking them all.
_TOO_MANY = 1.5


def choose_views(
    request: Request, augment: str, models: Sequence[AnyPreprocessing], device: torch.device
) -> Any:
    """A lossy form is chosen at the first build or never, since the teacher has to see it."""
    if request.previous:
        return request.previous.spec.views
    kind, options, source = request.task.input, request.options, request.source
    views = kind.views(augment, models, request.samples)
    if options.embed_images:
        return kind.packed(views, source, request.samples)
    needed = len(request.samples) * kind.viewer(models[0], views).sample_bytes
    room = room_for_samples(device, options.memory // 2)
    if needed <= _TOO_MANY * room or source.is_always_embedded:
        return views
    # Unasked, the cache must stay true to its data, whose masks and boxes are read afresh.
    if "embed_images" not in options.model_fields_set and not request.task.labels_are_placed:
        views = kind.packed(views, source, request.samples)
    advice = "Each epoch will decode the others again; --embed-images avoids that."
    if kind.viewer(models[0], views).packing:
        advice = "So the cache will hold compressed copies; --no-embed-images leaves them out."
    say(f"Only {room / needed:.0%} of the {kind.noun} fit in memory once decoded. {advice}")
    return views


def as_stored[T](planes: Mapping[str, T], viewer: Viewer) -> dict[str, T]:
    stored = dict(planes)
    if viewer.packing:
        stored[viewer.plane] = stored.pop(PACKED)
    return stored


def plan_arrays(
    example: Mapping[str, Array], viewer: Viewer, kept: Mapping[str, ArraySpec], block_size: int
) -> dict[str, ArraySpec]:
    """From a decoded sample. Annotations can outgrow their rows, and then move to a new path."""
    arrays = {}
    for name, values in as_stored(example, viewer).items():
        shape, before = example[name].shape[1:], kept.get(name)
        if before and before.shape == shape:
            arrays[name] = before
            continue
        arrays[name] = ArraySpec.plan(
            f"{name}-{shape[0]}" if before else name,
            (name == viewer.plane and viewer.packing) or "raw",
            {"values": Part(dtype=values.dtype.name, shape=values.shape[1:])},
            block_size,
            shape=shape,
            per_view=False,
        )
    return arrays
