"""A faster way through a frozen model on a CPU, which keeps the meaning of some layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from kdcache.models.compiling import CompiledParts
from kdcache.models.folding import Folding, find_folding
from kdcache.models.taps import Layer, Layers
from kdcache.specs import Speedup

# Rounding in the first layers grows the most: it is three quarters of a ResNet-50's error.
_EARLY_SHARE = (0.15, 0.35)


@dataclass(frozen=True)
class Shortcut:
    ways: Sequence[Speedup]
    tapped: Sequence[Layer]
    last_exact: nn.Module | None  # bfloat16 begins after it
    folding: Folding | None
    compiled: CompiledParts | None
    compiled_rows: int  # any other batch would be compiled anew, so it is not

    @staticmethod
    def of(
        layers: Layers,
        ways: Sequence[Speedup],
        tapped: Sequence[Layer],
        run: Callable[[], object],
        batch: int,
    ) -> "Shortcut":
        """`run` makes one plain pass, and reads the `tapped` layers."""
        module, early = layers.module, _end_of_early_layers(layers) if "late-bf16" in ways else None
        hooked = [path for path in (early, *(layer.path for layer in tapped)) if path]
        return Shortcut(
            ways,
            tapped,
            module.get_submodule(early) if early else None,
            find_folding(module, run) if "fold" in ways else None,
            CompiledParts(module, hooked) if "compile" in ways else None,
            batch,
        )

    def serves(self, tapped: Sequence[Layer]) -> bool:
        return all(layer in self.tapped for layer in tapped)

    @contextmanager
    def taken(self, rows: int) -> Iterator[None]:
        """For one forward pass of a batch."""
        with torch.autocast("cpu", torch.bfloat16, "bf16" in self.ways), ExitStack() as stack:
            if self.last_exact is not None:
                stack.enter_context(self.last_exact.register_forward_hook(_begin_autocast))
            if self.compiled and rows == self.compiled_rows:
                stack.enter_context(self.compiled.active())
            elif self.folding:
                stack.enter_context(self.folding)
            yield


def _begin_autocast(*_: object) -> None:
    torch.set_autocast_enabled("cpu", True)  # until the enclosing autocast ends


def _end_of_early_layers(layers: Layers) -> str | None:
    """The outermost module that ends about a quarter of the way through."""
    found = layers.by_name.values()
    low, high = (share * max(layer.depth for layer in found) for share in _EARLY_SHARE)
    paths = [x.path for x in found if x.path and x.name == x.path and low <= x.depth <= high]
    return min(reversed(paths), key=lambda path: path.count("."), default=None)
