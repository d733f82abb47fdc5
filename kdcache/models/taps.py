"""Finding a model's layers by running it, and reading them with hooks. The model is not changed."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, reason, unknown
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

    def __init__(self, module: nn.Module, forward: Forward, images: Tensor, name: str) -> None:
        self.module, self.model_name, self.images = module, name, images
        self.image_size = (images.shape[2], images.shape[3])
        self._batch = len(images)
        calls: Counter[str] = Counter()
        found: list[Layer] = []
        last_linear: list[Layer] = []

        def record(path: str, part: nn.Module, inputs: Any, output: Any) -> None:
            calls[path] += 1
            where = {"path": path, "call": calls[path], "depth": len(found)}
            whole = isinstance(output, Tensor)
            found.extend(self._layer(path, first_tensor(output), is_whole_output=whole, **where))
            if isinstance(part, nn.Linear | nn.Conv2d):
                last_linear[:] = self._layer(PENULTIMATE, first_tensor(inputs), **where)

        with ExitStack() as hooks, evaluating(module):
            for path, part in module.named_modules():
                if path and not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_hook(partial(record, path)))
            try:
                self.output = forward(images)
            except KdcacheError:
                raise
            except Exception as error:  # the model's code can raise anything
                raise KdcacheError(
                    f"{name} fails on images of shape {tuple(images.shape[1:])} ({reason(error)}). "
                    "Check --image-size, and that --normalize has one value for each channel."
                ) from error
        found = [replace(x, name=f"{x.path}#{x.call}") if calls[x.name] > 1 else x for x in found]
        for key, tensor in tensors_in(self.output):
            found.extend(self._layer(key, tensor, depth=len(found)))
        # A module keeps its name, should it be called "output" or "penultimate".
        self.by_name: dict[str, Layer] = {}
        for layer in (*found, *last_linear):
            self.by_name.setdefault(layer.name, layer)

    def _layer(self, name: str, tensor: Tensor | None, **fields: Any) -> list[Layer]:
        if tensor is None or tensor.dim() < 2 or len(tensor) != self._batch or not tensor.numel():
            return []
        shape = tuple(tensor.shape[1:])
        return [Layer(name, shape, Layout.of(shape, self.image_size), **fields)]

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

    def embedding(self, has_logits: bool) -> Layer:
        """The layer that best stands for a whole image."""
        names = (PENULTIMATE,) if has_logits else (f"{OUTPUT}.pooler_output", OUTPUT)
        outputs = [name for name in self.by_name if name.startswith(OUTPUT)]
        return self[next(name for name in (*names, *outputs, OUTPUT) if name in self.by_name)]

    def stages(self) -> list[Layer]:
        """The backbone's last layer at each resolution, or four evenly spaced token blocks."""
        layers = [x for x in self.by_name.values() if x.path and x.name != PENULTIMATE]
        hub_trunk = f"{getattr(self.module, 'base_model_prefix', '')}."  # Hugging Face
        for prefix in ("backbone.body.", "backbone.features.", "backbone.", hub_trunk, "encoder."):
            if inside := [layer for layer in layers if layer.name.startswith(prefix)]:
                layers = inside
                break
        maps = [
            layer
            for layer in layers
            if layer.layout.kind in ("chw", "hwc") and layer.is_whole_output and max(layer.grid) > 1
        ]
        blocks = _token_blocks(layers)
        if len({layer.grid for layer in blocks}) > 1:
            maps = blocks
        elif blocks and len({layer.grid for layer in maps}) < 3:
            return blocks[::-1][:: max(len(blocks) // 4, 1)][:4][::-1]
        if not maps:
            return []
        coarsest = min(maps, key=lambda layer: (layer.grid, -layer.depth))
        maps = [layer for layer in maps if layer.depth <= coarsest.depth]
        ends = [_stage_end(maps, grid) for grid in {layer.grid for layer in maps}]
        stages: list[Layer] = []
        for layer in sorted(ends, key=lambda layer: layer.depth):
            # An attention matrix has the shape of a map, but does not fit the falling resolutions.
            if not stages or layer.grid < stages[-1].grid:
                stages.append(layer)
        return stages


def _stage_end(maps: list[Layer], grid: tuple[int, ...]) -> Layer:
    """A bottleneck block starts at the resolution before its own, and that start ends no stage.

    So layers are grouped by the module that they share with the next change of resolution, and the
    largest group is taken to be the stage.
    """
    alike = [layer for layer in maps if layer.grid == grid]
    following = next((layer for layer in maps if layer.depth > alike[-1].depth), None)
    if following is None:
        return alike[-1]
    groups: dict[str, list[Layer]] = {}
    for layer in alike:
        paths = (x.name.replace(".", "/") for x in (layer, following))
        groups.setdefault(posixpath.commonpath(paths), []).append(layer)
    return max(groups.values(), key=len)[-1]


def _token_blocks(layers: list[Layer]) -> list[Layer]:
    """The numbered siblings, such as blocks.0 to blocks.11, that give tokens."""
    families: dict[str, list[Layer]] = {}
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        if layer.layout.kind == "tokens" and last[-1:].isdecimal():
            families.setdefault(parent, []).append(layer)
    return min(families.items(), key=lambda f: (f[0].count("."), -len(f[1])), default=("", []))[1]


def run_tapped(
    module: nn.Module,
    call: Callable[[], Any],
    layers: Sequence[Layer],
    keep: Callable[[Layer, Tensor], None],
) -> Any:
    """Run `call`, and hand each layer's tensor to `keep` as soon as it exists.

    `keep` must copy or reduce it: a later in-place operation may overwrite the tensor.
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

    with ExitStack() as hooks:
        for layer in layers:
            if layer.path:
                part = module.get_submodule(layer.path)
                hooks.enter_context(part.register_forward_hook(partial(hook, layer)))
        output = call()
    for layer in layers:
        if not layer.path:
            take(layer, dict(tensors_in(output)).get(layer.name))
        if layer.name not in seen:
            raise KdcacheError(f"The layer '{layer.name}' did not run this time. Choose another.")
    return output


def fixed_images(channels: int, size: tuple[int, int], device: torch.device) -> Tensor:
    """Two images that are the same on every machine, for tracing and for fingerprints."""
    steps = torch.arange(2 * channels * size[0] * size[1], dtype=torch.float64)
    return (
        (steps * 0.37 + (steps * 0.011).sin() * 9).sin().float().view(2, channels, *size).to(device)
    )
