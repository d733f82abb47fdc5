"""A model together with what is known about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from kdcache.reading import LabelKind
from kdcache.specs import Pooling, Preprocessing, Size, Spec

# From whole prompts to the weight (D, C) and bias (C,) that turn a unit embedding into logits.
ZeroShot = Callable[[Sequence[str]], tuple[Tensor, Tensor]]


class Architecture(Spec):
    """Enough to build a model again, without its weights."""

    name: str
    is_code: bool = False  # a factory or an object: only the user may name it again
    classes: int | None = None  # None for the model's own head, and 0 for no head
    channels: int = 3
    size: Size | None = None
    hub_config: dict[str, Any] | None = None
    pooling: Pooling | None = None  # of a text encoder
    widths: dict[str, dict[str, PositiveInt]] = Field(default_factory=dict)  # that pruning changed
    # For torchvision's GoogLeNet and Inception. The defaults are those of format 1 runs.
    auxiliary_heads: bool = True
    transform_input: bool = False


@dataclass(frozen=True)
class Graph:
    """The figures of a model that has no PyTorch layers to count."""

    parameters: int
    bytes: int
    input_channels: int | None


@dataclass
class Model:
    module: nn.Module
    architecture: Architecture
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    headless: bool = False  # known to return an embedding, not logits
    has_head: bool = False  # known to return logits
    fixed_size: bool = False
    size_is_known: bool = True  # False if its weights may have been trained at another size
    unknown_preprocessing: str | None = None  # why its own processor gave no `preprocessing`
    pretrained: bool = False  # a student that starts from trained weights
    has_published_head: bool = False  # the head is the one that its hub's weights came with
    reduces_labels: bool = False  # logit i is mask value i + 1, and mask value 0 is ignored
    trained_on: LabelKind | None = None  # as the model itself states it
    zero_shot: ZeroShot | None = None
    graph: Graph | None = None

    @property
    def name(self) -> str:
        return self.architecture.name

    @property
    def input_channels(self) -> int | None:
        if self.graph:
            return self.graph.input_channels
        first = next((m for m in self.module.modules() if isinstance(m, nn.Conv2d)), None)
        return first.in_channels if first and first.in_channels in (1, 3) else None

    @property
    def parameters(self) -> int:
        if self.graph:
            return self.graph.parameters
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def bytes(self) -> int:
        if self.graph:
            return self.graph.bytes
        return sum(getattr(tensor, "nbytes", 0) for tensor in self.module.state_dict().values())
