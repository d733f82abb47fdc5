"""From a MODEL argument and an architecture to a freshly built model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kdcache.errors import KdcacheError
from kdcache.models import builtins, hubs
from kdcache.models.describing import describe
from kdcache.models.factories import Factory
from kdcache.models.model import Architecture, Model
from kdcache.models.widths import narrow
from kdcache.specs import ModelKind


def is_named(name: str) -> bool:
    """Whether kdcache can build this model without running anyone's code."""
    return builtins.is_builtin(name) or hubs.is_hub_name(name)


@dataclass(frozen=True)
class Blueprint:
    """A model that can be built with any number of classes."""

    architecture: Architecture
    kind: ModelKind
    factory: Factory | None = None

    @staticmethod
    def of(spec: Any, kind: ModelKind, like: Architecture | None = None) -> "Blueprint":
        """`like` is how a run built the same model."""
        name = os.fspath(spec) if isinstance(spec, str | os.PathLike) else ""
        if name and not is_named(name) and Path(name, "config.json").is_file():
            name = f"hf:{name}"
        factory = None if is_named(name) else Factory.of(spec)
        identity = {"name": factory.name if factory else name, "is_code": factory is not None}
        like = like or Architecture(name="", auxiliary_heads=False)
        if not name.startswith("hf:"):
            like = like.model_copy(update={"hub_config": None, "pooling": None})
        return Blueprint(like.model_copy(update=identity), kind, factory)

    @property
    def is_builtin(self) -> bool:
        return not self.factory and builtins.is_builtin(self.architecture.name)

    @property
    def takes_classes(self) -> bool:
        return not self.factory or self.factory.takes_classes

    @property
    def can_be_headless(self) -> bool:
        needs_classes = self.factory is not None and self.factory.needs_classes
        return self.kind == "classifier" and self.takes_classes and not needs_classes

    def but(self, **changes: Any) -> "Blueprint":
        return replace(self, architecture=self.architecture.model_copy(update=changes))

    def build(self, classes: int | None, pretrained: bool = False, seed: int = 0) -> Model:
        if self.factory:
            classes = classes if classes and self.takes_classes else None
        wanted = self.architecture.model_copy(update={"classes": classes})
        # Seeded, so that a rerun builds the same model; forked, to keep the caller's stream.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if self.factory:
                model = describe(self.factory.make(classes), wanted)
                model = replace(model, has_head=bool(classes) and not model.headless)
            elif self.is_builtin:
                model = _builtin(wanted, self.kind)
            else:
                model = hubs.load(wanted, self.kind, pretrained)
        narrow(model.module, wanted.widths)
        return model


def _builtin(wanted: Architecture, kind: ModelKind) -> Model:
    if kind != "classifier":
        raise KdcacheError(f"{wanted.name} is a classifier. For a {kind}, see docs/tasks.md.")
    if not wanted.size:
        raise KdcacheError(f"{wanted.name} was not the model of this run. Check the model's name.")
    classes = wanted.classes or 0
    module = builtins.build(wanted.name, classes, wanted.channels, wanted.size)
    return Model(module, wanted, headless=not classes, has_head=bool(classes), fixed_size=True)
