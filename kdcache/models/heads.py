"""A model's head: which tensors it is, how many classes it has, and how it starts."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

from torch import Tensor, nn

from kdcache.models.classes import match_names

# torchvision's heads that serve only a side loss in its own training scripts.
_AUXILIARY = {
    "GoogLeNet": ("aux1", "aux2"),
    "Inception3": ("AuxLogits",),
    "DeepLabV3": ("aux_classifier",),
    "FCN": ("aux_classifier",),
}


def auxiliary_heads(module: nn.Module) -> list[str]:
    bases = (base for base in type(module).__mro__ if base.__module__.startswith("torchvision."))
    return [head for base in bases for head in _AUXILIARY.get(base.__name__, ())]


def auxiliary_names(module: nn.Module, names: Iterable[str]) -> set[str]:
    heads = auxiliary_heads(module)
    return {name for name in names if name.partition(".")[0] in heads}


def last_layer(module: nn.Module) -> str | None:
    """The path of the last linear or convolutional layer."""
    paths = [x for x, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    return paths[-1] if paths else None


def head_names(module: nn.Module, wider: nn.Module) -> set[str]:
    """The tensors that change shape when the same model is built with more classes."""
    theirs = wider.state_dict()
    return {
        name
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and name in theirs and value.shape != theirs[name].shape
    }


def classes_in(tensors: Mapping[str, Tensor], module: nn.Module, classes: int) -> int:
    """How many classes `tensors` are for, given the same model built with `classes`."""
    own = dict(module.named_parameters())
    auxiliary = auxiliary_names(module, own)
    names = [name for name in own if name not in auxiliary and own[name].dim()]
    for name in reversed(names):
        ours, theirs = own[name], tensors.get(name, own[name])
        if theirs.shape != ours.shape and theirs.dim() and theirs.shape[1:] == ours.shape[1:]:
            return len(theirs) * classes // len(ours)  # a detector has several rows for each class
    return 0 if names and names[-1] not in tensors else classes


def zero_head(module: nn.Module, head: Collection[str]) -> None:
    """A random head would send noise into a trained body in the first steps."""
    layers = {module.get_submodule(name.rpartition(".")[0]) for name in head}
    rectified = {
        layer
        for part in module.modules()
        if isinstance(part, nn.Sequential)
        for layer, following in pairwise(part)
        if isinstance(following, nn.ReLU)
    }
    plain = [x for x in layers if isinstance(x, nn.Linear | nn.Conv2d) and x not in rectified]
    stacked = len(plain) > 1 and any(len(x.weight) == x.weight.shape[1] for x in plain)
    # No gradient would reach zeros through a ReLU, as in SqueezeNet, or through more zeros.
    if len(plain) == len(layers) and not stacked:
        for parameter in (parameter for layer in plain for parameter in layer.parameters()):
            nn.init.zeros_(parameter)


def keep_rows(
    module: nn.Module,
    head: Collection[str],
    trained: Mapping[str, Tensor],
    trained_classes: Sequence[str] | None,
    classes: Sequence[str],
) -> None:
    """Copy into the head each class that `trained` has. With no names, all of them if they fit."""
    own = module.state_dict()
    if not all(name in trained for name in head):
        return
    if trained_classes is None or list(trained_classes) == list(classes):
        if all(trained[name].shape == own[name].shape for name in head):
            for name in head:
                own[name].copy_(trained[name])
        return
    found = match_names(classes, trained_classes)
    ours = [row for row, match in enumerate(found) if match is not None]
    theirs = [match for match in found if match is not None]
    for name in head if ours else ():
        # A detector's rows are its classes for one anchor, and then for the next.
        anchors, rest = len(own[name]) // len(classes), own[name].shape[1:]
        if trained[name].shape == (anchors * len(trained_classes), *rest) and anchors:
            rows = trained[name].reshape(anchors, -1, *rest)[:, theirs]
            own[name].unflatten(0, (anchors, -1))[:, ours] = rows.to(own[name])
