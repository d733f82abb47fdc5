"""The teacher, set up to give a cache's arrays for a batch of images."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from kdcache.config import BuildOptions
from kdcache.errors import KdcacheError, unknown
from kdcache.losses.catalogue import LOSSES, RECIPES
from kdcache.losses.forms import reduce
from kdcache.models.loading import choose_preprocessing
from kdcache.models.model import Model
from kdcache.models.placement import Placement, laid_out, place
from kdcache.models.taps import Layer, first_tensor, run_tapped
from kdcache.models.weights import fingerprint
from kdcache.specs import Form, Preprocessing
from kdcache.store.manifest import LOGITS, ArraySpec, TeacherInfo
from kdcache.stream.encodings import make_encoding
from kdcache.tasks.base import Task

_RESPONSE_VALUES = 32


@dataclass(frozen=True)
class Feature:
    layer: Layer
    form: Form

    @property
    def name(self) -> str:
        return f"{self.layer.name}:{self.form}"

    def plan(self, encoding: str | None, block_size: int) -> ArraySpec:
        layer = self.layer
        is_map = self.form == "map" and layer.layout.kind != "vector"
        encoding = encoding or ("int8" if is_map else "fp16")
        shapes = {"map": layer.shape, "attention": layer.grid, "pooled": (layer.channels,)}
        axis = layer.layout.channel_axis if self.form == "map" else -1
        return ArraySpec.plan(
            self.name,
            encoding,
            make_encoding(encoding, shapes[self.form], axis).parts(),
            block_size,
            shape=shapes[self.form],
            layer=layer.name,
            form=self.form,
            depth=layer.depth,
            layout=layer.layout,
        )


def teacher_preprocessing(model: Model, options: BuildOptions) -> Preprocessing:
    known = model.preprocessing
    size = options.image_size or (known.size if known else model.architecture.size)
    scale = options.normalize or ((known.mean, known.std) if known else None)
    if size is None or scale is None:
        needed = ["--image-size N"] * (not size) + ["--normalize imagenet|none|MEAN/STD"] * (
            not scale
        )
        raise KdcacheError(
            f"The preprocessing of {model.name} is not known, and a guess would give wrong targets "
            f"in silence. Pass {' and '.join(needed)}, as it was trained."
        )
    return choose_preprocessing(model, size, scale, known.crop_fraction if known else 1.0)


class Teacher:
    """Use inside `borrowed(model.module)`: it moves the module and changes its layout."""

    def __init__(
        self, model: Model, task: Task, preprocessing: Preprocessing, placement: Placement
    ) -> None:
        self.model, self.task, self.placement = model, task, placement
        self.preprocessing = preprocessing
        self.layers = task.trace(model.module, preprocessing, model.name)
        logits = None if model.headless else task.logits(self.layers.output)
        self._logits_layer = None if logits is None else task.logits_layer(self.layers)
        self.logits_shape = None if logits is None else tuple(logits.shape[1:])
        if self._logits_layer:
            self.logits_shape = self._logits_layer.shape
        self.logit_count = 0 if logits is None else task.classes_in(logits)
        self.kept_logits: list[int] | None = None
        self._images = self.layers.images.to(placement.device)
        self.layout = place(model.module, self._call, self._images)

    def _call(self, images: Tensor) -> Any:
        return self.task.call(self.model.module, images)

    def describe(self) -> TeacherInfo:
        output = first_tensor(self.layers.output)
        if output is None:
            raise KdcacheError(f"{self.model.name} returns no tensor. Return logits or features.")
        values = output.float().nan_to_num(0, 0, 0).flatten()
        one = laid_out(self._images[:1].contiguous(memory_format=self.layout), self.layout)
        try:
            latency = self.placement.latency_ms(lambda: self._call(one))
        except (RuntimeError, AssertionError, ValueError):  # it may not take a batch of one
            latency = self.placement.latency_ms(lambda: self._call(self._images)) / 2
        return TeacherInfo(
            name=self.model.name,
            weights=fingerprint(self.model.module.state_dict()),
            response=values[:: max(1, len(values) // _RESPONSE_VALUES)][:_RESPONSE_VALUES].tolist(),
            parameters=self.model.parameters,
            bytes=self.model.bytes,
            latency_ms=latency,
            anchors=self.task.anchors(self.model.module, self.preprocessing),
        )

    def feature(self, spec: str) -> Feature:
        """From `LAYER[:FORM]`."""
        name, colon, form = spec.partition(":")
        forms: dict[str, Form] = {known: known for known in get_args(Form)}
        if colon and form not in forms:
            raise unknown("form", form, forms)
        layer = self.layers[name]
        if form == "attention" and layer.layout.kind == "vector":
            raise KdcacheError(f"{name} gives a vector, which has no attention. Use {name}:pooled.")
        return Feature(layer, forms[form or "map"])

    def recipe_features(self, recipe: Any, embedding: Layer) -> list[Feature]:
        features = []
        for share in RECIPES[recipe]:
            forms = LOSSES[share.loss].takes
            if isinstance(forms, str):
                continue
            stages = self.layers.stages()[-share.stages :] if share.stages else []
            if not stages and LOSSES[share.loss].needs_positions:
                raise KdcacheError(
                    f"The {recipe} recipe needs feature maps, and none were found in "
                    f"{self.model.name}. Name them with --feature; see 'kdcache layers'."
                )
            features += [Feature(layer, forms[0]) for layer in stages] or [
                Feature(embedding, "pooled")
            ]
        return features

    def run(self, images: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """The named arrays in float32, halving the batch for as long as memory runs out."""
        try:
            return self._run(images, names)
        except torch.OutOfMemoryError:
            if len(images) == 1:
                raise KdcacheError(
                    f"{self.model.name} runs out of memory on one image. Lower --image-size, or "
                    "use another --device."
                ) from None
        self._largest_batch = len(images) // 2  # outside the handler, which still holds tensors
        return self.run(images, names)

    _largest_batch = 1 << 30

    def _run(self, images: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        if len(images) > self._largest_batch:
            pieces = [self.run(piece, names) for piece in images.split(self._largest_batch)]
            return {name: torch.cat([piece[name] for piece in pieces]) for name in names}
        features = [self.feature(name) for name in names if name != LOGITS]
        tapped = {feature.layer.name: feature.layer for feature in features}
        if LOGITS in names and self._logits_layer:
            tapped[self._logits_layer.name] = self._logits_layer
        outputs = {}

        def keep(layer: Layer, tensor: Tensor) -> None:
            tensor = tensor.to(torch.float32, copy=True)
            if layer is self._logits_layer and LOGITS in names:
                outputs[LOGITS] = tensor
            for feature in features:
                if feature.layer is layer:
                    outputs[feature.name] = reduce(tensor, feature.form, layer.layout)

        images = laid_out(images, self.layout)
        with self.placement.autocast():
            output = run_tapped(
                self.model.module, lambda: self._call(images), [*tapped.values()], keep
            )
        if LOGITS in names:
            logits = outputs[LOGITS] if self._logits_layer else self.task.logits(output)
            assert logits is not None
            outputs[LOGITS] = (logits[:, self.kept_logits] if self.kept_logits else logits).float()
        return outputs
