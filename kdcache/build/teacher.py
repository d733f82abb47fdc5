"""One teacher, loaded and ready to give its layers for a batch."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, reason, unknown
from kdcache.inputs.base import Prepared
from kdcache.losses.catalogue import LOSSES, Share
from kdcache.losses.forms import reduce
from kdcache.models.placement import Placement, borrowed, is_out_of_memory, laid_out, place, widen
from kdcache.models.shortcut import Shortcut
from kdcache.models.stages import find_stages
from kdcache.models.taps import Layer, first_tensor, run_tapped
from kdcache.models.weights import fingerprint
from kdcache.padding import by_length, mask_of, trimmed, widened
from kdcache.specs import Form, Speedup
from kdcache.store.manifest import LOGITS
from kdcache.tasks.common.base import Task

_RESPONSE_VALUES = 32


@dataclass(frozen=True)
class Feature:
    layer: Layer
    form: Form
    prefix: str  # such as 2/ for the second teacher of an ensemble
    length: int  # that a text's tokens are padded to

    @property
    def name(self) -> str:
        return f"{self.prefix}{self.layer.name}:{self.form}"

    @property
    def shape(self) -> tuple[int, ...]:
        layer = self.layer
        whole = (self.length, layer.channels) if layer.layout.kind == "sequence" else layer.shape
        reduced = {
            "attention": layer.grid,
            "pooled": (layer.channels,),
            "distribution": (whole[0],) * 2,
        }
        return reduced.get(self.form, whole)

    @cached_property
    def tapped(self) -> Layer:
        return self.layer.attention() if self.form == "distribution" else self.layer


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


def _joined(pieces: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    if len(pieces) == 1:
        return pieces[0]
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


class Teacher:
    def __init__(
        self, prepared: Prepared, task: Task, placement: Placement, weights: str, prefix: str
    ) -> None:
        self.prepared, self.model, self.preprocessing = (
            prepared,
            prepared.model,
            prepared.preprocessing,
        )
        self.task, self.placement, self.weights, self.prefix = task, placement, weights, prefix
        self.name, self.layers = self.model.name, task.trace(prepared)
        if first_tensor(self.layers.output) is None:
            raise KdcacheError(f"{self.name} returns no tensor. Return logits or features.")
        self.candidates = {} if self.model.headless else task.candidates(self.layers.output)
        self._compact = {
            path: task.logits_layer(self.layers, logits) for path, logits in self.candidates.items()
        }
        self.example = task.input.example(self.preprocessing).to(placement.device)
        call = partial(task.call, self.model.module)
        self.layout = place(self.model.module, call, trimmed(self.example))
        self._largest_batch = 1 << 30
        self._shortcut: Shortcut | None = None

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(part, nn.BatchNorm2d) for part in self.model.module.modules())

    def sped_up(
        self, ways: Sequence[Speedup], features: Sequence[Feature], output: str | None, batch: int
    ) -> "Teacher":
        """A twin that gives these outputs faster."""
        twin = copy.copy(self)
        twin._shortcut = Shortcut.of(
            self.layers,
            ways,
            self._tapped(features, output),
            lambda: self.run(self.example, features, output, exact=True),
            batch,
        )
        return twin

    def call(self, inputs: Tensor) -> Any:
        return self.task.call(self.model.module, laid_out(trimmed(inputs), self.layout))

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
        if form == "attention" and layer.layout.kind in ("vector", "sequence"):
            other = "pooled" if layer.layout.kind == "vector" else "distribution"
            raise KdcacheError(
                f"{name} gives no map, so it has no attention form. Use {name}:{other}."
            )
        return Feature(layer, forms[form or "map"], self.prefix, self.example.shape[1])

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
            features += [self.feature(f"{layer.name}:{loss.takes[0]}") for layer in stages]
            features += [self.feature(f"{embedding}:pooled")] if embedding and not stages else []
        return features

    def run(
        self, inputs: Tensor, features: Sequence[Feature], output: str | None, exact: bool = False
    ) -> dict[str, Tensor]:
        """The features, and under LOGITS the part `output` of what it returns, all in float32.

        The batch is halved for as long as memory runs out.
        """
        if mask_of(inputs) is None:
            return self._run_fitting(inputs, features, output, exact)
        groups = by_length(inputs)
        pieces = [self._run_fitting(inputs[rows], features, output, exact) for rows in groups]
        order = torch.cat(groups).argsort()
        return {name: values[order] for name, values in _joined(pieces).items()}

    def _run_fitting(
        self, inputs: Tensor, features: Sequence[Feature], output: str | None, exact: bool
    ) -> dict[str, Tensor]:
        while True:
            try:
                pieces = [
                    self._run(piece, features, output, exact)
                    for piece in inputs.split(self._largest_batch)
                ]
                return _joined(pieces)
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

    def _tapped(self, features: Sequence[Feature], output: str | None) -> list[Layer]:
        layers = (*(f.tapped for f in features), self._compact[output] if output else None)
        return [*{layer.name: layer for layer in layers if layer}.values()]

    def _way(self, tapped: Sequence[Layer], rows: int, exact: bool) -> AbstractContextManager[Any]:
        if self._shortcut and not exact and self._shortcut.serves(tapped):
            return self._shortcut.taken(rows)
        return (Placement(self.placement.device) if exact else self.placement).autocast()

    def _run(
        self, inputs: Tensor, features: Sequence[Feature], output: str | None, exact: bool
    ) -> dict[str, Tensor]:
        compact = self._compact[output] if output else None
        tapped = self._tapped(features, output)
        outputs, mask = {}, mask_of(trimmed(inputs))

        def keep(layer: Layer, tensor: Tensor) -> None:
            tensor = tensor.to(torch.float32, copy=True)
            if layer is compact:
                outputs[LOGITS] = tensor
            for feature in features:
                if feature.tapped == layer:
                    values = reduce(tensor, feature.form, layer.layout, mask)
                    outputs[feature.name] = (
                        values if mask is None else widened(values, feature.shape)
                    )

        with self._way(tapped, len(inputs), exact):
            given = run_tapped(self.model.module, lambda: self.call(inputs), tapped, keep)
        if output and not compact:
            outputs[LOGITS] = logits = self.task.candidates(given)[output].float()
            if self.task.layout.kind == "sequence":
                logits = reduce(logits, "map", self.task.layout, mask)
                outputs[LOGITS] = widened(logits, (self.example.shape[1], logits.shape[2]))
        return outputs
