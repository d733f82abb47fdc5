"""Finding a model's layers by running it, and reading them with hooks. The model is not changed."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, reason, unknown
from kdcache.models.attention import AttentionWatch
from kdcache.models.layouts import Layouts
from kdcache.models.placement import evaluating
from kdcache.specs import Layout

OUTPUT = "output"
PENULTIMATE = "penultimate"  # what the last linear layer is given

Forward = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]  # of one sample
    layout: Layout
    depth: int
    path: str | None = None  # of its module; None for a part of the model's output
    call: int = 1
    is_whole_output: bool = True  # False when the module returns more than this tensor
    is_attention: bool = False  # it stands for the attention that runs inside its module

    def attention(self) -> "Layer":
        if (
            self.layout.kind not in ("tokens", "sequence")
            or not self.path
            or self.name == PENULTIMATE
        ):
            raise KdcacheError(
                f"{self.name} is no block of tokens, so it has no attention distribution."
            )
        shape = (self.shape[0],) * 2
        return replace(self, name=f"{self.name}:distribution", shape=shape, is_attention=True)

    @property
    def channels(self) -> int:
        if self.layout.kind == "vector":
            return torch.Size(self.shape).numel()
        return self.shape[0 if self.layout.kind == "chw" else -1]

    @property
    def grid(self) -> tuple[int, ...]:
        grids = {"chw": self.shape[1:], "hwc": self.shape[:2], "tokens": self.layout.grid}
        return grids.get(self.layout.kind) or (1, 1)


def tensors_in(value: Any, name: str = OUTPUT) -> Iterator[tuple[str, Tensor]]:
    """Every floating-point tensor in nested tuples, lists and dicts, with its path."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}.{key}")


def first_tensor(value: Any) -> Tensor | None:
    return next((tensor for _, tensor in tensors_in(value)), None)


class Layers:
    """The layers that one forward pass of `module` runs, in the order in which they finish."""

    def __init__(self, module: nn.Module, forward: Forward, inputs: Tensor, name: str) -> None:
        self.module, self.model_name, self.inputs = module, name, inputs
        self._layouts = Layouts(inputs)
        # What the last linear layer or convolution was given, and what it gave.
        self.head_input: Tensor | None = None
        self.head_output: Tensor | None = None
        calls: Counter[str] = Counter()
        found: list[Layer] = []
        last_linear: list[Layer] = []

        def record(path: str, part: nn.Module, inputs: Any, output: Any) -> None:
            calls[path] += 1
            where = {"path": path, "call": calls[path], "depth": len(found)}
            whole = isinstance(output, Tensor)
            if isinstance(part, nn.Linear | nn.Conv2d) and whole:
                self.head_input, self.head_output = first_tensor(inputs), output.clone()
                last_linear[:] = self._layer(PENULTIMATE, self.head_input, part, **where)
            found.extend(
                self._layer(path, first_tensor(output), part, is_whole_output=whole, **where)
            )

        with ExitStack() as hooks, evaluating(module):
            for path, part in module.named_modules():
                if path and not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_hook(partial(record, path)))
            try:
                self.output = forward(inputs)
            except KdcacheError:
                raise
            except Exception as error:  # the model's code can raise anything
                raise KdcacheError(
                    f"{name} fails on inputs of shape {tuple(inputs.shape[1:])} ({reason(error)}). "
                    "Check --image-size, and that --normalize has one value for each channel."
                ) from error
        found = [replace(x, name=f"{x.path}#{x.call}") if calls[x.name] > 1 else x for x in found]
        for key, tensor in tensors_in(self.output):
            found.extend(self._layer(key, tensor, None, depth=len(found)))
        # A module keeps its name, should it be called "output" or "penultimate".
        self.by_name: dict[str, Layer] = {}
        for layer in (*found, *last_linear):
            self.by_name.setdefault(layer.name, layer)

    def _layer(
        self, name: str, tensor: Tensor | None, part: nn.Module | None, **fields: Any
    ) -> list[Layer]:
        if (
            tensor is None
            or tensor.dim() < 2
            or len(tensor) != len(self.inputs)
            or not tensor.numel()
        ):
            return []
        return [Layer(name, tuple(tensor.shape[1:]), self._layouts.of(tensor, part), **fields)]

    def __getitem__(self, name: str) -> Layer:
        if layer := self.by_name.get(name) or self.by_name.get(name.removesuffix("#1")):
            return layer
        if calls := [other for other in self.by_name if other.startswith(f"{name}#")]:
            raise KdcacheError(
                f"The module '{name}' of {self.model_name} runs {len(calls)} times in a forward "
                f"pass. Name one call: {', '.join(calls[:4])}."
            )
        if name and name in dict(self.module.named_modules()):
            raise KdcacheError(
                f"The module '{name}' of {self.model_name} never runs in a forward pass, or gives "
                "no batch of tensors. 'kdcache layers' lists those that do."
            )
        raise unknown(f"layer of {self.model_name}", name, self.by_name, "See 'kdcache layers'.")

    def head(self, output: Tensor | None) -> nn.Module | None:
        """The last linear layer, if `output` is just what that gave."""
        last, given = self.by_name.get(PENULTIMATE), self.head_output
        if last is None or given is None or output is None or given.numel() != output.numel():
            return None
        is_same = torch.equal(given.reshape(output.shape), output)
        return self.module.get_submodule(last.path) if is_same and last.path else None

    def embedding(self, has_logits: bool) -> Layer:
        """The layer that best stands for a whole sample."""
        names = (PENULTIMATE,) if has_logits else (f"{OUTPUT}.pooler_output", OUTPUT)
        outputs = [name for name in self.by_name if name.startswith(OUTPUT)]
        return self[next(name for name in (*names, *outputs, OUTPUT) if name in self.by_name)]


