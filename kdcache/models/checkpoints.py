"""Finding a model's weights in a file that some training script saved."""

import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, some

# Files from before torch 1.6 cannot be asked which objects they hold.
_USUAL_OBJECTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
_AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
_COMPILED = "_orig_mod."  # torch.compile puts this before the names of whatever it wraps


class _Ignored:
    """Takes the place of a pickled object, so that its code is neither imported nor run."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """The same for a subclass of dict, whose items torch sets only on a real one."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_pickle(path: Path) -> dict[str, Any]:
    """Everything in a `torch.save` file, with the keys of nested dictionaries joined by dots."""
    objects: Any = _USUAL_OBJECTS
    if zipfile.is_zipfile(path):
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: Any = [(_PlainDict if x.lower().endswith("dict") else _Ignored, x) for x in objects]
    with torch.serialization.safe_globals(stand_ins):
        content = torch.load(path, map_location="cpu", weights_only=True)
    flat = dict(_leaves(dict(enumerate(content)) if isinstance(content, list | tuple) else content))
    if not any(isinstance(value, Tensor) for value in flat.values()):
        raise ValueError("no tensors")
    return flat


def _leaves(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, Mapping) and not str(key).endswith("_extra_state"):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def under(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def find_weights(module: nn.Module, tensors: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """What lies under the prefix that best matches the module's own names, by those names."""
    own = module.state_dict()
    wrapper = "module." if all(name.startswith("module.") for name in own) else ""  # DataParallel
    own_names = {name.removeprefix(wrapper).replace(_COMPILED, ""): name for name in own}
    tensors = {name.replace(_COMPILED, ""): value for name, value in tensors.items()}
    matches = Counter(
        name[:start]
        for name in tensors
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in own_names
    )
    most = max(matches.values(), default=0)
    candidates = {
        prefix: {
            own_names.get(name, name): value
            for name, value in under(tensors, prefix).items()
            # Beside the weights there may be an epoch's number, or a head with no classes.
            if name in own_names or (isinstance(value, Tensor) and value.numel())
        }
        for prefix in [prefix for prefix, count in matches.items() if count == most] or [""]
    }

    def rank(prefix: str) -> tuple[int, bool]:
        misfits = sum(
            name not in own or getattr(value, "shape", None) != getattr(own[name], "shape", None)
            for name, value in candidates[prefix].items()
        )
        return misfits, bool(_AVERAGED.search(prefix))

    best = min(candidates, key=rank)
    rivals = [prefix for prefix in candidates if rank(prefix) == rank(best)]
    is_whole = len(candidates[best]) > len(own) / 2  # or the strict load will say what is wrong
    if is_whole and not all(_same(candidates[x], candidates[best]) for x in rivals):
        keys = [prefix.rstrip(".") for prefix in rivals]
        raise KdcacheError(
            f"{origin} holds several sets of weights for this model, under {some(keys)}. Name one, "
            f"as in --weights '{str(origin).partition('#')[0]}#{keys[0]}'."
        )
    return candidates[best]


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        value is second[name] or torch.equal(value, second[name])
        for name, value in first.items()
        if isinstance(value, Tensor)
    )
