"""BatchNorm folded into the convolution before it. The model is not changed: its calls are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from kdcache.models.taps import tensors_in

_READS_NO_VALUES = ("dim", "size", "__get__", "__len__")


@dataclass(frozen=True)
class _Norm:
    mean: Tensor
    variance: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


@dataclass(frozen=True)
class _Convolution:
    output: Tensor  # kept, so that no other tensor gets its id
    weight: Tensor
    bias: Tensor | None
    readers: list[_Norm | None] = field(default_factory=list)  # None for any other use


class _Watch(TorchFunctionMode):
    """Notes what reads each convolution's output. A tap on it is a reader like any other."""

    def __init__(self) -> None:
        super().__init__()
        self.by_output: dict[int, _Convolution] = {}
        self.norm_calls: Counter[int] = Counter()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, norm = func(*args, **(kwargs := kwargs or {})), None
        if func is F.batch_norm:
            norm = _Norm(*args[1:], **kwargs)
            self.norm_calls[id(norm.mean)] += 1
        if isinstance(result, Tensor) or getattr(func, "__name__", "") not in _READS_NO_VALUES:
            for _, tensor in tensors_in((args, kwargs)):
                if convolution := self.by_output.get(id(tensor)):
                    convolution.readers.append(norm)
        if func is torch.conv2d and len(args) > 2:
            self.by_output[id(result)] = _Convolution(result, args[1], args[2])
        return result


class Folding(TorchFunctionMode):
    """While it is active, some convolutions also do the work of their BatchNorm."""

    def __init__(self, folded: Mapping[int, tuple[Tensor, ...]], skipped: set[int]) -> None:
        """By the id of a convolution's weight, and of a BatchNorm's running mean."""
        super().__init__()
        self.folded, self._skipped = folded, skipped
        self._narrowed: dict[int, tuple[Tensor, ...]] = {}

    def _weights(self, key: int) -> tuple[Tensor, ...]:
        if not torch.is_autocast_enabled("cpu"):
            return self.folded[key]
        if key not in self._narrowed:  # once, where autocast would do it for every batch
            dtype = torch.get_autocast_dtype("cpu")
            self._narrowed[key] = tuple(tensor.to(dtype) for tensor in self.folded[key])
        return self._narrowed[key]

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and id(args[1]) in self._skipped:
            return args[0]
        if func is torch.conv2d and len(args) > 2 and id(args[1]) in self.folded:
            args = (args[0], *self._weights(id(args[1])), *args[3:])
        return func(*args, **(kwargs or {}))


def find_folding(module: nn.Module, run: Callable[[], object]) -> Folding:
    """Of the pairs that serve only each other in `run`, which must read all that is wanted."""
    with _Watch() as watch:
        run()
    lasting = {id(value) for value in (None, *module.parameters(), *module.buffers())}
    by_weight = defaultdict(list)
    for convolution in watch.by_output.values():
        by_weight[id(convolution.weight)].append(convolution)
    folded, skipped = {}, set()
    for key, calls in by_weight.items():
        first, norm = calls[0], next(iter(calls[0].readers), None)
        if norm is None or norm.training or watch.norm_calls[id(norm.mean)] != len(calls):
            continue
        used = (first.weight, first.bias, norm.mean, norm.variance, norm.weight, norm.bias)
        is_pair = all(
            [reader and id(reader.mean) for reader in call.readers] == [id(norm.mean)]
            and call.bias is first.bias
            for call in calls
        )
        if is_pair and lasting.issuperset(map(id, used)):
            fused = fuse_conv_bn_weights(
                first.weight, first.bias, norm.mean, norm.variance, norm.eps, norm.weight, norm.bias
            )
            folded[key] = tuple(tensor.detach() for tensor in fused)
            skipped.add(id(norm.mean))
    return Folding(folded, skipped)
