"""A loss on one of a student's layers, for a training loop of the user's own."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from kdcache.config import DEFAULT_MEMORY
from kdcache.errors import KdcacheError
from kdcache.inputs.base import Prepared
from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import parse_term
from kdcache.models.model import Architecture, Model
from kdcache.models.taps import Layer, tapping
from kdcache.stream.dataset import CachedDataset
from kdcache.stream.moments import moments_of
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Network, Targets
from kdcache.training.objective import bind
from kdcache.training.terms import Supply, resolve_terms


class LayerLoss(nn.Module):
    """Compares a layer of `student` with a cached feature, whatever their widths and layouts.

    Call it with a batch, after the student has run on that batch. Its parameters are those of its
    adaptor, and go to the optimiser with the student's. `options` are the loss's own.
    """

    def __init__(
        self,
        dataset: CachedDataset,
        student: nn.Module,
        layer: str,
        feature: str,
        loss: str = "fitnet",
        **options: Any,
    ) -> None:
        super().__init__()
        cache, task = dataset.cache, get_task(dataset.cache.spec.task)
        name = cache.feature_name(feature)
        model = Model(student, Architecture(name=type(student).__name__))
        layers = task.trace(Prepared(model, dataset.preprocessing))
        supply = Supply(
            task,
            Network(student, layers, 0, None),
            Targets(cache.labels.rows, None),
            features={name: cache.arrays[name]},
            moments=lambda array, form: moments_of(cache, array, form, DEFAULT_MEMORY),
        )
        [term] = resolve_terms([parse_term(f"{loss}@{layer}:{name}")], task.recipe, supply)
        self.term = bind(term, supply, task.temperature, options).to(layers.inputs.device)
        self._name, self._tapped = name, dict[str, Tensor]()
        self._hooks = _tap(student, self.term.layer or layers[layer], self._tapped)

    def forward(self, batch: Batch) -> Tensor:
        if self._name not in batch.features:
            raise KdcacheError(f"The batch lacks {self._name}. Add it to the Dataset's features.")
        if not self._tapped:
            raise KdcacheError("Run the student on the batch first, and then call the LayerLoss.")
        value: Tensor = self.term(None, self._tapped, batch)
        self._tapped.clear()
        return value

    def remove(self) -> None:
        """Take its hooks off the student, as before saving or exporting the whole module."""
        self._hooks.close()


def _tap(student: nn.Module, layer: Layer, tapped: dict[str, Tensor]) -> ExitStack:
    hooks, one_pass, finishers = ExitStack(), ExitStack(), list[Callable[[Any], None]]()

    def keep(layer: Layer, tensor: Tensor) -> None:
        tapped[layer.name] = tensor.clone()

    def begin(*_: Any) -> None:
        one_pass.close()  # of a pass that failed
        finishers[:] = [one_pass.enter_context(tapping(student, [layer], keep))]

    def end(_: nn.Module, inputs: Any, output: Any) -> None:
        with one_pass:
            finishers[0](output)

    hooks.enter_context(student.register_forward_pre_hook(begin))
    hooks.enter_context(student.register_forward_hook(end))
    return hooks
