"""torch.compile for a model whose weights do not change, and whose layers are tapped."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

_MOST_PARTS = 256  # parts of one class share a function, and each counts as a recompilation of it


def _parts(module: nn.Module, tapped: Collection[str], path: str = "") -> Iterator[nn.Module]:
    """The largest with no tap inside. Hooks on the part itself run outside its compiled code."""
    for name, child in module.named_children():
        inside = f"{path}{name}."
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_container or any(other.startswith(inside) for other in tapped):
            yield from _parts(child, tapped, inside)
        elif any(True for _ in child.children()) and "forward" not in vars(child):
            yield child


class CompiledParts:
    def __init__(self, module: nn.Module, tapped: Collection[str]) -> None:
        """`tapped` are the paths of the modules that will have hooks."""
        self._forwards = {
            part: torch.compile(part.forward, dynamic=False) for part in _parts(module, tapped)
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """The first call compiles, for its shapes alone."""
        from torch._dynamo import config as tracing  # slow to import
        from torch._inductor import config as generating

        # Freezing takes the weights for constants, which folds BatchNorm and packs them once.
        with (
            generating.patch(freezing=True),
            tracing.patch(recompile_limit=_MOST_PARTS),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                for part, forward in self._forwards.items():
                    vars(part)["forward"] = forward
                yield
            finally:
                for part in self._forwards:
                    vars(part).pop("forward", None)
