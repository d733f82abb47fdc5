"""What a task provides. The defaults are those of a classifier."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdcache import losses
from kdcache.errors import KdcacheError, import_extra
from kdcache.inputs.base import Input, Prepared, Wanted
from kdcache.inputs.batch import Batch
from kdcache.inputs.image.kind import IMAGES
from kdcache.losses.catalogue import Loss
from kdcache.models.taps import Layer, Layers, tensors_in
from kdcache.padding import trimmed
from kdcache.reading import LabelKind
from kdcache.specs import Form, Head, Layout, ModelKind
from kdcache.store.arrays import Array
from kdcache.tasks.common.evidence import Evidence, doubt_votes

Scores = dict[str, Any]
Predictor = Callable[[Tensor], Any]
Moments = tuple[Tensor, Tensor]  # each channel's mean and deviation


@dataclass(frozen=True)
class Network:
    """A model as a task runs it."""

    module: nn.Module
    layers: Layers
    classes: int  # the number of its logits; 0 if it has none
    embedding: Layer | None


@dataclass(frozen=True)
class Outputs:
    """A student's outputs in a training step."""

    raw: Any
    logits: Tensor | None
    own_loss: Tensor | None = None  # where the model computes its loss on labels itself


@dataclass(frozen=True)
class Targets:
    """What a run knows of its targets before it starts."""

    labels: Array  # of the samples that it trains on
    teacher: Moments | None  # of the teacher's logits
    smoothing: float = 0.0
    balance: bool = False


LabelLoss = Callable[[Outputs, Batch], Tensor]


