"""The student, its adaptors and the weighted sum of losses, as one module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, reason, unknown
from kdcache.inputs.batch import Batch
from kdcache.losses import BatchTransformer, FeatureAdaptor
from kdcache.losses.catalogue import LOSSES, Term
from kdcache.losses.forms import as_map, reduce, to_common_size
from kdcache.models.int8_simulation import Int8Simulation
from kdcache.models.taps import Layer, tapping
from kdcache.padding import mask_of
from kdcache.specs import Form, Layout
from kdcache.store.manifest import LOGITS, ArraySpec
from kdcache.tasks.common.base import Outputs
from kdcache.training.terms import Supply

Options = Mapping[str, Any]


class BoundTerm(nn.Module):
    """One loss with everything that it needs to find its inputs."""

    array: str | None = None  # of the cache
    layer: Layer | None = None  # of the student

    def __init__(self, term: Term, options: Options) -> None:
        super().__init__()
        self.term, self.options = term, options

    def compare(self, ours: Tensor | None, theirs: Tensor | None, batch: Batch) -> Tensor:
        read = {name: getattr(batch, name) for name in self.term.loss.reads}
        return self.term.loss.function(ours, theirs, **self.options, **read)


class OnLabels(BoundTerm):
    def __init__(self, term: Term, options: Options, supply: Supply) -> None:
        super().__init__(term, options)
        smoothing = options.get("label_smoothing", supply.targets.smoothing)
        targets = replace(supply.targets, smoothing=smoothing)
        self.loss = supply.task.label_loss(supply.student, targets)

    def forward(self, outputs: Outputs, tapped: Mapping[str, Tensor], batch: Batch) -> Tensor:
        return self.loss(outputs, batch)


class OnLogits(BoundTerm):
    array = LOGITS

    def forward(self, outputs: Outputs, tapped: Mapping[str, Tensor], batch: Batch) -> Tensor:
        return self.compare(outputs.logits, batch.logits, batch)


class OnLayers(BoundTerm):
    array: str
    layer: Layer
    mean: Tensor | None
    deviation: Tensor | None

    def __init__(self, term: Term, options: Options, supply: Supply) -> None:
        super().__init__(term, options)
        assert term.student_layer and term.teacher_layer and not isinstance(term.loss.takes, str)
        self.layer = supply.student.layers[term.student_layer]
        self.array = supply.array_for(term.loss, term.teacher_layer) or ""
        self.spec = spec = supply.features[self.array]
        self.is_reduced = spec.form != "map"
        self.form: Form = spec.form if spec.form and self.is_reduced else term.loss.takes[0]
        if self.form == "distribution":
            self.layer = self.layer.attention()
        _check_pair(term, self.layer, spec, self.form)
        example = self._teacher(
            torch.zeros(1, *spec.shape), torch.ones(1, spec.shape[0], dtype=torch.bool)
        )
        self.adaptor: nn.Module = nn.Identity()
        if term.loss.adaptor == "project":
            self.adaptor = FeatureAdaptor(self.layer.channels, example.shape[1])
        elif term.loss.adaptor == "linear":
            self.adaptor = nn.Linear(self.layer.channels, example.shape[1])
        elif term.loss.adaptor == "transformer":
            self.adaptor = BatchTransformer(self.layer.channels)
        moments: Sequence[Tensor | None] = (None, None)
        if supply.moments and term.loss.is_standardised:
            shape = (-1, *[1] * (example.dim() - 2))
            moments = [x.view(shape) for x in supply.moments(self.array, self.form)]
        for name, values in zip(("mean", "deviation"), moments, strict=True):
            self.register_buffer(name, values, persistent=False)

    def _in_form(self, output: Tensor, layout: Layout, mask: Tensor | None) -> Tensor:
        if self.form == "map":
            return as_map(output, layout, mask)
        return reduce(output.float(), self.form, layout, mask)

    def _teacher(self, cached: Tensor, mask: Tensor | None) -> Tensor:
        return cached if self.is_reduced else self._in_form(cached, self.spec.layout, mask)

    def forward(
        self, outputs: Outputs | None, tapped: Mapping[str, Tensor], batch: Batch
    ) -> Tensor:
        mask = mask_of(batch.inputs)
        ours = self._in_form(tapped[self.layer.name], self.layer.layout, mask)
        theirs = self._teacher(batch.features[self.array], mask)
        if self.term.loss.adaptor and self.form == "map":
            ours, theirs = to_common_size(ours, theirs)
        if self.mean is not None and self.deviation is not None:
            theirs = (theirs - self.mean).div_(self.deviation)
        return self.compare(self.adaptor(ours), theirs, batch)

    def projection(self) -> dict[str, Tensor]:
        """The adaptor as one linear map into the teacher's own units, if it is one."""
        if not isinstance(self.adaptor, nn.Linear):
            return {}
        weight, bias = self.adaptor.weight, self.adaptor.bias
        if self.mean is None or self.deviation is None:
            return {"weight": weight, "bias": bias}
        return {
            "weight": weight * self.deviation[:, None],
            "bias": bias * self.deviation + self.mean,
        }