@contextmanager
def tapping(
    module: nn.Module, layers: Sequence[Layer], keep: Callable[[Layer, Tensor], None]
) -> Iterator[Callable[[Any], None]]:
    """For one forward pass, hand each layer's tensor to `keep` as soon as it exists.

    `keep` must copy or reduce it: a later in-place operation may overwrite the tensor. Call what
    this yields with the pass's output.
    """
    calls: Counter[str] = Counter()
    seen = set()

    def take(layer: Layer, tensor: Tensor | None) -> None:
        if tensor is not None:
            seen.add(layer.name)
            keep(layer, tensor)

    def hook(layer: Layer, _: nn.Module, inputs: Any, output: Any) -> None:
        calls[layer.name] += 1
        if calls[layer.name] == layer.call:
            reads_input = layer.name == PENULTIMATE != layer.path
            take(layer, first_tensor(inputs if reads_input else output))

    def watch(layer: Layer, part: nn.Module, hooks: ExitStack) -> None:
        watching, watches = hooks.enter_context(ExitStack()), list[AttentionWatch]()

        def begin(*_: Any) -> None:
            watches.append(watching.enter_context(AttentionWatch()))

        def end(*_: Any) -> None:
            watching.close()
            if len(watches) == layer.call:
                found = watches[-1].found
                if found is None or (layer.layout.grid and found.shape[1:] != layer.shape):
                    raise KdcacheError(
                        f"{layer.path} holds no attention of all its tokens to each other."
                    )
                take(layer, found)

        hooks.enter_context(part.register_forward_pre_hook(begin))
        hooks.enter_context(part.register_forward_hook(end))

    def finish(output: Any) -> None:
        for layer in layers:
            if not layer.path:
                take(layer, dict(tensors_in(output)).get(layer.name))
            if layer.name not in seen:
                raise KdcacheError(
                    f"The layer '{layer.name}' did not run this time. Choose another."
                )

    with ExitStack() as hooks:
        for layer in layers:
            if layer.path and layer.is_attention:
                watch(layer, module.get_submodule(layer.path), hooks)
            elif layer.path:
                part = module.get_submodule(layer.path)
                hooks.enter_context(part.register_forward_hook(partial(hook, layer)))
        yield finish


def run_tapped(
    module: nn.Module,
    call: Callable[[], Any],
    layers: Sequence[Layer],
    keep: Callable[[Layer, Tensor], None],
) -> Any:
    with tapping(module, layers, keep) as finish:
        finish(output := call())
    return output
