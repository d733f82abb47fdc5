from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from kdcache.padding import PAD, trimmed


@dataclass
class Batch:
    """Inputs, labels and the teacher's targets. Every tensor has one row for each sample."""

    inputs: Tensor  # what the model is given
    labels: Tensor  # numbered as the logits are, or -1; or a float for each logit, or NaN
    sample_ids: Tensor
    logits: Tensor | None = None
    features: dict[str, Tensor] = field(default_factory=dict)  # by LAYER:FORM
    # Under mixup and cutmix: the partner, its label, and the share of the view that shows it.
    mix_ids: Tensor | None = None
    mix_labels: Tensor | None = None
    mix_weights: Tensor | None = None
    masks: Tensor | None = None  # (N, H, W) classes; 255 is ignored
    boxes: Tensor | None = None  # (N, M, 5): left, top, right, bottom, class; class -1 is padding
    ignored_boxes: Tensor | None = None  # the same, and 1 for a crowd or 0 for a difficult object
    next_tokens: Tensor | None = None  # (N, L): what a language model is to predict, or -1
    view: int = 0

    @property
    def images(self) -> Tensor:
        """(N, C, H, W) float32."""
        return self.inputs

    @images.setter
    def images(self, images: Tensor) -> None:
        self.inputs = images

    @property
    def input_ids(self) -> Tensor:
        """(N, L) int64, with zeros after each text. `inputs` has -1 there."""
        return self.inputs.clamp(min=0)

    @property
    def attention_mask(self) -> Tensor:
        return (self.inputs != PAD).long()

    @property
    def is_untaught(self) -> bool:
        """As are chats without an answer."""
        return self.next_tokens is not None and bool((self.next_tokens == PAD).all())

    def trimmed(self) -> "Batch":
        """With every row of tokens cut to the longest."""
        if (inputs := trimmed(self.inputs)).shape == self.inputs.shape:
            return self
        length = inputs.shape[1]
        batch = self.apply(lambda x: x[:, :length] if x.dim() > 2 or x is self.next_tokens else x)
        features = {
            name: x[..., :length] if name.endswith(":distribution") else x
            for name, x in batch.features.items()
        }
        return replace(batch, inputs=inputs, features=features)

    def __len__(self) -> int:
        return len(self.sample_ids)

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, features={k: change(v) for k, v in self.features.items()}, **changed)

    def slice(self, start: int, stop: int) -> "Batch":
        return self.apply(lambda tensor: tensor[start:stop])

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Move every tensor to a device."""
        return self.apply(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> "Batch":
        return self.apply(Tensor.pin_memory)
