"""What the cache should hold once this build is done, given what it holds now."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kdcache.build import labels
from kdcache.build.teacher import Feature, Teacher
from kdcache.config import BuildOptions, read_text
from kdcache.errors import KdcacheError
from kdcache.inputs.image.views.draw import choose_canvas, parse_augment
from kdcache.inputs.image.views.parameters import MIX_GROUP
from kdcache.inputs.image.views.render import RENDERER_VERSION
from kdcache.inputs.image.witness import check_renderer, make_witnesses
from kdcache.inputs.pool import Decoder
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Source
from kdcache.models.classes import numbered
from kdcache.progress import say
from kdcache.specs import PIXELS, Canvas
from kdcache.store.files import Files, LocalFiles, digest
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
from kdcache.store.table import SampleTable
from kdcache.stream.encodings import make_encoding
from kdcache.workflows import inputs

DEFAULT_VIEWS = 8
_BLOCKS_WANTED = 16
_RESPONSE_TOLERANCE = 0.03  # of the largest value; other devices round differently


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    table: SampleTable

    def decoder(self, source: Source) -> Decoder:
        table = self.table
        return Decoder(source, table.keys, table.hashes, table.sizes, self.manifest.canvas)


def inherit(options: BuildOptions, previous: Manifest | None) -> BuildOptions:
    """Options that this call leaves out keep the values that the cache was built with."""
    if previous is None:
        return options
    stored = {key: getattr(previous, key) for key in ("task", "augment", "seed", "head", "recipe")}
    return options.model_copy(
        update={k: v for k, v in stored.items() if k not in options.model_fields_set}
    )


class Planner:
    """Checks the request against the teacher first, since scanning the data can take long."""

    def __init__(
        self,
        files: Files,
        teacher: Teacher,
        source: Source,
        options: BuildOptions,
        previous: Manifest | None,
    ) -> None:
        self.files, self.teacher, self.source = files, teacher, source
        self.options, self.previous, self.task = options, previous, teacher.task
        self.augment = options.augment or source.default_augment
        self.task.check_augment(self.augment)
        self.head = options.head or "teacher"
        self.data_classes = [] if options.ignore_labels else source.listing.classes
        self.classes, self.stores_logits, is_classifier = self._choose_classes()
        self.embedding = teacher.layers.embedding(is_classifier)
        self.features = [teacher.feature(spec) for spec in options.feature]
        recipe = options.recipe or (None if options.feature else self.task.recipe)
        if recipe:
            self.features += teacher.recipe_features(recipe, self.embedding)
        if self.head == "probe" or self.task.name == "embedding":
            self.features.append(Feature(self.embedding, "pooled"))
        if not self.stores_logits and not self.features:
            raise KdcacheError(
                f"There is nothing to cache: no logits from {teacher.model.name} and no --feature. "
                "Pass --head probe to fit logits for your labels, or --task embedding."
            )
        if options.logits != "none":
            make_encoding(options.logits or "fp16", (1,), -1)  # refuses an unknown name
        self.info = teacher.describe()
        if previous:
            self._check_same_recipe(previous)

    def _choose_classes(self) -> tuple[labels.Classes, bool, bool]:
        """The classes, whether logits are stored, and whether the teacher's output is logits."""
        teacher, data, count = self.teacher, self.data_classes, self.teacher.logit_count
        names = self._teacher_names()
        if self.head != "teacher" and (self.task.is_dense or len(data) < 2):
            raise KdcacheError(
                f"--head {self.head} needs images labelled with two or more classes."
            )
        if self.head == "probe":
            return labels.own_classes(data), True, bool(names) or count == len(data)
        if not count and self.task.is_dense:
            raise KdcacheError(
                f"{teacher.model.name} gives no {self.task.name} logits. Check --task."
            )
        matched = labels.match_teacher(
            data, names, count, labels.numbers_are_meant(self.source.kind)
        )
        is_embedding = self.task.name == "embedding"
        if is_embedding and not self.options.logits and (isinstance(matched, list) or not data):
            say("Caching embeddings without logits: the teacher has none for these classes.")
            return labels.own_classes(data), False, bool(names)
        if not count or self.options.logits == "none":
            if self.options.logits not in (None, "none"):
                raise KdcacheError(f"{teacher.model.name} gives no logits. Pass --head probe.")
            return labels.own_classes(data), False, bool(count)
        if isinstance(matched, list):
            raise labels.unmatched_error(matched, teacher.model.name, names, count)
        return labels.subset(matched, data) if self.head == "subset" else matched, True, True

    def _teacher_names(self) -> list[str] | None:
        count, previous = self.teacher.logit_count, self.previous
        if file := self.options.teacher_classes:
            names = [line.strip() for line in read_text(file).splitlines() if line.strip()]
            if len(names) != count:
                raise KdcacheError(f"{file} names {len(names)} classes; the teacher has {count}.")
            return names
        if previous and previous.kept_logits and not self.teacher.model.class_names:
            kept = dict(zip(previous.kept_logits, previous.classes, strict=True))
            return [kept.get(number, f"class {number}") for number in range(count)]
        if previous and previous.head == "teacher" and LOGITS in previous.planned.arrays:
            # Keep the order that was checked, also when a whole class has since been removed.
            known = list(previous.classes)
            if known != numbered(len(known)) and len(known) == count:
                is_renamed = len(self.data_classes) == count and not self.teacher.model.class_names
                return None if is_renamed and set(known) != set(self.data_classes) else known
        return self.teacher.model.class_names

    def _check_same_recipe(self, previous: Manifest) -> None:
        now, before = self.teacher.preprocessing, previous.preprocessing
        old, new = previous.teacher, self.info
        kept = self.classes.kept_logits
        compared: dict[str, tuple[Any, Any]] = {
            "the teacher's weights": (old.weights, new.weights),
            "--image-size": (before.size, now.size),
            "--normalize": ((before.mean, before.std), (now.mean, now.std)),
            "--augment": (previous.augment, self.augment),
            "--seed": (previous.seed, self.options.seed),
            "--task": (previous.task, self.task.name),
            "--head": (previous.head, self.head),
            "the subset of logits": (previous.kept_logits, tuple(kept) if kept else None),
        }
        changes = [
            f"{name}: {a} in the cache, {b} now" for name, (a, b) in compared.items() if a != b
        ]
        if not changes and not (
            len(old.response) == len(new.response)
            and np.allclose(
                old.response, new.response, 0, _RESPONSE_TOLERANCE * np.abs(old.response).max()
            )
        ):
            shown = [np.round(info.response[:3], 3).tolist() for info in (old, new)]
            changes = [
                f"the teacher's code: a fixed image gave {shown[0]}, and gives {shown[1]} now"
            ]
        if changes:
            raise self._mismatch("; ".join(changes))

    def _mismatch(self, changes: str) -> KdcacheError:
        return KdcacheError(
            f"{self.files} was built differently, and its rows must not be mixed with new ones. "
            f"{changes}. Use the cache's own settings, or choose another --out."
        )

    def plan(self, samples: Samples, old_table: SampleTable) -> Plan:
        previous, options = self.previous, self.options
        preprocessing = self.teacher.preprocessing
        fraction = inputs.crop_fraction(self.teacher.model, preprocessing.size, samples, self.task)
        preprocessing = preprocessing.model_copy(update={"crop_fraction": fraction})
        canvas = choose_canvas(parse_augment(self.augment), preprocessing, samples.largest_size)
        block_size = _block_size(len(samples), canvas, options.memory)
        if previous:
            preprocessing, canvas, block_size = (
                previous.preprocessing,
                previous.canvas,
                previous.block_size,
            )
        if options.ignore_labels:
            samples = replace(samples, labels=np.full_like(samples.labels, -1))
        table = old_table.updated(
            samples.keys, samples.hashes, samples.labels, samples.sizes, block_size, options.seed
        )
        if old_table.keys and not table.live[: len(old_table.keys)].any():
            assert previous
            raise self._mismatch(
                f"--data: {previous.data.location} in the cache, {self.source} now, with no image "
                "in common"
            )
        decoder = Decoder(self.source, table.keys, table.hashes, table.sizes, canvas)
        kept = previous and (previous.ready or previous.planned)
        views = self._views(previous)
        identity = repr((self.info.weights, preprocessing, self.augment, options.seed)).encode()
        manifest = Manifest(
            id=previous.id if previous else digest(identity + table.hashes.tobytes()),
            task=self.task.name,
            recipe=options.recipe,
            teacher=previous.teacher if previous else self.info,
            preprocessing=preprocessing,
            augment=self.augment,
            seed=options.seed,
            renderer=RENDERER_VERSION,
            canvas=canvas,
            data=self._data_info(samples),
            head=self.head,
            classes=self.classes.names,
            label_map=self.classes.label_map,
            kept_logits=self.classes.kept_logits,
            embedding=self.embedding.name,
            block_size=block_size,
            columns=previous.columns if previous else {},
            planned=Extent(
                views=views,
                blocks=table.blocks(block_size),
                arrays=self._arrays(kept.arrays if kept else {}, decoder, table, block_size),
            ),
            # Logits that were fitted to other classes are of no use to a new reader.
            ready=previous.ready
            if previous and (self.head != "probe" or previous.classes == tuple(self.classes.names))
            else None,
            statistics=previous.statistics if previous else {},
        )

        def canvases(chosen: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
            return decoder.decode(chosen)[PIXELS]

        if previous:
            check_renderer(previous, table, canvases)
        witnesses = tuple(make_witnesses(manifest, table, canvases))
        return Plan(manifest.model_copy(update={"witnesses": witnesses}), table)

    def _views(self, previous: Manifest | None) -> int:
        if self.augment == "none":
            if (self.options.views or 1) > 1:
                say("Under --augment none every view is the same, so the cache has one.")
            return 1
        if previous is None:
            return self.options.views or DEFAULT_VIEWS
        return max(
            self.options.views or previous.planned.views,
            previous.ready.views if previous.ready else 1,
        )

    def _data_info(self, samples: Samples) -> DataInfo:
        source, relative = self.source, None
        if isinstance(self.files, LocalFiles) and os.path.isabs(source.location):  # noqa: PTH117
            relative = os.path.relpath(source.location, self.files.root)
        labelled = len(samples) if self.task.is_dense else int((samples.labels >= 0).sum())
        return DataInfo(
            kind=source.kind,
            location=source.location,
            relative_location=relative,
            classes=self.data_classes,
            samples=len(samples),
            labelled=labelled if self.data_classes else 0,
            unreadable=samples.unreadable,
        )

    def _arrays(
        self, kept: dict[str, ArraySpec], decoder: Decoder, table: SampleTable, block_size: int
    ) -> dict[str, ArraySpec]:
        options = self.options
        width = (parse_augment(self.augment).width,)
        parts = {"values": Part(dtype="float32", shape=width)}
        wanted = {VIEWS: ArraySpec.plan(VIEWS, "fp32", parts, block_size, shape=width)}
        if self.stores_logits and options.logits != "none":
            wanted[LOGITS] = self._logits(kept.get(LOGITS), table, block_size)
        for feature in self.features:
            stored = kept.get(feature.name)
            encoding = options.feature_encoding or (stored.encoding if stored else None)
            wanted[feature.name] = feature.plan(encoding, block_size)
        # A Dataset object cannot be named again later, so its images always go in.
        if options.embed_images or self.source.kind == "object":
            for name, values in decoder.decode(np.flatnonzero(table.live)[:1]).items():
                parts = {"values": Part(dtype=values.dtype.name, shape=values.shape[1:])}
                wanted[name] = ArraySpec.plan(
                    name, "raw", parts, block_size, shape=values.shape[1:], per_view=False
                )
        for name in wanted.keys() & kept.keys():
            old, new = kept[name], wanted[name]
            if name == LOGITS and self.head == "probe":
                continue
            if (old.encoding, old.shape) != (new.encoding, new.shape):
                raise self._mismatch(
                    f"{name}: {old.encoding} {old.shape} in the cache, {new.encoding} {new.shape} "
                    "now"
                )
            wanted[name] = old
        return kept | wanted

    def _logits(self, stored: ArraySpec | None, table: SampleTable, block_size: int) -> ArraySpec:
        encoding = self.task.logits_encoding(self.options.logits)
        if stored and not self.options.logits:
            encoding = stored.encoding
        shape, name = self.teacher.logits_shape, LOGITS
        if self.head != "teacher" or shape is None:
            shape = (len(self.classes.names),)
        if self.head == "probe":
            # A new fit gets a new path, so that readers of the old one carry on.
            fitted_to = repr((self.classes.names, self._views(self.previous))).encode()
            name += "-" + digest(fitted_to + table.labels.tobytes() + table.live.tobytes())
        parts = make_encoding(encoding, shape, self.task.layout.channel_axis).parts()
        return ArraySpec.plan(
            name, encoding, parts, block_size, shape=shape, layout=self.task.layout
        )


def _block_size(samples: int, canvas: Canvas, memory: int) -> int:
    """Small enough that a crash loses little and two blocks' images fit in memory."""
    fitting = memory / 2 / np.prod(canvas.shape)
    return max(
        MIX_GROUP, power_of_two_below(min(2 * samples / _BLOCKS_WANTED, fitting, MAX_BLOCK_SIZE))
    )