def _check_pair(term: Term, ours: Layer, theirs: ArraySpec, form: Form) -> None:
    are_texts = {layout.kind == "sequence" for layout in (ours.layout, theirs.layout)}
    if True in are_texts and term.loss.needs_positions and form != "distribution":
        raise KdcacheError(
            f"--loss {term.label} compares places in an image. Use fitnet or attention_kl."
        )
    if len(are_texts) > 1 and form != "pooled":
        raise KdcacheError(f"--loss {term.label} compares tokens, so both layers must give them.")
    if form == "distribution" and True not in are_texts and ours.shape != theirs.shape:
        raise KdcacheError(
            f"--loss {term.label} needs as many tokens in both models, and they have "
            f"{ours.shape[0]} and {theirs.shape[0]}. Match them with --image-size."
        )


def bind(term: Term, supply: Supply, temperature: float, given: Options) -> BoundTerm:
    for name in given.keys() - set(term.loss.options):
        raise unknown(f"option of the loss {term.name}", name, term.loss.options)
    for name, value in given.items():
        if isinstance(value, str) and term.name in LOSSES:
            raise KdcacheError(
                f"loss_options.{term.name}.{name} is the text {value!r}. Remove its quotes."
            )
    options = ({"temperature": temperature} if "temperature" in term.loss.options else {}) | dict(
        given
    )
    if term.loss.takes == "logits":
        return OnLogits(term, options)
    return (OnLayers if term.loss.is_on_layers else OnLabels)(term, options, supply)


class Objective(nn.Module):
    weights: Tensor

    def __init__(
        self,
        supply: Supply,
        terms: Sequence[Term],
        temperature: float,
        loss_options: Mapping[str, Options],
        frozen: Sequence[nn.Module] = (),
        int8: Int8Simulation | None = None,
    ) -> None:
        """`frozen` are parts of the student that stay in eval mode."""
        super().__init__()
        self.task, self.network, self.terms = supply.task, supply.student, list(terms)
        self.student, self._frozen = supply.student.module, tuple(frozen)
        self.int8 = int8  # its ranges are learnt, saved and undone with the rest
        bound = [bind(t, supply, temperature, loss_options.get(t.name, {})) for t in terms]
        self.bound, self._bound = nn.ModuleList(bound), tuple(bound)
        self.layers = list({term.layer.name: term.layer for term in bound if term.layer}.values())
        self.arrays = list(dict.fromkeys(term.array for term in bound if term.array))
        weights = [1.0 if term.weight is None else term.weight for term in terms]
        self.register_buffer("weights", torch.tensor(weights), persistent=False)

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for part in self._frozen:
            part.eval()
        return self

    def values(self, batch: Batch) -> list[Tensor]:
        """Each term's, before its weight."""
        tapped: dict[str, Tensor] = {}

        def keep(layer: Layer, tensor: Tensor) -> None:
            tapped[layer.name] = tensor.clone()

        with tapping(self.student, self.layers, keep) as finish:
            outputs = self.task.step(self.network, batch)
            finish(outputs.raw)
        values = []
        for bound in self._bound:
            try:
                values.append(bound(outputs, tapped, batch).float().reshape(()))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a user's loss, or a bad option, can raise anything
                raise KdcacheError(
                    f"The loss {bound.term.label} failed ({reason(error)})."
                ) from error
        return values

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weighted sum, and each term's value before its weight."""
        stacked = torch.stack(self.values(batch))
        return (stacked * self.weights).sum(), stacked.detach()

    def companions(self) -> dict[str, dict[str, Tensor]]:
        """What is saved beside the student's weights."""
        return {"projection": self.projection(), "int8": self.int8.saved() if self.int8 else {}}

    def projection(self) -> dict[str, Tensor]:
        """From the student's embedding to the teacher's, if a term learns that."""
        terms = (
            x for x in self._bound if isinstance(x, OnLayers) and x.layer == self.network.embedding
        )
        return next(filter(None, (term.projection() for term in terms)), {})
