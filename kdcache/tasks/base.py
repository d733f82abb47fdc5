"""What a task provides. The defaults are those of a classifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from kdcache import losses
from kdcache.config import RecipeName
from kdcache.errors import KdcacheError
from kdcache.models.taps import Layer, Layers, first_tensor, fixed_images
from kdcache.reading import LabelKind
from kdcache.specs import Layout, ModelKind, Preprocessing, TaskName
from kdcache.stream.batch import Batch

Scores = dict[str, Any]
Predictor = Callable[[Tensor], Any]


@dataclass
class Outputs:
    """A student's outputs in a training step."""

    raw: Any
    logits: Tensor | None
    own_loss: Tensor | None = None  # where the model computes its loss on labels itself


class Task(ABC):
    name: ClassVar[TaskName]
    recipe: ClassVar[RecipeName]
    metric: ClassVar[str]  # the score that ranks checkpoints and runs
    temperature: ClassVar[float] = 4.0
    labels: ClassVar[LabelKind] = "class"
    model_kind: ClassVar[ModelKind] = "classifier"
    is_dense: ClassVar[bool] = False  # whether labels have a place in the image
    output_name: ClassVar[str] = "logits"
    logits_rank: ClassVar[int] = 2
    logits_layout: ClassVar[str] = "vector"

    def check_augment(self, preset: str) -> None:
        if self.is_dense and preset == "strong":
            raise KdcacheError(
                f"The labels of {self.name} cannot follow the warps, erasing and mixing of "
                "--augment strong. Use imagenet, crop, shift-flip, shift or none."
            )

    def call(self, module: nn.Module, images: Tensor) -> Any:
        """The forward pass whose layers can be tapped, and whose output holds the logits."""
        return module(images)

    def trace(self, module: nn.Module, preprocessing: Preprocessing, name: str) -> Layers:
        device = next(iter((*module.parameters(), *module.buffers(), Tensor()))).device
        images = fixed_images(preprocessing.channels, preprocessing.size, device)
        return Layers(module, lambda batch: self.call(module, batch), images, name)

    def logits(self, output: Any) -> Tensor | None:
        if isinstance(output, Mapping):
            if "last_hidden_state" in output:  # a Hugging Face backbone
                return None
            output = next((output[key] for key in ("logits", "out") if key in output), output)
        found = first_tensor(output)
        return found if found is not None and found.dim() == self.logits_rank else None

    def classes_in(self, logits: Tensor) -> int:
        return logits.shape[self.layout.channel_axis]

    @property
    def layout(self) -> Layout:
        return Layout.model_validate({"kind": self.logits_layout})

    def logits_layer(self, layers: Layers) -> Layer | None:
        """A layer that holds the logits in less space than the model's output does."""
        return None

    def logits_encoding(self, chosen: str | None) -> str:
        return chosen or "fp16"

    def anchors(self, module: nn.Module, preprocessing: Preprocessing) -> str | None:
        """What two models must share for their logits to be comparable."""
        return None

    def step(self, module: nn.Module, batch: Batch) -> Outputs:
        output = self.call(module, batch.images)
        return Outputs(output, self.logits(output))

    def label_loss(self, outputs: Outputs, batch: Batch, smoothing: float) -> Tensor:
        assert outputs.logits is not None
        return losses.ce(
            outputs.logits, batch.labels, batch.mix_labels, batch.mix_weights, smoothing
        )

    def logits_loss(
        self, function: Callable[..., Tensor], module: nn.Module
    ) -> Callable[..., Tensor]:
        """A loss on logits, made to fit the shape that they have in this task."""
        return function

    def predictor(self, module: nn.Module, layers: Layers, has_logits: bool) -> Predictor:
        """From images to what `observe` and `describe` take."""
        return lambda images: self.logits(self.call(module, images))

    def exported(
        self, module: nn.Module, layers: Layers, has_logits: bool
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        """From images to the named outputs of an exported model."""
        predict = self.predictor(module, layers, has_logits)
        return lambda images: {self.output_name: predict(images)}

    @abstractmethod
    def observe(self, prediction: Any, batch: Batch) -> Any:
        """What `score` needs of one batch, small and on the host."""

    @abstractmethod
    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores: ...

    @abstractmethod
    def describe(self, prediction: Any, classes: Sequence[str]) -> list[Scores]:
        """A batch's predictions as plain data."""
