"""Removing whole channels from a trained model, with torch-pruning."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, import_extra, reason
from kdcache.models.model import Model
from kdcache.models.placement import evaluating
from kdcache.models.taps import tensors_in
from kdcache.models.widths import NARROWABLE, widths_of

Call = Callable[[nn.Module, Tensor], Any]
_BLOCK = 8  # CPU kernels work on channels in blocks, so other widths cost as much as the next one
_BISECTIONS = 8
# A model's own code holds the sizes around these operations, and would not follow a pruning.
_RIGID = re.compile(r"attention|softmax|bmm|split|unbind|slice|select|norm|embedding", re.I)


def prune(model: Model, call: Call, inputs: Tensor, share: float) -> Model:
    """A copy without `share` of the parameters. Every layer that can gives up the same part of its
    channels, so that the time falls with the size."""
    import_extra("torch_pruning", "prune")

    def pruned(ratio: float) -> Model:
        module = copy.deepcopy(model.module)
        try:
            _remove_channels(module, call, inputs, ratio)
            with evaluating(module):
                shapes = [_shapes(call(one, inputs)) for one in (model.module, module)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"its outputs became {shapes[1]}")
        except Exception as error:  # the model's code can raise anything
            raise KdcacheError(
                f"{model.name} cannot be pruned ({reason(error)}). Distil into a narrower model."
            ) from error
        return replace(model, module=module)

    with evaluating(model.module):
        wanted, low, high, best = (1 - share) * model.parameters, 0.0, 1.0, pruned(1.0)
        if best.parameters > wanted:
            most = 1 - best.parameters / model.parameters
            raise KdcacheError(
                f"At most {most:.0%} of the parameters of {model.name} lie in channels that can be "
                f"removed, so --prune {share:g} is too much. Lower it, or choose a smaller student."
            )
        for _ in range(_BISECTIONS):
            if (tried := pruned(middle := (low + high) / 2)).parameters <= wanted:
                high, best = middle, tried
            else:
                low = middle
    widths, before = dict(model.architecture.widths), widths_of(model.module)
    for path, sizes in widths_of(best.module).items():
        if changed := dict(sizes.items() - before[path].items()):
            widths[path] = dict(sorted((widths.get(path, {}) | changed).items()))
    for ours, theirs in zip(best.module.modules(), model.module.modules(), strict=True):
        ours.training = theirs.training
    return replace(best, architecture=model.architecture.model_copy(update={"widths": widths}))


def _shapes(output: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for _, tensor in tensors_in(output)]


def _remove_channels(module: nn.Module, call: Call, inputs: Tensor, ratio: float) -> None:
    library = import_extra("torch_pruning", "prune")
    with torch.enable_grad():
        graph = library.DependencyGraph().build_dependency(
            module,
            inputs,
            # One more operation, so that the graph has a node that stands for each output.
            forward_fn=lambda module, x: [y + 0 for _, y in tensors_in(call(module, x))],
            verbose=False,
        )
    importance = library.importance.GroupMagnitudeImportance()
    for group in graph.get_all_groups():
        if not all(_can_follow(link.target, library.ops.OPTYPE) for link, _ in group):
            continue
        ranked = importance(group).argsort(descending=True, stable=True)
        block = _BLOCK if len(ranked) >= 2 * _BLOCK else 1
        kept = max(round(len(ranked) * (1 - ratio) / block), 1) * block
        if kept < len(ranked):
            group.prune(ranked[kept:].tolist())


def _can_follow(node: Any, kinds: Any) -> bool:
    part = node.module
    if isinstance(part, nn.Conv2d):
        return part.groups == 1 or part.groups == part.in_channels == part.out_channels
    if isinstance(part, NARROWABLE):
        return not getattr(part, "transposed", False)
    is_plain = node.type in (kinds.ELEMENTWISE, kinds.RESHAPE, kinds.CONCAT, kinds.EXPAND)
    return is_plain and not _RIGID.search(node.grad_fn.name())
