"""Putting trained weights into a model whose head may differ from theirs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from kdcache.errors import reason, unknown
from kdcache.models import heads
from kdcache.models.blueprints import Blueprint
from kdcache.models.checkpoints import find_weights, under
from kdcache.models.classes import numbered
from kdcache.models.hubs import from_transformers
from kdcache.models.model import Model
from kdcache.models.runs import RunInfo, parse_run
from kdcache.models.weights import load_strictly, load_tensors, misfit

_ANY_COUNT = 10  # for a model that is built only to see the shape of its head
_POSITIONS = ("pos_embed", "pos_embedding", "position_embeddings", "position_embedding.weight")


@dataclass(frozen=True)
class WeightsFile:
    origin: str
    tensors: dict[str, Tensor]
    run: RunInfo | None  # if kdcache saved them

    @staticmethod
    def read(spec: str | Path) -> "WeightsFile":
        """From FILE, or FILE#KEY."""
        origin = os.fspath(spec)
        file, key = origin, ""
        if "#" in origin and not Path(origin).exists():
            file, _, key = origin.rpartition("#")
        tensors, notes = load_tensors(Path(file))
        chosen = under(tensors, f"{key}.") if key else tensors
        if key and not chosen:
            raise unknown(f"key of {file}", key, sorted({x.partition(".")[0] for x in tensors}))
        return WeightsFile(origin, chosen, parse_run(notes) if "architecture" in notes else None)

    def named_for(self, model: Model) -> dict[str, Tensor]:
        found = find_weights(model.module, self.tensors, self.origin)
        if not model.architecture.hub_config:
            return found
        try:
            return from_transformers.translate(model.module, found)
        except Exception as error:  # transformers raises many types
            raise misfit(self.origin, reason(error)) from error


def with_foreign_weights(
    blueprint: Blueprint, file: WeightsFile, hint: int | None, size: tuple[int, int] | None
) -> Model:
    """The model with as many classes as its weights have."""
    guess = hint or (blueprint.factory.default_classes if blueprint.factory else 0) or _ANY_COUNT
    model = blueprint.build(guess)
    tensors = file.named_for(model)
    count = heads.classes_in(tensors, model.module, guess)
    if blueprint.takes_classes and count != guess and (count or blueprint.can_be_headless):
        model = blueprint.build(count)
        tensors = file.named_for(model)
    load_strictly(model.module, tensors, file.origin)
    # A table of positions loads only at the size that it was trained at, and an SSD has one size.
    pinned = blueprint.kind == "detector" or any(name.endswith(_POSITIONS) for name in tensors)
    known = size is not None or blueprint.is_builtin or (model.fixed_size and pinned)
    return replace(model, size_is_known=known)


def _head_names(model: Model, blueprint: Blueprint, count: int) -> set[str]:
    """For a model with no head, the names that its head would have."""
    if blueprint.takes_classes:
        narrow = model if count else blueprint.build(_ANY_COUNT)
        return heads.head_names(narrow.module, blueprint.build((count or _ANY_COUNT) + 1).module)
    # A model that cannot be built another way has a head if its last layer looks like one.
    layer, own = heads.last_layer(model.module), model.module.state_dict()
    names = {name for name in own if name.rpartition(".")[0] == layer}
    return names if all(own[name].shape[:1] == (count,) for name in names) else set()


def _beside_the_head(model: Model, blueprint: Blueprint) -> set[str]:
    """The tensors that the model has only with a head, or only without, such as a pooler's."""
    if model.architecture.hub_config:
        return from_transformers.added_to_backbones(model.module)
    if not blueprint.can_be_headless:
        return set()
    bare, headed = (blueprint.build(count).module.state_dict() for count in (0, _ANY_COUNT))
    return bare.keys() ^ headed.keys()


def start_from_file(
    model: Model, blueprint: Blueprint, file: WeightsFile, classes: Sequence[str]
) -> None:
    tensors, head = file.named_for(model), _head_names(model, blueprint, len(classes))
    own = model.module.state_dict()
    # With no classes, what a factory leaves in the place of a head is part of its embedding.
    fitting = {x for x in head & own.keys() & tensors.keys() if own[x].shape == tensors[x].shape}
    skipped = head if classes else head - fitting
    if unshared := (own.keys() ^ tensors.keys()) - head:
        skipped = skipped | (unshared & _beside_the_head(model, blueprint))
    load_strictly(model.module, tensors, file.origin, skip=skipped)
    if classes:
        _start_head(
            model, blueprint, head, tensors, file.run.classes if file.run else None, classes
        )


def start_from_hub(model: Model, blueprint: Blueprint, classes: Sequence[str]) -> None:
    if model.has_published_head and list(classes) in (model.class_names, numbered(len(classes))):
        return
    # From the configuration that is already here, so that nothing is fetched again.
    head = _head_names(model, replace(blueprint, architecture=model.architecture), len(classes))
    own = model.module.state_dict()
    published = {name: own[name].clone() for name in head if model.has_published_head}
    _start_head(model, blueprint, head, published, model.class_names, classes)


def _start_head(
    model: Model,
    blueprint: Blueprint,
    head: set[str],
    trained: dict[str, Tensor],
    trained_classes: Sequence[str] | None,
    classes: Sequence[str],
) -> None:
    if blueprint.kind != "detector":  # whose biases hold the prior that objects are rare
        heads.zero_head(model.module, head)
    heads.keep_rows(model.module, head, trained, trained_classes, classes)
