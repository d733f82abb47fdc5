"""What the cache should hold once this build is done, given what it holds now."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kdcache.build import embedding
from kdcache.build.panel import Panel
from kdcache.build.request import Request, mismatch
from kdcache.build.teacher import Feature
from kdcache.build.work import BlockWork, find_work
from kdcache.inputs.base import Viewer
from kdcache.inputs.pool import Decoder
from kdcache.progress import say
from kdcache.specs import Place
from kdcache.store.arrays import Array
from kdcache.store.files import digest
from kdcache.store.manifest import (
    LOGITS,
    MAX_BLOCK_SIZE,
    VIEWS,
    ArraySpec,
    DataInfo,
    Extent,
    Manifest,
    Part,
    power_of_two_below,
)
from kdcache.store.spec import CacheSpec
from kdcache.store.table import SampleTable
from kdcache.stream.encodings import make_encoding

_EPOCHS_A_VIEW = 6
_BLOCKS_WANTED, _SMALLEST_BLOCK = 16, 64
_WITNESSES = 4


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    table: SampleTable
    work: Sequence[BlockWork]


def make_plan(
    request: Request, panel: Panel, features: Sequence[Feature], val: Place | None
) -> Plan:
    spec = panel.spec.model_copy(update={"val": val})
    previous, old, samples = request.previous, request.table, request.samples
    viewer = request.task.input.viewer(spec.preprocessing, spec.views)
    block_size = previous.block_size if previous else _block_size(request, viewer)
    table = old.updated(
        samples.keys,
        samples.hashes,
        samples.labels,
        samples.sizes,
        samples.values,
        block_size,
        spec.seed,
    )
    still_live = table.live[: len(old.keys)]
    decoder = Decoder(request.source, table.keys, table.hashes, table.sizes, viewer)
    if previous:
        if not still_live.any():
            places = f"{previous.data.location} in the cache, {request.source} now"
            raise mismatch(
                request.files, f"--data: {places}, with no {request.task.input.name} in common"
            )
        usable = [
            witness for witness in previous.witnesses if table.live[list(witness.samples)].all()
        ]
        viewer.check_witnesses(usable, table.keys, decoder.content)
        added, gone = len(table.keys) - len(old.keys), int((old.live & ~still_live).sum())
        say(f"Continuing {request.files}: {added:,} samples are new and {gone:,} are gone.")
    live = np.flatnonzero(table.live)
    witnessed = live[np.argsort(table.slots[live])[:_WITNESSES]]
    annotations = np.zeros(len(table.keys), np.int64)
    kept = (previous.ready or previous.planned).arrays if previous else {}
    is_asked = spec.embed_images or request.source.is_always_embedded
    embeds = is_asked or viewer.packing or viewer.plane in kept
    if spec.head == "probe" or embeds:
        annotations[live] = request.source.annotation_hashes(
            [table.keys[sample] for sample in live]
        )
    views = _views(request, viewer)
    parts = {"values": Part(dtype="float32", shape=(viewer.width,))}
    wanted = {VIEWS: ArraySpec.plan(VIEWS, "fp32", parts, block_size, shape=(viewer.width,))}
    if spec.logits != "none":
        name = _logits_name(spec, viewer, views, table, annotations)
        wanted[LOGITS] = _logits(name, panel, kept.get(LOGITS), block_size)
    for feature in features:
        asked = (
            spec.feature_encoding
            if feature.name not in kept
            or not previous
            or spec.feature_encoding != previous.spec.feature_encoding
            else None
        )
        wanted[feature.name] = _feature(feature, asked, kept.get(feature.name), block_size)
    if embeds:
        wanted |= embedding.plan_arrays(decoder.decode(live[:1]), viewer, kept, block_size)
    identity = repr(
        ([own.weights for own in spec.teachers], spec.preprocessing, spec.views, spec.seed)
    )
    # A reader must not meet logits that were fitted to other classes, or samples not yet put back.
    is_unusable = previous and (
        (spec.has_fitted_head and previous.spec.classes != spec.classes)
        or (viewer.plane in kept and (still_live & ~old.live).any())
    )
    manifest = Manifest(
        id=previous.id if previous else digest(identity.encode() + table.hashes.tobytes()),
        spec=spec,
        witnesses=viewer.make_witnesses(witnessed, table.sizes[witnessed], decoder.content),
        data=DataInfo(
            **dict(Place.of(request.source.location, request.files)),
            kind=request.source.kind,
            classes=request.classes,
            samples=len(samples),
            labelled=int((samples.labels >= 0).sum()),
            unreadable=samples.unreadable,
            truncated=request.source.truncated,
        ),
        block_size=block_size,
        columns=previous.columns if previous else {},
        planned=Extent(
            views=views,
            blocks=table.blocks(block_size),
            arrays=_merged(request, spec, kept, wanted),
        ),
        ready=previous.ready if previous and not is_unusable else None,
        statistics=previous.statistics if previous else {},
    )
    work = find_work(request.files, manifest, table, annotations, is_new=previous is None)
    growing = [item.block for item in work if item.gains_rows(manifest)]
    return Plan(manifest, table.retiring(growing, block_size), work)


def _views(request: Request, viewer: Viewer) -> int:
    asked, previous = request.options.views, request.previous
    if not viewer.varies:
        if (asked or 1) > 1:
            say("Without augmentation every view is the same, so the cache has one.")
        return 1
    if previous is None:
        return asked or math.ceil(
            request.task.input.default_epochs(len(request.samples)) / _EPOCHS_A_VIEW
        )
    return max(asked or previous.planned.views, previous.ready.views if previous.ready else 1)


def _block_size(request: Request, viewer: Viewer) -> int:
    """Small enough that a crash loses little and two blocks' samples fit in memory."""
    fitting = request.options.memory / 2 / viewer.sample_bytes
    wanted = min(2 * len(request.samples) / _BLOCKS_WANTED, fitting, MAX_BLOCK_SIZE)
    return max(_SMALLEST_BLOCK, viewer.mix_group, power_of_two_below(wanted))


