"""The widths of a pruned model's layers, from which it is built again."""

from collections.abc import Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

Widths = dict[str, dict[str, int]]  # a layer's path, and those of its sizes that pruning changed
_SIZES = {
    _ConvNd: ("in_channels", "out_channels", "groups"),
    nn.Linear: ("in_features", "out_features"),
    _BatchNorm: ("num_features",),
}
NARROWABLE = tuple(_SIZES)


def _sizes(part: nn.Module) -> dict[str, int]:
    names = next((names for kind, names in _SIZES.items() if isinstance(part, kind)), ())
    return {name: getattr(part, name) for name in names}


def widths_of(module: nn.Module) -> Widths:
    return {path: _sizes(part) for path, part in module.named_modules()}


def narrow(module: nn.Module, widths: Mapping[str, Mapping[str, int]]) -> None:
    """Each layer keeps its first channels. A head that this model was built without is skipped."""
    for path, part in module.named_modules():
        if not (changed := widths.get(path, {}).keys() & _sizes(part).keys()):
            continue
        for name in changed:
            setattr(part, name, widths[path][name])
        if isinstance(part, _ConvNd):
            sides = [part.out_channels, part.in_channels // part.groups]
        else:
            sides = list(_sizes(part).values())[::-1]
        for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
            tensor.data = tensor.data[tuple(map(slice, sides[: tensor.dim()]))].clone()
