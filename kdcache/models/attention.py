"""The attention distributions inside a module, whichever kernel computes them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _of_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(-1)


class AttentionWatch(TorchFunctionMode):
    """Keeps the first attention that runs inside it, as the mean of its heads, before dropout."""

    found: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self.found is not None:
            return result
        if func is F.scaled_dot_product_attention:
            self.found = _of_fused(*args, **kwargs).mean(1)
        elif func is F.multi_head_attention_forward:
            asked = {"training": False, "need_weights": True, "average_attn_weights": True}
            self.found = func(*args, **kwargs | asked)[1].float()
        elif func in (F.softmax, torch.softmax, Tensor.softmax) and result.dim() == 4:
            self.found = result.float().mean(1)
        return result