def _logits_name(
    spec: CacheSpec, viewer: Viewer, views: int, table: SampleTable, annotations: Array
) -> str:
    """Each fit of a head gets a new path, so that readers of the old one carry on."""
    if spec.head == "zero-shot":
        return f"{LOGITS}-{digest(repr((spec.classes, spec.prompt)).encode())}"
    if spec.head != "probe":
        return LOGITS
    fitted_to = [
        repr((list(spec.classes), views)).encode(),
        table.labels.tobytes(),
        table.live.tobytes(),
    ]
    fitted_to += [x.tobytes() for x in (table.values, annotations) if x is not None and x.any()]
    return f"{LOGITS}-{digest(b''.join(fitted_to) + b'mixed' * (viewer.mix_group > 1))}"


def _logits(name: str, panel: Panel, stored: ArraySpec | None, block_size: int) -> ArraySpec:
    task, spec = panel.task, panel.spec
    encoding = stored.encoding if stored and not spec.logits else task.logits_encoding(spec.logits)
    if probed := spec.teachers[0].probed:
        feature = panel.feature(probed)
        shape = (len(spec.classes), *(feature.layer.grid if feature.form == "map" else ()))
    else:
        examples = [teacher.example for teacher in panel.teachers]
        shape = tuple(panel.run(examples, [LOGITS])[LOGITS].shape[1:])
    parts = make_encoding(encoding, shape, task.layout.channel_axis).parts()
    return ArraySpec.plan(name, encoding, parts, block_size, shape=shape, layout=task.layout)


def _feature(
    feature: Feature, asked: str | None, stored: ArraySpec | None, block_size: int
) -> ArraySpec:
    layer, is_map = feature.layer, feature.form == "map"
    if stored and asked in (None, stored.encoding.removesuffix("z")):
        encoding = stored.encoding
    else:
        is_picture = is_map and layer.layout.kind not in ("vector", "sequence")
        encoding = asked or ("int8" if is_picture else "fp16")
        if encoding == "int8" and is_map and layer.layout.kind == "tokens":
            encoding = "int8z"
    axis = layer.layout.channel_axis if is_map else -1
    return ArraySpec.plan(
        feature.name,
        encoding,
        make_encoding(encoding, feature.shape, axis).parts(),
        block_size,
        shape=feature.shape,
        layer=feature.prefix + layer.name,
        form=feature.form,
        depth=layer.depth,
        layout=layer.layout,
    )


def _merged(
    request: Request,
    spec: CacheSpec,
    kept: Mapping[str, ArraySpec],
    wanted: Mapping[str, ArraySpec],
) -> dict[str, ArraySpec]:
    arrays = dict(kept)
    for name, new in wanted.items():
        old = kept.get(name)
        if old is None or not old.per_view or (name == LOGITS and spec.has_fitted_head):
            arrays[name] = new
        elif (old.encoding, old.shape) != (new.encoding, new.shape):
            was, now = (f"{array.encoding} {array.shape}" for array in (old, new))
            raise mismatch(request.files, f"{name}: {was} in the cache, {now} now")
    return arrays
