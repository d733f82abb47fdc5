"""Running a float model as its int8 export will run, so that training can adapt to the rounding."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from kdcache.models.placement import evaluating
from kdcache.models.taps import tensors_in

# Full 8-bit weights overflow on x86 processors without VNNI.
WEIGHT_LEVELS = 64
_LEVELS, _MOMENTUM, _LEAST_SCALE = 255, 0.05, 1e-8
_MENDABLE = 0.02  # the squared error of the outputs, as a share of their variance
_WEIGHTED = (torch.conv2d, F.linear)
_RELUS = (F.relu, F.relu6, F.hardtanh, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
_FOLDED = (F.batch_norm, *_RELUS)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward, *_SOFTMAXES)


def scale_and_zero(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / _LEVELS).clamp(min=_LEAST_SCALE)
    return scale, (-low / scale).round().int()


def weight_scales(weight: Tensor, levels: int = WEIGHT_LEVELS) -> Tensor:
    """One for each row. Folding BatchNorm in only scales the rows, so it changes no integer."""
    return (weight.detach().flatten(1).abs().amax(1) / levels).clamp(min=_LEAST_SCALE)


class Int8Simulation(nn.Module):
    """Each layer's input, weights and output are rounded. The output is taken after any BatchNorm
    and ReLU, which an export folds into the layer.

    A transformer's activations have outliers that move, so there the range of each input of a
    linear layer is found as it runs, and outputs stay in float.
    """

    # (layers, input or output, least or greatest). NaN until a value is seen, and infinite for a
    # layer that stays in float.
    ranges: Tensor

    def __init__(self, module: nn.Module, run: Callable[[], Any]) -> None:
        super().__init__()
        parts = module.named_modules()
        layers = {path: x for path, x in parts if isinstance(x, nn.Conv2d | nn.Linear)}
        self.paths, self._layers = list(layers), tuple(layers.values())
        self.register_buffer("ranges", torch.full((len(layers), 2, 2), torch.nan))
        self.register_load_state_dict_post_hook(  # type: ignore[no-untyped-call]
            lambda *_: self._follow_ranges()
        )
        self._follow_ranges()
        with evaluating(module), _Trace(self.numbers) as trace:
            run()
        self.is_dynamic = trace.has_attention
        self.followers = [trace.followers(number) for number in range(len(layers))]

    def _follow_ranges(self) -> None:
        self._round(self.ranges[:, 0, 0].isinf().logical_not().nonzero().flatten().tolist())

    def _round(self, layers: Sequence[int]) -> None:
        self.numbers = {id(self._layers[number].weight): number for number in layers}

    def spare_the_sensitive(self, module: nn.Module, run: Callable[[], Tensor]) -> int:
        """Leave in float the layers that hurt more than training can mend. Returns their number."""
        errors = torch.zeros(len(self.paths))
        with evaluating(module):
            self._round([])
            exact = run().float()
            for number in range(len(errors)):
                self._round([number])
                errors[number] = (run() - exact).square().mean() / exact.var(0).mean()
        errors, order = errors.nan_to_num().sort(stable=True)
        spared = order[errors.cumsum(0) > _MENDABLE]
        self.ranges[spared] = torch.inf
        self._follow_ranges()
        return len(spared)

    @contextmanager
    def attached(self, module: nn.Module) -> Iterator[None]:
        """To each call of `module`, whoever makes it."""
        with ExitStack() as hooks, ExitStack() as one_pass:

            def begin(*_: Any) -> None:
                one_pass.enter_context(_Rounding(self, observes=module.training))

            hooks.enter_context(module.register_forward_pre_hook(begin))
            end = module.register_forward_hook(lambda *_: one_pass.close(), always_call=True)
            hooks.enter_context(end)
            yield

    def rounded(self, values: Tensor, layer: int, side: int, observes: bool) -> Tensor:
        stored, seen = self.ranges[layer, side], torch.stack(values.detach().aminmax()).float()
        known = torch.where(stored.isnan(), seen, stored)
        if observes and not self.is_dynamic:  # an overflow in 16 bits must not stay in the range
            known = stored.copy_(torch.where(seen.isfinite(), known.lerp(seen, _MOMENTUM), stored))
        scale, zero = scale_and_zero(*known)
        rounded = torch.fake_quantize_per_tensor_affine(values.float(), scale, zero, 0, _LEVELS)
        return rounded.to(values.dtype)

    def saved(self) -> dict[str, Tensor]:
        return dict(zip(self.paths, self.ranges, strict=True))

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self.load_state_dict({"ranges": torch.stack([saved[path] for path in self.paths])})


def _layer_of(numbers: Mapping[int, int], func: Any, args: Any) -> int | None:
    return numbers.get(id(args[1])) if func in _WEIGHTED and len(args) > 1 else None


class _Trace(TorchFunctionMode):
    """Notes what is done with each layer's output."""

    def __init__(self, numbers: Mapping[int, int]) -> None:
        super().__init__()
        self.has_attention, self._numbers = False, numbers
        self._places = WeakTensorKeyDictionary()  # a layer, and the steps since
        self._uses = defaultdict[tuple[int, int], list[Any]](list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.has_attention |= func in _ATTENTION
        if isinstance(result, Tensor):
            for _, tensor in tensors_in(args):
                if place := self._places.get(tensor):
                    self._uses[place].append(func)
                    if func in _FOLDED:
                        self._places[result] = place[0], place[1] + 1
        if (layer := _layer_of(self._numbers, func, args)) is not None:
            self._places[result] = layer, 0
        return result

    def followers(self, layer: int) -> int:
        """How many operations an export folds into it: those that alone use the result so far."""
        uses = (set(self._uses[layer, steps]) for steps in count())
        return next(n for n, used in enumerate(uses) if len(used) != 1 or used - set(_FOLDED))


class _Rounding(TorchFunctionMode):
    def __init__(self, simulation: Int8Simulation, observes: bool) -> None:
        super().__init__()
        self._simulation, self._numbers, self._observes = simulation, simulation.numbers, observes
        self._waiting = WeakTensorKeyDictionary()  # outputs, with their layer and followers left
        self._rounded = WeakTensorKeyDictionary()  # with their version, which a change raises

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simulation, kwargs = self._simulation, kwargs or {}
        layer = _layer_of(self._numbers, func, args)
        if layer is not None and (func is F.linear or not simulation.is_dynamic):
            inputs, weight, *others = args
            if not self._is_rounded(inputs):
                inputs = simulation.rounded(inputs, layer, 0, self._observes)
            scales = weight_scales(weight)
            zeros = torch.zeros_like(scales, dtype=torch.int32)
            weight = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -127, 127)
            result = func(inputs, weight, *others, **kwargs)
            if simulation.is_dynamic:
                return result
            return self._output(result, layer, simulation.followers[layer])
        result = func(*args, **kwargs)
        if func in _FOLDED and (waiting := self._waiting.pop(args[0], None)):
            return self._output(result, waiting[0], waiting[1] - 1)
        if func is F.max_pool2d and self._is_rounded(args[0]):  # it only chooses among them
            self._rounded[result] = result._version
        return result

    def _is_rounded(self, values: Tensor) -> bool:
        return bool(self._rounded.get(values) == values._version)

    def _output(self, values: Tensor, layer: int, followers: int) -> Tensor:
        if followers:
            self._waiting[values] = layer, followers
            return values
        values = self._simulation.rounded(values, layer, 1, self._observes)
        self._rounded[values] = values._version
        return values
