"""torch.compile for a student whose layers are tapped by hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from kdcache.errors import KdcacheError, reason
from kdcache.training.objective import Objective


def _untapped_parts(module: nn.Module, tapped: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest parts with no hook inside them. A hook that comes and goes cannot be compiled."""
    is_container = type(module).forward is nn.Module.forward
    if not is_container and tapped.isdisjoint(list(module.modules())[1:]):
        yield module
    else:
        for child in module.children():
            yield from _untapped_parts(child, tapped)


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any, **keywords: Any) -> Any:
        return forward(*inputs, **keywords)

    # Code of its own: torch would take the shapes of parts that share theirs for changing ones.
    call.__code__ = call.__code__.replace(co_name=f"call_{id(forward)}")
    return torch.compile(call)


class Compiled:
    def __init__(self, objective: Objective) -> None:
        student = objective.student
        tapped = {student.get_submodule(x.path) for x in objective.layers if x.path}
        watched = (student.get_submodule(x.path or "") for x in objective.layers if x.is_attention)
        tapped |= {part for block in watched for part in block.modules()}
        self._forwards: dict[nn.Module, Callable[..., Any]] = {
            part: _compiled(part.forward)
            for part in _untapped_parts(student, tapped)
            if list(part.children()) and "forward" not in vars(part)
        }

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Only for a training step, so that no other use costs a compilation."""
        for part, forward in self._forwards.items():
            part.forward = forward
        try:
            yield
        except torch._dynamo.exc.TorchDynamoException as error:
            raise KdcacheError(
                f"torch.compile failed ({reason(error)}). Drop --compile."
            ) from error
        finally:
            for part in self._forwards:
                del part.forward
