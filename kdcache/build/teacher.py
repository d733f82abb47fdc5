"""One teacher, loaded and ready to give its layers for a batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from kdcache.errors import KdcacheError, reason, unknown
from kdcache.inputs.base import Prepared
from kdcache.losses.catalogue import LOSSES, Share
from kdcache.losses.forms import reduce
from kdcache.models.placement import Placement, borrowed, is_out_of_memory, laid_out, place, widen
from kdcache.models.stages import find_stages
from kdcache.models.taps import Layer, first_tensor, run_tapped
from kdcache.models.weights import fingerprint
from kdcache.specs import Form
from kdcache.store.manifest import LOGITS
from kdcache.tasks.common.base import Task

_RESPONSE_VALUES = 32


@dataclass(frozen=True)
class Feature:
    layer: Layer
    form: Form
    prefix: str = ""  # such as 2/ for the second teacher of an ensemble

    @property
    def name(self) -> str:
        return f"{self.prefix}{self.layer.name}:{self.form}"

    @property
    def shape(self) -> tuple[int, ...]:
        layer = self.layer
        return {"map": layer.shape, "attention": layer.grid, "pooled": (layer.channels,)}[self.form]


@contextmanager
def teaching(
    prepared: Prepared, task: Task, placement: Placement, number: int
) -> Iterator["Teacher"]:
    """The user's module is handed back as it came."""
    module = prepared.model.module
    weights = fingerprint(module.state_dict())
    with borrowed(module):
        widen(module)
        yield Teacher(prepared, task, placement, weights, f"{number + 1}/" * bool(number))


class Teacher:
    def __init__(
        self, prepared: Prepared, task: Task, placement: Placement, weights: str, prefix: str
    ) -> None:
        self.model, self.preprocessing = prepared.model, prepared.preprocessing
        self.task, self.placement, self.weights, self.prefix = task, placement, weights, prefix
        self.name, self.layers = self.model.name, task.trace(prepared)
        if first_tensor(self.layers.output) is None:
            raise KdcacheError(f"{self.name} returns no tensor. Return logits or features.")
        self.candidates = {} if self.model.headless else task.candidates(self.layers.output)
        self._compact = {
            path: task.logits_layer(self.layers, logits) for path, logits in self.candidates.items()
        }
        self.example = self.layers.inputs.to(placement.device)
        self.layout = place(self.model.module, partial(task.call, self.model.module), self.example)
        self._largest_batch = 1 << 30

    def call(self, inputs: Tensor) -> Any:
        return self.task.call(self.model.module, laid_out(inputs, self.layout))

    @property
    def response(self) -> list[float]:
        output = first_tensor(self.layers.output)
        assert output is not None
        values = output.float().nan_to_num(0, 0, 0).flatten()
        return values[:: max(1, len(values) // _RESPONSE_VALUES)][:_RESPONSE_VALUES].tolist()

    def latency_ms(self) -> float:
        try:
            return self.placement.latency_ms(lambda: self.call(self.example[:1]))
        except (RuntimeError, AssertionError, ValueError):  # it may not take a batch of one
            return self.placement.latency_ms(lambda: self.call(self.example)) / 2

    def feature(self, spec: str) -> Feature:
        """From `LAYER[:FORM]`."""
        name, colon, form = spec.removeprefix(self.prefix).partition(":")
        forms: dict[str, Form] = {known: known for known in get_args(Form)}
        if colon and form not in forms:
            raise unknown("form", form, forms)
        layer = self.layers[name]
        if form == "attention" and layer.layout.kind == "vector":
            raise KdcacheError(f"{name} gives a vector, which has no attention. Use {name}:pooled.")
        return Feature(layer, forms[form or "map"], self.prefix)

    def recipe_features(self, shares: Sequence[Share], embedding: str | None) -> list[Feature]:
        features = []
        for share in shares:
            loss = LOSSES[share.loss]
            if isinstance(loss.takes, str):
                continue
            stages = find_stages(self.layers)[-share.stages :] if share.stages else []
            if not stages and loss.needs_positions:
                raise KdcacheError(
                    f"The recipe's {share.loss} needs feature maps, and none were found in "
                    f"{self.name}. Name them with --feature; see 'kdcache layers'."
                )
            features += [Feature(layer, loss.takes[0]) for layer in stages]
            features += [self.feature(f"{embedding}:pooled")] if embedding and not stages else []
        return features

    def run(
        self, inputs: Tensor, features: Sequence[Feature], output: str | None, exact: bool = False
    ) -> dict[str, Tensor]:
        """The features, and under LOGITS the part `output` of what it returns, all in float32.

        The batch is halved for as long as memory runs out.
        """
        while True:
            try:
                pieces = [
                    self._run(piece, features, output, exact)
                    for piece in inputs.split(self._largest_batch)
                ]
                if len(pieces) == 1:
                    return pieces[0]
                return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
            except KdcacheError:
                raise
            except Exception as error:  # the model's code can raise anything
                size = min(len(inputs), self._largest_batch)
                if not is_out_of_memory(error):
                    raise KdcacheError(
                        f"{self.name} fails on a batch of {size} ({reason(error)}). Check that it "
                        "takes a batch of any size; on a GPU, try --precision fp32."
                    ) from error
                if size == 1:
                    raise KdcacheError(
                        f"{self.name} runs out of memory on one sample. Make its input smaller, or "
                        "use another --device."
                    ) from None
                self._largest_batch = size // 2

    def _run(
        self, inputs: Tensor, features: Sequence[Feature], output: str | None, exact: bool
    ) -> dict[str, Tensor]:
        compact = self._compact[output] if output else None
        tapped = {layer.name: layer for layer in (*(f.layer for f in features), compact) if layer}
        outputs = {}

        def keep(layer: Layer, tensor: Tensor) -> None:
            tensor = tensor.to(torch.float32, copy=True)
            if layer is compact:
                outputs[LOGITS] = tensor
            for feature in features:
                if feature.layer is layer:
                    outputs[feature.name] = reduce(tensor, feature.form, layer.layout)

        with (Placement(self.placement.device) if exact else self.placement).autocast():
            given = run_tapped(
                self.model.module, lambda: self.call(inputs), [*tapped.values()], keep
            )
        if output and not compact:
            outputs[LOGITS] = self.task.candidates(given)[output].float()
        return outputs