class Task(ABC):
    name: ClassVar[str]
    metric: ClassVar[str]  # the score that ranks checkpoints and runs
    lower_is_better: ClassVar[bool] = False
    recipe: ClassVar[str] = "standard"
    temperature: ClassVar[float] = 2.0
    layer_strength: ClassVar[float] = 1.0  # of their measured weight, what losses on layers get
    batch_size: ClassVar[int | None] = None  # where the input's usual one would be too large
    extras: ClassVar[Mapping[str, str]] = {}  # the extra that installs each module that scores need

    input: ClassVar[Input] = IMAGES
    labels: ClassVar[LabelKind] = "class"
    fewest_classes: ClassVar[int] = 2
    labels_are_placed: ClassVar[bool] = (
        False  # they have a place in the sample, and follow its view
    )
    # An open set is scored on classes that it has never seen, so its models need no logits.
    is_open_set: ClassVar[bool] = False

    model_kind: ClassVar[ModelKind] = "classifier"
    output_name: ClassVar[str] = "logits"
    output_meaning: ClassVar[str] = "(batch, classes), before the softmax"
    layout: ClassVar[Layout] = Layout(kind="vector")  # of the logits
    activation: ClassVar[Literal["softmax", "sigmoid"] | None] = "softmax"
    heads: ClassVar[tuple[Head, ...]] = ("teacher", "probe", "subset", "zero-shot")
    unnamed_logits: ClassVar[str | None] = None  # their output, where they are no named classes
    has_onnx: ClassVar[bool] = True
    probe_form: ClassVar[Form] = "pooled"
    # What of a teacher is scored: what the cache stores, or its own `predictor`.
    scored: ClassVar[Literal["logits", "embedding", "predictor"]] = "logits"

    def gain(self, score: float, other: float) -> float:
        """How much better `score` is than `other`."""
        return other - score if self.lower_is_better else score - other

    def inference_batch(self, preprocessing: Any, device: torch.device) -> int:
        return self.input.inference_batch(preprocessing, device)

    def check_extras(self) -> None:
        for module, extra in self.extras.items():
            import_extra(module, extra)

    # Running a model

    def wanted(self, spec: Any) -> Wanted:
        return Wanted(spec, self.model_kind, self.labels)

    def call(self, module: nn.Module, inputs: Tensor) -> Any:
        """The forward pass whose layers can be tapped, and whose output holds the logits."""
        return module(inputs)

    def trace(self, prepared: Prepared) -> Layers:
        module = prepared.model.module
        device = next(iter((*module.parameters(), *module.buffers(), Tensor()))).device
        inputs = trimmed(self.input.example(prepared.preprocessing)).to(device)
        return Layers(module, lambda batch: self.call(module, batch), inputs, prepared.model.name)

    def network(self, prepared: Prepared, classes: int) -> Network:
        """A student. It needs a logit for each class, unless the task can do without."""
        layers = self.trace(prepared)
        has_logits = bool(classes) and self.logits(layers.output, classes) is not None
        if classes and not has_logits and not self.is_open_set:
            widths = [self.classes_in(found) for found in self.candidates(layers.output).values()]
            raise KdcacheError(
                f"{prepared.model.name} gives {next(iter(widths), 0)} {self.name} logits, and "
                f"there are {classes} classes. Give its factory a num_classes parameter, or check "
                "--task."
            )
        embedding = layers.embedding(has_logits or prepared.model.has_head)
        return Network(prepared.model.module, layers, classes * has_logits, embedding)

    def candidates(self, output: Any) -> dict[str, Tensor]:
        """The parts of a model's output that could be its logits, by their paths."""
        if isinstance(output, Mapping) and "last_hidden_state" in output:  # a Hugging Face backbone
            return {}
        rank = {"vector": 2, "tokens": 3}.get(self.layout.kind, 4)
        found = {path: tensor for path, tensor in tensors_in(output) if tensor.dim() == rank}
        named = {k: v for k, v in found.items() if k in ("output.logits", "output.out")}
        return named or found

    def logits(self, output: Any, classes: int) -> Tensor | None:
        """A student's: whichever output is trained as its logits is read as them ever after."""
        found = self.candidates(output).values()
        return next((tensor for tensor in found if self.classes_in(tensor) == classes), None)

    def classes_in(self, logits: Tensor) -> int:
        return logits.shape[self.layout.channel_axis]

    def logits_layer(self, layers: Layers, logits: Tensor) -> Layer | None:
        """A layer that holds the logits in less space than the model's output does."""
        return None

    def logits_encoding(self, chosen: str | None) -> str:
        return chosen or "fp16"

    def stored_logits(
        self, prepared: Prepared, inputs: Tensor, values: Tensor, chosen: str | None
    ) -> Tensor:
        """The rows to encode, from a teacher's output. `chosen` is --logits."""
        return values

    def class_count(self, preprocessing: Any, classes: int) -> int:
        """A model's number of logits, given the number of named classes."""
        return classes

    def anchors(self, layers: Layers) -> str | None:
        """What two models must share for their logits to be comparable."""
        return None

    def mean_logits(self, logits: list[Tensor]) -> Tensor:
        """An ensemble's: those of the mean of its probabilities."""
        return torch.stack([x.log_softmax(1) for x in logits]).logsumexp(0) - math.log(len(logits))

    # Training

    def step(self, network: Network, batch: Batch) -> Outputs:
        output = self.call(network.module, batch.inputs)
        return Outputs(output, self.logits(output, network.classes))

    def label_loss(self, network: Network, targets: Targets) -> LabelLoss:
        prior = None
        if targets.balance:  # logit adjustment (Menon et al., 2021): the prior explains the counts
            counts = np.bincount(targets.labels[targets.labels >= 0], minlength=network.classes)
            prior = Constant(np.log(counts.clip(1) / counts.max()))

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            logits = outputs.logits
            assert logits is not None
            logits = logits + prior.like(logits) if prior else logits
            return losses.ce(
                logits, batch.labels, batch.mix_labels, batch.mix_weights, targets.smoothing
            )

        return loss

    def own_form(self, name: str, loss: Loss, network: Network, targets: Targets) -> Loss:
        """A loss that was named without layers, as it applies to this task; or a refusal."""
        return loss

    @contextmanager
    def training(
        self, network: Network, targets: Targets, is_trained: bool
    ) -> Iterator[Callable[[], Mapping[str, Tensor]]]:
        """Around a run. Yields what gives the weights to save."""
        yield network.module.state_dict

    def probe_targets(self, batch: Batch, features: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """A target for each vector of `features`, (N, ..., D), and a mask of the known ones."""
        return batch.labels, batch.labels >= 0

    def probe_loss(self, targets: Tensor, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Of logits and some of `targets`. Every class counts alike, however rare it is."""
        weights = 1 / targets.bincount(minlength=classes).clamp(min=1)
        smoothing = 1 / (len(targets) + 2)  # keeps the logits finite where there is no mistake

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            each = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
            return each @ weights[labels] / weights[labels].sum()

        return loss

    # Judging a teacher

    def judge(self, layers: Layers) -> Callable[[Tensor, Batch], Evidence]:
        """What `doubt` needs of a batch and the teacher's logits for it."""
        return lambda logits, batch: Evidence(batch.sample_ids, batch.labels, logits.argmax(1))

    def doubt(self, evidence: Evidence, classes: Sequence[str]) -> str | None:
        """What the teacher does that no teacher of these classes would, if anything."""
        return doubt_votes(evidence, classes)

    def statistics(self, batches: Iterable[Batch], classes: Sequence[str]) -> Scores:
        """For `inspect`, from a cache's first view."""
        seen = [(len(batch), self.observe(batch.logits, batch)) for batch in batches]
        counts, observations = zip(*seen, strict=True)
        return self.score(list(observations), classes) | {"rows": sum(counts)}

    # Using a trained model

    def predictor(self, network: Network) -> Predictor:
        """From inputs to what `observe` and `describe` take."""
        return lambda inputs: self.logits(self.call(network.module, inputs), network.classes)

    def exported(
        self, network: Network, predict: Predictor
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        """From inputs to the named outputs of an exported model."""
        return lambda inputs: {self.output_name: predict(inputs)}

    def exported_meanings(self) -> dict[str, str]:
        """Each output of an ONNX export, in order, and what it holds."""
        return {self.output_name: self.output_meaning}

    def imported(self, outputs: Mapping[str, Tensor]) -> Any:
        """From an export's outputs to what `predictor` gives."""
        return outputs[self.output_name]

    def hand_over(self, prepared: Prepared) -> None:  # noqa: B027
        """Make a run's module fit to be called by the user."""

    def answers(self, prediction: Any) -> Tensor | None:
        """One whole number for each sample, on which two models can agree or not."""
        return None

    def picture(self, prediction: Any, row: int, sample: Any, shown: "Shown") -> dict[str, Any]:
        """Files that show one row's prediction, by suffix. `sample` is its Pillow image."""
        return {}

    def sketch(self, batch: Batch, row: int, sample: Any, classes: Sequence[str]) -> dict[str, Any]:
        """Pictures of a cached row's labels and logits, by caption."""
        return {}

    def caption(self, logits: Tensor, classes: Sequence[str]) -> list[str]:
        """A few lines on one cached row's logits."""
        shares = logits.softmax(0).reshape(len(classes), -1).mean(1)
        top = shares.topk(min(3, len(classes)))
        return [f"{share:.0%} {classes[c]}" for share, c in zip(*top, strict=True)]

    @abstractmethod
    def observe(self, prediction: Any, batch: Batch) -> Any:
        """What `score` needs of one batch, small and on the host."""

    @abstractmethod
    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores: ...

    @abstractmethod
    def describe(self, prediction: Any, shown: "Shown") -> list[Scores]:
        """A batch's predictions as plain data, each with a line of `summary`."""


@dataclass(frozen=True)
class Shown:
    """What is needed to put a batch's predictions before the user."""

    classes: Sequence[str]
    threshold: float
    sizes: Array  # of the samples as they came
    input_size: tuple[int, ...]
    preprocessing: Any = None


class Constant:
    """Values that follow whatever they are used with to its device, once."""

    def __init__(self, values: Array | Tensor) -> None:
        self._values = torch.as_tensor(values).float()

    def like(self, other: Tensor) -> Tensor:
        self._values = self._values.to(other.device)
        return self._values


def on_host(**columns: Tensor) -> dict[str, Array]:
    return {key: values.numpy(force=True) for key, values in columns.items()}


def joined(observations: list[dict[str, Array]]) -> dict[str, Array]:
    return {key: np.concatenate([item[key] for item in observations]) for key in observations[0]}


def refuse_balance(targets: Targets, task: Task) -> None:
    if targets.balance:
        raise KdcacheError(
            f"--balance counts the samples of each class, so it is not for {task.name}."
        )
