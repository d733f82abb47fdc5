"""BatchNorm's running statistics, in a run too short to forget their placeholders."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class NewNorms:
    """A new layer starts at mean 0 and variance 1. At the momentum of torchvision's MobileNetV3, a
    third of that is left after 100 steps, and the model in eval mode gives one answer to all."""

    def __init__(self, module: nn.Module) -> None:
        self._momenta = {
            part: part.momentum
            for part in module.modules()
            if isinstance(part, _BatchNorm) and part.momentum and part.running_var is not None
            if (part.running_var == 1).all()
        }

    def average(self, batches_seen: int) -> None:
        """Of real batches alone, the later counting for more, until its own momentum takes over."""
        self._raise_to(3 / (batches_seen + 3))

    @property
    def have_settled(self) -> bool:
        return all(part.momentum == own for part, own in self._momenta.items())

    def restore(self) -> None:
        self._raise_to(0)

    def _raise_to(self, least: float) -> None:
        for part, own in self._momenta.items():
            if part.momentum != (momentum := max(own, least)):
                part.momentum = momentum
