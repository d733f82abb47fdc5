"""What a teacher gives, found by running it: which output, whether it is logits, which layer is
its embedding, and whether it repeats itself."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from kdcache.build.teacher import Feature, Teacher
from kdcache.errors import KdcacheError, unknown
from kdcache.models.stages import find_stages
from kdcache.models.taps import PENULTIMATE, first_tensor, tensors_in
from kdcache.store.manifest import LOGITS
from kdcache.tasks.common.base import Task

Gives = Literal["logits", "probabilities"]
_LABELS = {
    "class": "one class a sample",
    "classes": "several classes a sample",
    "numbers": "numbers",
}
# As shares of an output's norm. Kernels may round differently beside other samples.
_REPEATS_WITHIN, _ALONE_WITHIN = 2e-3, 0.03
_LEAST_PROBABILITY = 1e-30


def choose_output(teacher: Teacher, named: str | None, widths: Collection[int]) -> str | None:
    """The path of the logits. `widths` are the numbers of them that the classes allow."""
    found, task = teacher.candidates, teacher.task
    if named:
        if named not in found:
            raise unknown(f"output of {teacher.name} that could be logits", named, found)
        return named
    fed = teacher.layers.head_input
    tests: tuple[Callable[[Tensor], bool], ...] = (
        lambda x: task.classes_in(x) in widths,
        lambda x: not (fed is not None and fed.shape == x.shape and torch.equal(fed, x)),
        lambda x: not _is_bounded(x),
    )
    for fits in tests:
        found = {path: tensor for path, tensor in found.items() if fits(tensor)} or found
    if not all(a.shape == b.shape and a.equal(b) for a, b in pairwise(found.values())):
        shapes = ", ".join(f"{path} {tuple(tensor.shape[1:])}" for path, tensor in found.items())
        raise KdcacheError(
            f"Several outputs of {teacher.name} could be its logits: {shapes}. Name one with "
            "--teacher-output."
        )
    return next(iter(found), None)


def check_trained_for(teacher: Teacher) -> None:
    stated, wanted = teacher.model.trained_on, teacher.task.labels
    if stated in _LABELS and wanted in _LABELS and stated != wanted:
        raise KdcacheError(
            f"{teacher.name} was trained on {_LABELS[stated]}, and {teacher.task.name} has "
            f"{_LABELS[wanted]}. Give its own --task (multi-label or regression, for those), or "
            "fit a new head with --head probe."
        )


def find_gives(teacher: Teacher, output: str, real: Tensor) -> Gives:
    """Logits leave [0, 1] for some input, real or extreme. Probabilities never do."""
    task, model = teacher.task, teacher.model
    if model.has_head and not model.architecture.is_code and not model.graph:
        return "logits"  # as every hub's and every built-in's are
    inputs = (real, teacher.example, task.input.extremes(teacher.example))
    values = torch.cat([teacher.run(x, [], output, exact=True)[LOGITS] for x in inputs])
    values = values[values.flatten(1).isfinite().all(1)]
    if task.activation is None or not len(values) or not _is_bounded(values):
        return "logits"
    is_softmax = values.shape[1] > 1 and bool(((values.sum(1) - 1).abs() < 1e-2).all())
    if values.shape[1] == 1 or is_softmax == (task.activation == "softmax"):
        return "probabilities"
    raise KdcacheError(
        f"The outputs of {teacher.name} stay between 0 and 1 and "
        + (
            "add up to 1, as those of one class a sample do. Drop --task"
            if is_softmax
            else "do not add up to 1, as those of a multi-label head do. Pass --task multi-label"
        )
        + ", or say what they are with --teacher-gives logits|probabilities."
    )


def _is_bounded(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def as_logits(values: Tensor, gives: Gives | None, task: Task) -> Tensor:
    """What is no probability after all becomes NaN, which stops the build."""
    is_single = task.activation is not None and values.shape[1] == 1
    if gives == "probabilities":
        values = values.where((values >= 0) & (values <= 1 + 1e-3), torch.nan)
        if task.activation == "softmax" and not is_single:
            values = values.clamp(min=_LEAST_PROBABILITY).log()
        else:
            values = values.logit(torch.finfo(torch.float32).eps)
    if is_single and task.activation == "softmax":  # a sigmoid is a softmax against zero
        return torch.cat([torch.zeros_like(values), values], 1)
    return values


def check_repeats(
    teacher: Teacher, real: Tensor, features: Sequence[Feature], output: str | None
) -> None:
    """A cached row stands for its sample alone, on every later occasion."""
    beside = torch.cat([real[:1], teacher.example.repeat_interleave(len(real), 0)[: len(real) - 1]])
    with torch.random.fork_rng([real.device] if real.is_cuda else []):
        first, again, other = (
            teacher.run(x, features, output, exact=True) for x in (real, real, beside)
        )
    for name, values in first.items():
        if _difference(values, again[name]) > _REPEATS_WITHIN:
            raise KdcacheError(
                f"{teacher.name} gives other {name} each time for the same input, even in eval "
                "mode. Look for dropout or noise that ignores self.training."
            )
        if _difference(values[:1], other[name][:1]) > _ALONE_WITHIN:
            raise KdcacheError(
                f"The {name} that {teacher.name} gives for a sample depend on the rest of its "
                "batch. Look for BatchNorm without running statistics, or attention across the "
                "batch axis."
            )


def _difference(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm() / first.norm().clamp(min=1e-12))


def choose_embedding(teacher: Teacher, is_classifier: bool, purpose: str | None) -> str | None:
    """The layer that stands for a whole sample, which is never its logits.

    `purpose` is "probe" or "embedding" where one is needed; otherwise there may be none.
    """
    layers, model = teacher.layers, teacher.model
    states_head = model.has_head or bool(model.class_names)
    output = first_tensor(layers.output)
    if (
        teacher.candidates
        and PENULTIMATE in layers.by_name
        and (states_head or _ends_in_head(teacher))
    ):
        if states_head or is_classifier or purpose != "embedding":
            return PENULTIMATE
        if output is None or not _is_normalised(teacher, output):
            raise KdcacheError(
                f"{teacher.name} ends in a linear layer, which may give class logits or its "
                "embedding. Pass --embedding-layer penultimate for the first, or --embedding-layer "
                f"{layers.embedding(False).name} for the second."
            )
    elif purpose is None and is_classifier:
        return None
    elif states_head:
        raise KdcacheError(
            f"{teacher.name} shows only its logits, and no features before them. Give the model as "
            "a PyTorch module, or name a layer or an output with --embedding-layer."
        )
    return layers.embedding(False).name


def _ends_in_head(teacher: Teacher) -> bool:
    given = teacher.layers.head_output
    widths = {tensor[0].numel() for tensor in teacher.candidates.values()}
    return given is not None and given[0].numel() in widths


def _is_normalised(teacher: Teacher, output: Tensor) -> bool:
    """No classifier ends in a normalisation, as the models of faces do."""
    layers = teacher.layers
    after = [
        x.path for x in layers.by_name.values() if x.path and x.depth > layers[PENULTIMATE].depth
    ]
    norms = (nn.BatchNorm1d, nn.LayerNorm)
    is_unit = bool(((output.float().norm(dim=1) - 1).abs() < 1e-3).all())
    return is_unit or any(isinstance(layers.module.get_submodule(path), norms) for path in after)


def choose_patches(teacher: Teacher) -> str:
    """The last layer that has a vector for each place in the input."""
    layers = teacher.layers
    stages = find_stages(layers)
    outputs = [layers.by_name.get(path) for path, _ in tensors_in(layers.output)]
    alike = [
        layer
        for layer in (*layers.by_name.values(), *outputs[:1])
        if layer and stages and layer.shape == stages[-1].shape and layer.depth >= stages[-1].depth
    ]
    if not alike:
        raise KdcacheError(
            f"No feature map was found in {teacher.name} for the probe to read. Name one with "
            "--embedding-layer; see 'kdcache layers'."
        )
    # A transformer's tokens are read after its last normalisation.
    return (alike[-1] if alike[-1].layout.kind == "tokens" else stages[-1]).name
