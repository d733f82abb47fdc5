"""A model together with what is known about it."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from kdcache.specs import Preprocessing, Size, Spec


class Architecture(Spec):
    """Enough to build a model again, without its weights."""

    name: str
    is_code: bool = False  # a factory or an object: only the user may name it again
    classes: int | None = None
    channels: int = 3
    size: Size | None = None
    hub_config: dict[str, Any] | None = None


@dataclass
class Model:
    module: nn.Module
    architecture: Architecture
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    headless: bool = False  # known to return an embedding, not logits
    fixed_size: bool = False

    @property
    def name(self) -> str:
        return self.architecture.name

    @property
    def input_channels(self) -> int | None:
        first = next((m for m in self.module.modules() if isinstance(m, nn.Conv2d)), None)
        return first.in_channels if first and first.in_channels in (1, 3) else None

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def bytes(self) -> int:
        return sum(getattr(tensor, "nbytes", 0) for tensor in self.module.state_dict().values())
