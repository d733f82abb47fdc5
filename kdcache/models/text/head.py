"""A language model's last layer, run on a few tokens at a time.

Logits for a whole batch would be batch x length x vocabulary, which is most of a step's memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError
from kdcache.models.placement import evaluating

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 26}
_FAR = 1e6  # a logit at which any cap has been reached
_curves: WeakKeyDictionary[nn.Module, tuple[float, float | None]] = WeakKeyDictionary()


def hidden_states(module: Any, **inputs: Tensor) -> Tensor:
    """What the model gives its last layer. That layer itself sees only one token."""
    found = []

    def divert(_: nn.Module, given: tuple[Tensor]) -> Tensor:
        found.append(given[0])
        return given[0][:, -1:]

    with module.get_output_embeddings().register_forward_pre_hook(divert):
        module(**inputs)
    return found[0]


def _measure_curve(module: Any) -> tuple[float, float | None]:
    """The scale and the cap that the model applies after its last layer, whatever it calls them."""
    linear = module.get_output_embeddings()
    if type(linear) is not nn.Linear:
        raise KdcacheError(f"{type(module).__name__} does not end in a plain linear layer.")
    device = linear.weight.device
    given = torch.linspace(-60, 60, linear.out_features, device=device)
    given[:2] = given.new_tensor([1e-3, _FAR])
    replacing = linear.register_forward_hook(lambda *_: given.clone().view(1, 1, -1))
    with replacing, evaluating(module), torch.autocast(device.type, enabled=False):
        logits = module(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device)).logits[0, 0]
    scale, far = logits[0].item() / 1e-3, logits[1].item()
    scale, cap = float(f"{scale:.6g}"), far if far < 0.99 * scale * _FAR else None
    expected = (given * scale / cap).tanh() * cap if cap else given * scale
    if logits.shape != expected.shape or not logits.float().allclose(expected, 1e-3, 1e-3):
        raise KdcacheError(
            f"{type(module).__name__} changes its logits in another way than by a scale and a "
            "tanh cap, so kdcache cannot compute them in pieces. Choose another model."
        )
    return scale, cap


@dataclass(frozen=True)
class Head:
    weight: Tensor  # without the rows that only pad the vocabulary
    bias: Tensor | None
    scale: float
    cap: float | None

    @staticmethod
    def of(module: Any, vocabulary: int) -> "Head":
        if module not in _curves:
            _curves[module] = _measure_curve(module)
        linear = module.get_output_embeddings()
        bias = None if linear.bias is None else linear.bias[:vocabulary]
        return Head(linear.weight[:vocabulary], bias, *_curves[module])

    def pieces(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The float32 logits of (tokens, width), which the caller may overwrite."""
        most = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE["cpu"])
        step = max(1, most // len(self.weight))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = nn.functional.linear(hidden[rows], self.weight, self.bias).float()
            if self.cap:
                logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
            elif self.scale != 1:
                logits.mul_(self.scale)
            yield rows, logits

    def log_probabilities(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Of the tokens `ids`, (tokens, K). The backward pass makes the logits again."""
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        tensors = hidden.to(dtype), self.weight.to(dtype), bias
        picked: Tensor = _Picked.apply(*tensors, ids, self.scale, self.cap)
        return picked


class _Picked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, *curve: Any
    ) -> Tensor:
        picked = hidden.new_empty(ids.shape, dtype=torch.float32)
        totals = picked.new_empty(len(ids), 1)
        for rows, logits in Head(weight, bias, *curve).pieces(hidden):
            picked[rows], top = logits.gather(1, ids[rows]), logits.amax(1, keepdim=True)
            totals[rows] = logits.sub_(top).exp_().sum(1, keepdim=True).log_() + top
        ctx.save_for_backward(hidden, weight, bias, ids, totals)
        ctx.curve = curve
        return picked - totals

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids, totals = ctx.saved_tensors
        head, [given] = Head(weight, bias, *ctx.curve), gradients
        given = given * head.scale
        of_hidden, of_weight = (
            torch.empty_like(hidden),
            torch.zeros_like(weight, dtype=torch.float32),
        )
        of_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows, logits in head.pieces(hidden):
            slope = 1 - (logits / head.cap).square_() if head.cap else None
            of_logits = logits.sub_(totals[rows]).exp_().mul_(-given[rows].sum(1, keepdim=True))
            of_logits.scatter_add_(1, ids[rows], given[rows])
            of_logits = (of_logits if slope is None else of_logits.mul_(slope)).to(weight.dtype)
            of_hidden[rows] = of_logits @ weight
            if weight.dtype == of_weight.dtype:
                of_weight.addmm_(of_logits.T, hidden[rows])
            else:
                of_weight += of_logits.T @ hidden[rows]
            if of_bias is not None:
                of_bias += of_logits.sum(0)
        return of_hidden, of_weight, of_bias, None, None, None
