"""Models from the user's own code: a factory, by name or as a callable, or a module."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from kdcache import usercode
from kdcache.errors import KdcacheError, unknown
from kdcache.models import builtins

_COUNT = "num_classes"


@dataclass(frozen=True)
class Factory:
    name: str
    function: Callable[..., Any]

    @staticmethod
    def of(spec: Any) -> "Factory":
        if isinstance(spec, nn.Module):
            return Factory(f"{type(spec).__name__} object", lambda: spec)
        if callable(spec):
            return Factory(_readable(spec), spec)
        name = os.fspath(spec) if isinstance(spec, str | os.PathLike) else _readable(spec)
        if not usercode.names_code(name):
            raise unknown(
                "model",
                name,
                builtins.EXAMPLES,
                "Or give timm:NAME, torchvision:NAME, hf:REPO, file.py:factory, an ONNX file, or "
                "the folder of a run or of save_pretrained.",
            )
        return Factory(name, usercode.load_function(name))

    @property
    def _count(self) -> inspect.Parameter | None:
        if isinstance(self.function, functools.partial) and _COUNT in self.function.keywords:
            return None  # the user has settled it
        return inspect.signature(self.function).parameters.get(_COUNT)

    @property
    def takes_classes(self) -> bool:
        return self._count is not None

    @property
    def needs_classes(self) -> bool:
        return self._count is not None and self._count.default is inspect.Parameter.empty

    @property
    def default_classes(self) -> int | None:
        default = self._count.default if self._count else None
        return default if isinstance(default, int) else None

    def make(self, classes: int | None) -> nn.Module:
        if self.needs_classes and not classes:
            raise KdcacheError(
                f"{self.name} needs {_COUNT}, and neither labels nor weights give a number of "
                f"classes. Give {_COUNT} a default in the factory."
            )
        arguments = {_COUNT: classes} if classes and self.takes_classes else {}
        module = usercode.call(self.function, self.name, **arguments)
        if not isinstance(module, nn.Module):
            raise KdcacheError(
                f"{self.name} returned a {type(module).__name__}, not a torch.nn.Module."
            )
        return module


def _readable(value: Any) -> str:
    """A name that is the same in every process, as `repr` is not."""
    if isinstance(value, functools.partial):
        keywords = (f"{key}={_readable(item)}" for key, item in value.keywords.items())
        return f"{_readable(value.func)}({', '.join([*map(_readable, value.args), *keywords])})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_readable, value))}]"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))
