"""What keeps every loss finite, in value and in gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def precise[**P](loss: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Run a loss outside autocast, with its inputs in float32, or in float64 if one of them is."""

    @functools.wraps(loss)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32

        def widen(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(dtype) if is_float else value

        with torch.autocast(tensors[0].device.type, enabled=False):
            return loss(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})

    return wrapper


def unit(vectors: Tensor, dim: int = 1) -> Tensor:
    """L2-normalise. A zero vector stays zero with no gradient; an epsilon gives a huge one."""
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=dim, keepdim=True)
    usable = norms > 1e-12
    return vectors * (usable / torch.where(usable, norms, 1))
