"""What a kind of input provides. Everything above this package works through these two classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from kdcache.config import FitOptions, InputOptions
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Array, Content, Source
from kdcache.models.model import Model
from kdcache.reading import LabelKind, Reading
from kdcache.specs import ModelKind, Preprocessing, Views, Witness

Planes = dict[str, Tensor]  # decoded samples, and any annotations of them, by name
Loader = Callable[[Array], Array]  # from sample ids to their decoded content


class Viewer(ABC):
    """How samples become one model's inputs: decoded once, then rendered for each view."""

    plane: ClassVar[str]  # the one that holds the sample itself
    preprocessing: Preprocessing

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of parameters that describe a view."""

    @property
    @abstractmethod
    def varies(self) -> bool:
        """Whether a sample's views differ from each other."""

    @property
    @abstractmethod
    def mix_group(self) -> int:
        """A view may show a second sample from the same run of this many slots."""

    @property
    @abstractmethod
    def sample_bytes(self) -> int: ...

    @property
    @abstractmethod
    def input_bytes(self) -> int: ...

    @abstractmethod
    def decode(self, source: Source, key: str, content: Content) -> dict[str, Array]:
        """The planes of one sample. Every sample gives the same shapes."""

    @abstractmethod
    def draw(self, rng: Any, sizes: Array, positions: Array | None = None) -> Array:
        """A row of parameters for each sample. `positions` are their slots, rising."""

    @abstractmethod
    def jitter(self, parameters: Array, rng: Any) -> Array: ...

    @abstractmethod
    def mixing(self, parameters: Array) -> tuple[Array, Array]:
        """For each row, its partner's slot minus its own, and the partner's share of the view."""

    @abstractmethod
    def render(self, planes: Planes, parameters: Array, layout: torch.memory_format) -> Tensor:
        """`planes` hold each row's sample, and then the partners of the mixed rows."""

    @abstractmethod
    def annotations(
        self, planes: Planes, parameters: Array, label_map: Sequence[int]
    ) -> dict[str, Tensor]:
        """The fields of a Batch for the labels that have a place in the view."""

    @abstractmethod
    def make_witnesses(self, samples: Array, sizes: Array, load: Loader) -> list[Witness]: ...

    @abstractmethod
    def check_witnesses(
        self, witnesses: Sequence[Witness], keys: Sequence[str], load: Loader
    ) -> None:
        """Refuse to go on if views would now render differently."""


@dataclass(frozen=True)
class Prepared:
    """A model, and how its inputs are made."""

    model: Model
    preprocessing: Preprocessing


@dataclass(frozen=True)
class Wanted:
    """A model that the user named, and what it is for."""

    spec: Any
    kind: ModelKind
    labels: LabelKind


class Input(ABC):
    name: ClassVar[str]
    noun: ClassVar[str]  # for messages

    @abstractmethod
    def open(self, data: Any, labels: LabelKind, reading: Reading, run_code: bool = True) -> Source:
        """`run_code` is False for a location that a cache or a run names, and the user did not."""

    @abstractmethod
    def open_held_out(self, data: Any, labels: LabelKind, reading: Reading) -> Source:
        """The validation split of data that has one, or else all of it."""

    @abstractmethod
    def given(self, items: Any, reading: Reading) -> Source:
        """Samples that the user passes one by one."""

    @abstractmethod
    def whole(self, source: Source, key: str) -> Any:
        """One sample as a person would see it, for a task to draw its prediction on."""

    @abstractmethod
    def example(self, preprocessing: Preprocessing) -> Tensor:
        """Two inputs that are the same on every machine, for tracing and for fingerprints."""

    @abstractmethod
    def extremes(self, example: Tensor) -> Tensor:
        """Inputs far from real ones, which push any output that is not squashed out of [0, 1]."""

    @abstractmethod
    def teacher(
        self,
        wanted: Wanted,
        classes: int | None,
        weights: str | None,
        options: InputOptions,
        samples: Callable[[], Samples] | None,
        stored: Preprocessing | None,
    ) -> Prepared:
        """`stored` is the preprocessing of an earlier build, which `options` may override."""

    @abstractmethod
    def fitted(self, preprocessing: Preprocessing, samples: Samples) -> Preprocessing:
        """A teacher's, once the data has been scanned."""

    @abstractmethod
    def student(
        self,
        wanted: Wanted,
        classes: Sequence[str],
        options: FitOptions,
        teacher: Preprocessing,
        views: Views,
    ) -> Prepared: ...

    @abstractmethod
    def learner(
        self, wanted: Wanted, options: FitOptions, source: Source, samples: Samples
    ) -> Prepared:
        """A model to train on labels alone."""

    @abstractmethod
    def specimen(self, wanted: Wanted, weights: str | None, options: InputOptions) -> Prepared:
        """A model to look at, with no data and no download."""

    @abstractmethod
    def check_augment(self, augment: str, labels: LabelKind) -> str:
        """Its canonical spelling, or a refusal if the labels cannot follow it."""

    @abstractmethod
    def views(self, augment: str, models: Sequence[Preprocessing], samples: Samples) -> Views: ...

    @abstractmethod
    def viewer(self, preprocessing: Preprocessing, views: Views | None = None) -> Viewer:
        """Without `views`, each sample is shown as it is."""

    @abstractmethod
    def customised(self, preprocessing: Preprocessing, options: Mapping[str, Any]) -> Preprocessing:
        """With the changes that the keywords of a CachedDataset ask for."""

    @abstractmethod
    def training_batch(self, preprocessing: Preprocessing, samples: int) -> int: ...

    @abstractmethod
    def inference_batch(self, preprocessing: Preprocessing, device: torch.device) -> int: ...
