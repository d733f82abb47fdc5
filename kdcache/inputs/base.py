"""What a kind of input provides. Everything above this package works through these two classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor
from typing_extensions import TypeVar

from kdcache.config import FitOptions, InputOptions, Options
from kdcache.errors import KdcacheError
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Array, Content, Source
from kdcache.models.model import Model
from kdcache.reading import LabelKind, Reading
from kdcache.specs import ModelKind, Witness
from kdcache.transfer import to_device

P = TypeVar("P", default=Any)  # how a model takes its inputs
V = TypeVar("V", default=Any)  # how views are made
Planes = dict[str, Tensor]  # decoded samples, and any annotations of them, by name
PACKED = "packed"  # the plane that holds the sample in a viewer's `packing`
Loader = Callable[[Array], Array]  # from sample ids to their decoded content


class Viewer(ABC, Generic[P]):
    """How samples become one model's inputs: decoded once, then rendered for each view."""

    plane: ClassVar[str]  # the one that holds the sample itself
    preprocessing: P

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

    def lengths(self, sizes: Array) -> Array | None:
        """Of samples, where a batch costs as much as its longest."""
        return None

    def can_render(self, other: "Viewer[P]") -> bool:
        """Whether the planes that `other` decodes serve this one too."""
        return True

    @property
    def packing(self) -> str | None:
        """The lossy encoding that samples pass through, if any. A cache then holds them in it."""
        return None

    def unpack(self, rows: Array, device: torch.device, parameters: Array | None = None) -> Tensor:
        """From a cache's rows of `plane` to what `decode` gave, as far as these views show it."""
        return to_device(rows, device)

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
class Prepared(Generic[P]):
    """A model, and how its inputs are made."""

    model: Model
    preprocessing: P


@dataclass(frozen=True)
class Wanted:
    """A model that the user named, and what it is for."""

    spec: Any
    kind: ModelKind
    labels: LabelKind


class Input(ABC, Generic[P, V]):
    name: ClassVar[str]
    noun: ClassVar[str]  # for messages
    foreign_options: ClassVar[tuple[str, ...]]  # those that mean nothing for it

    def check_options(self, options: Options) -> None:
        for name in self.foreign_options:
            if getattr(options, name, None):
                flag = f"--{name.replace('_', '-')}"
                raise KdcacheError(f"{flag} is not for {self.noun}. Drop it, or check --task.")

    def cut_for(self, source: Source, preprocessing: P) -> Source:
        """The samples that a model is given, where those depend on the model."""
        return source

    def cut_for_model(
        self, source: Source, wanted: Wanted, options: InputOptions, stored: P | None
    ) -> Source:
        """The same, before the model is loaded."""
        return source

    def written(self, inputs: Tensor, preprocessing: P) -> str | None:
        """One row of inputs as words, unless it is a picture."""
        return None

    @abstractmethod
    def to_named(self, inputs: Tensor) -> dict[str, Tensor]:
        """As an exported model takes them."""

    @abstractmethod
    def from_named(self, tensors: Sequence[Tensor]) -> Tensor: ...

    @abstractmethod
    def other_batch(self, example: Tensor) -> Tensor:
        """Inputs that differ from `example` along every axis that an export must leave free."""

    @abstractmethod
    def default_epochs(self, samples: int) -> int: ...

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
    def example(self, preprocessing: P) -> Tensor:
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
        stored: P | None,
    ) -> Prepared[P]:
        """`stored` is the preprocessing of an earlier build, which `options` may override."""

    @abstractmethod
    def fitted(self, preprocessing: P, samples: Samples) -> P:
        """A teacher's, once the data has been scanned."""

    @abstractmethod
    def student(
        self,
        wanted: Wanted,
        classes: Sequence[str],
        options: FitOptions,
        teacher: P,
        views: V,
    ) -> Prepared[P]: ...

    @abstractmethod
    def learner(
        self, wanted: Wanted, options: FitOptions, source: Source, samples: Samples
    ) -> Prepared[P]:
        """A model to train on labels alone."""

    @abstractmethod
    def specimen(self, wanted: Wanted, weights: str | None, options: InputOptions) -> Prepared[P]:
        """A model to look at, with no data and no download."""

    @abstractmethod
    def check_augment(self, augment: str, labels: LabelKind) -> str:
        """Its canonical spelling, or a refusal if the labels cannot follow it."""

    @abstractmethod
    def views(self, augment: str, models: Sequence[P], samples: Samples) -> V: ...

    def packed(self, views: V, source: Source, samples: Samples) -> V:
        """For a new cache that is to hold its samples: with a `packing`, if one suits them."""
        return views

    @abstractmethod
    def viewer(self, preprocessing: P, views: V | None = None) -> Viewer[P]:
        """Without `views`, each sample is shown as it is."""

    @abstractmethod
    def customised(self, preprocessing: P, options: Mapping[str, Any]) -> P:
        """With the changes that the keywords of a CachedDataset ask for."""

    @abstractmethod
    def training_batch(self, preprocessing: P, samples: int) -> int: ...

    @abstractmethod
    def inference_batch(self, preprocessing: P, device: torch.device) -> int: ...
