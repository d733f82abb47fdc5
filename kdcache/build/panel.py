"""The teachers of a cache, which together give its arrays. Most caches have one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kdcache.build.outputs import as_logits
from kdcache.build.teacher import Feature, Teacher, teaching
from kdcache.config import TeacherOptions, by_option
from kdcache.errors import KdcacheError
from kdcache.inputs.scan import Samples
from kdcache.models.placement import Placement
from kdcache.specs import Place, Speedup, is_there
from kdcache.store.manifest import LOGITS
from kdcache.store.spec import CacheSpec, TeacherSpec
from kdcache.tasks.common.base import Task
from kdcache.transfer import to_device


@dataclass(frozen=True)
class Named:
    """A teacher as the user named it."""

    spec: Any
    options: TeacherOptions

    @property
    def weights(self) -> str | None:
        return next(iter(self.options.weights), None)


def named_teachers(teacher: Any, options: Mapping[str, Any]) -> list[Named]:
    """`teacher` is a model, or a list of them. In a table, a `model` comes with its own options."""
    listed = list(teacher) if isinstance(teacher, list | tuple) else [teacher]
    shared = {key: value for key, value in options.items() if key in TeacherOptions.model_fields}
    weights = shared.pop("weights", ()) or [None] * len(listed)
    if not listed or len(weights) != len(listed):
        raise KdcacheError(
            f"There are {len(listed)} --teacher and {len(weights)} --weights. Give one file for "
            "each teacher, in the same order, or describe each in a [[teacher]] table of a "
            "--config file."
        )
    named = []
    for item, file in zip(listed, weights, strict=True):
        own = by_option(item.items()) if isinstance(item, Mapping) else {"model": item}
        if (spec := own.pop("model", None)) is None:
            raise KdcacheError("A teacher's table needs a key 'model', which names it.")
        named.append(Named(spec, TeacherOptions.parse(shared | {"weights": file} | own)))
    return named


def with_stored_weights(named: Named, stored: TeacherSpec | None, home: object) -> Named:
    if named.weights or stored is None or stored.weights_file is None:
        return named
    if not is_there(file := stored.weights_file.find(home)):
        raise KdcacheError(
            f"The teacher's weights were in {file}, which is missing. Give --weights."
        )
    return replace(named, options=named.options.model_copy(update={"weights": (file,)}))


def weights_place(named: Named, home: object) -> Place | None:
    return Place.of(Path(named.weights).expanduser().absolute(), home) if named.weights else None


def load(
    stack: ExitStack,
    named: Named,
    number: int,
    task: Task,
    placement: Placement,
    is_backbone: bool,
    classes: int | None,
    samples: Callable[[], Samples] | None,
    stored: TeacherSpec | None,
) -> Teacher:
    """It is handed back when `stack` closes. A backbone's own head, if it has one, is not used."""
    wanted = task.wanted(named.spec)
    prepared = task.input.teacher(
        replace(wanted, kind="classifier") if is_backbone else wanted,
        stored.asked_classes if stored else classes,
        named.weights,
        named.options,
        samples,
        stored.preprocessing if stored else None,
    )
    return stack.enter_context(teaching(prepared, task, placement, number))


def owner(teachers: Sequence[Teacher], feature: str) -> Teacher:
    return next(teacher for teacher in teachers[::-1] if feature.startswith(teacher.prefix))


@dataclass(frozen=True)
class Panel:
    teachers: Sequence[Teacher]
    spec: CacheSpec

    @staticmethod
    def of(
        stack: ExitStack,
        named: Sequence[Named],
        spec: CacheSpec,
        task: Task,
        placement: Placement,
        home: object,
    ) -> "Panel":
        """The teachers of a cache whose spec is settled."""
        if len(named) != len(spec.teachers):
            raise KdcacheError(
                f"{home} has {len(spec.teachers)} teachers. Give each as --teacher, in the same "
                "order."
            )
        teachers = [
            load(
                stack,
                with_stored_weights(one, stored, home),
                number,
                task,
                placement,
                spec.has_fitted_head,
                None,
                None,
                stored,
            )
            for number, (one, stored) in enumerate(zip(named, spec.teachers, strict=True))
        ]
        return Panel(teachers, spec)

    @property
    def task(self) -> Task:
        return self.teachers[0].task

    @property
    def device(self) -> torch.device:
        return self.teachers[0].placement.device

    def feature(self, name: str) -> Feature:
        return owner(self.teachers, name).feature(name)

    @cached_property
    def _orders(self) -> list[Tensor | None]:
        orders = (own.logits and own.logits.order for own in self.spec.teachers)
        return [to_device(torch.tensor(order), self.device) if order else None for order in orders]

    def _asked_of(self, number: int, names: Collection[str]) -> tuple[list[Feature], str | None]:
        """One teacher's features among the named arrays, and the output that holds its logits."""
        teacher, logits = self.teachers[number], self.spec.teachers[number].logits
        own = [name for name in names if name != LOGITS and owner(self.teachers, name) is teacher]
        features = [teacher.feature(name) for name in own]
        if LOGITS not in names or logits is None:
            return features, None
        return features, logits.output or next(iter(teacher.candidates))

    def sped_up(self, ways: Sequence[Speedup], names: Collection[str], batch: int) -> "Panel":
        """For the named arrays, in batches that mostly have `batch` rows."""
        teachers = [
            teacher.sped_up(ways, *self._asked_of(number, names), batch)
            for number, teacher in enumerate(self.teachers)
        ]
        return Panel(teachers, self.spec)

    def run_one(self, number: int, inputs: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """One teacher's part of the named arrays, with its logits as the cache orders them."""
        teacher, logits = self.teachers[number], self.spec.teachers[number].logits
        features, output = self._asked_of(number, names)
        outputs = teacher.run(inputs, features, output) if features or output else {}
        if output is None or logits is None:
            return outputs
        values, order = as_logits(outputs[LOGITS], logits.gives, self.task), self._orders[number]
        with teacher.placement.autocast():
            values = self.task.stored_logits(teacher.prepared, inputs, values, self.spec.logits)
        return outputs | {LOGITS: values if order is None else values.index_select(1, order)}

    def run(self, inputs: Sequence[Tensor], names: Collection[str]) -> dict[str, Tensor]:
        """`inputs` are the same views, each as one teacher takes them."""
        parts = [self.run_one(number, own, names) for number, own in enumerate(inputs)]
        outputs = {name: values for part in parts for name, values in part.items()}
        if len(parts) > 1 and LOGITS in outputs:
            outputs[LOGITS] = self.task.mean_logits([part[LOGITS] for part in parts])
        return outputs
