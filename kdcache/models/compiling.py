"""torch.compile for a model whose layers are tapped by hooks, which come and go."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def _parts(module: nn.Module, tapped: Collection[str], path: str = "") -> Iterator[nn.Module]:
    """The largest with no tap inside. Hooks on the part itself run outside its compiled code."""
    for name, child in module.named_children():
        inside = f"{path}{name}."
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_container or any(other.startswith(inside) for other in tapped):
            yield from _parts(child, tapped, inside)
        elif any(True for _ in child.children()) and "forward" not in vars(child):
            yield child


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any, **keywords: Any) -> Any:
        return forward(*inputs, **keywords)

    # Code of its own: torch would take the shapes of parts that share theirs for changing ones.
    call.__code__ = call.__code__.replace(co_name=f"call_{id(forward)}")
    return torch.compile(call)


class CompiledParts:
    def __init__(
        self, module: nn.Module, tapped: Collection[str], will_learn: bool = False
    ) -> None:
        """`tapped` are the paths of the modules that will have hooks."""
        self._forwards = {part: _compiled(part.forward) for part in _parts(module, tapped)}
        self._will_learn = will_learn

    @contextmanager
    def active(self) -> Iterator[None]:
        """The first call compiles, for its shapes alone."""
        from torch._inductor import config as generating  # slow to import

        # Freezing takes the weights for constants, which folds BatchNorm and packs them once.
        freezing = generating.patch(freezing=not self._will_learn)
        with freezing, warnings.catch_warnings(action="ignore"):
            try:
                for part, forward in self._forwards.items():
                    vars(part)["forward"] = forward
                yield
            finally:
                for part in self._forwards:
                    vars(part).pop("forward", None)
