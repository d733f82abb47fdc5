"""The student, its adaptors and the weighted sum of losses, as one module."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, reason, unknown
from kdcache.losses import BatchTransformer, FeatureAdaptor
from kdcache.losses.catalogue import Term
from kdcache.losses.forms import as_map, reduce, to_common_size
from kdcache.models.taps import Layer, run_tapped
from kdcache.specs import Form, Layout
from kdcache.store.manifest import LOGITS
from kdcache.stream.batch import Batch
from kdcache.tasks.base import Outputs, Task
from kdcache.training.terms import Supply

_FROM_BATCH = ("labels", "mix_labels", "mix_weights")


class _BoundTerm(nn.Module):
    """One loss with everything that it needs to find its inputs."""

    def __init__(
        self, term: Term, function: Callable[..., Tensor], options: dict[str, Any], supply: Supply
    ) -> None:
        super().__init__()
        self.term, self.function, self.options = term, function, options
        parameters = inspect.signature(term.loss.function).parameters
        self.from_batch = [name for name in _FROM_BATCH if name in parameters]
        self.layer: Layer | None = None
        self.array = LOGITS
        self.adaptor: nn.Module = nn.Identity()
        if term.student_layer and term.teacher_layer and not isinstance(term.loss.takes, str):
            self.layer = supply.student[term.student_layer]
            self.array = supply.array_for(term.loss, term.teacher_layer) or ""
            self.spec = spec = supply.features[self.array]
            self.is_reduced = spec.form != "map"
            self.form: Form = spec.form if spec.form and self.is_reduced else term.loss.takes[0]
            if term.loss.adaptor == "project":
                example = self._teacher(torch.zeros(1, *spec.shape, device="meta"))
                self.adaptor = FeatureAdaptor(self.layer.channels, example.shape[1])
            elif term.loss.adaptor == "transformer":
                self.adaptor = BatchTransformer(self.layer.channels)

    def _in_form(self, output: Tensor, layout: Layout) -> Tensor:
        return (
            as_map(output, layout)
            if self.form == "map"
            else reduce(output.float(), self.form, layout)
        )

    def _teacher(self, cached: Tensor) -> Tensor:
        return cached if self.is_reduced else self._in_form(cached, self.spec.layout)

    def forward(self, outputs: Outputs, tapped: Mapping[str, Tensor], batch: Batch) -> Tensor:
        options = self.options | {name: getattr(batch, name) for name in self.from_batch}
        if self.layer is None:
            return self.function(outputs.logits, batch.logits, **options)
        ours = self._in_form(tapped[self.layer.name], self.layer.layout)
        theirs = self._teacher(batch.features[self.array])
        if self.term.loss.adaptor and self.form == "map":
            ours, theirs = to_common_size(ours, theirs)
        return self.function(self.adaptor(ours), theirs, **options)


class Objective(nn.Module):
    def __init__(
        self,
        student: nn.Module,
        task: Task,
        terms: Sequence[Term],
        supply: Supply,
        temperature: float,
        label_smoothing: float,
        loss_options: Mapping[str, Mapping[str, Any]],
    ) -> None:
        super().__init__()
        self.student, self.task = student, task
        for name in loss_options.keys() - {term.name for term in terms}:
            raise unknown("loss in loss_options", name, [term.name for term in terms])
        on_labels = [term for term in terms if term.loss.takes == "labels"]
        on_teacher = [term for term in terms if term.loss.takes != "labels"]
        self.terms = on_labels + on_teacher
        self.label_smoothing = loss_options.get("ce", {}).get("label_smoothing", label_smoothing)
        self.uses_labels = bool(on_labels)
        bound = []
        for term in on_teacher:
            function = term.loss.function
            options = _options(term, temperature, loss_options.get(term.name, {}))
            if term.loss.takes == "logits":
                function = task.logits_loss(function, student)
            bound.append(_BoundTerm(term, function, options, supply))
        self.bound = nn.ModuleList(bound)
        self.layers = list({term.layer.name: term.layer for term in bound if term.layer}.values())
        self.arrays = list(dict.fromkeys(term.array for term in bound))  # all that must be read
        self.weights: Tensor
        weights = torch.tensor([term.weight for term in self.terms], dtype=torch.float32)
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weighted sum, and each term's value before its weight."""
        tapped: dict[str, Tensor] = {}
        stepped: list[Outputs] = []

        def step() -> Any:
            stepped.append(self.task.step(self.student, batch))
            return stepped[0].raw

        def keep(layer: Layer, tensor: Tensor) -> None:
            tapped[layer.name] = tensor.clone()

        run_tapped(self.student, step, self.layers, keep)
        outputs = stepped[0]
        values = (
            [self.task.label_loss(outputs, batch, self.label_smoothing)] if self.uses_labels else []
        )
        for term, bound in zip(self.terms[len(values) :], self.bound, strict=True):
            try:
                values.append(bound(outputs, tapped, batch).float().reshape(()))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a user's loss, or a bad option, can raise anything
                raise KdcacheError(f"The loss {term.label} failed ({reason(error)}).") from error
        stacked = torch.stack(values)
        return (stacked * self.weights).sum(), stacked.detach()


def _options(term: Term, temperature: float, given: Mapping[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(term.loss.function).parameters)[2:]
    accepted = [name for name in parameters if name not in _FROM_BATCH]
    for name in given.keys() - accepted:
        raise unknown(f"option of the loss {term.name}", name, accepted)
    return ({"temperature": temperature} if "temperature" in accepted else {}) | dict(given)
