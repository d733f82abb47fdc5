"""BatchNorm for the narrow layers of the built-in models."""

from typing import Any

import torch
from torch import Tensor, nn

_VECTOR = 16  # floats in a CPU's widest register


class NarrowBatchNorm(nn.BatchNorm2d):
    """The same values as BatchNorm2d, and the same state.

    torch's channels-last CPU kernel vectorises over channels, and is several times slower when they
    do not fill its vectors. That was a third of convnet-8's step, so such maps go a line at a time.
    """

    def forward(self, maps: Tensor) -> Tensor:
        is_slow = (
            self.training
            and maps.is_cpu
            and self.num_features % _VECTOR
            and maps.dtype == torch.float32
            and not maps.is_contiguous()
        )
        if not is_slow:
            return super().forward(maps)
        pixels = maps.permute(0, 2, 3, 1)
        lines = pixels.flatten(2).flatten(0, 1)
        normalised: Tensor = _Normalise.apply(lines, self.weight, self.bias, self)
        return normalised.view(pixels.shape).permute(0, 3, 1, 2)


class _Normalise(torch.autograd.Function):
    """On (N * H, W * C) lines. Statistics are taken for each column, then merged by channel."""

    @staticmethod
    def forward(context: Any, lines: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        channels = len(weight)
        width, count = lines.shape[1] // channels, lines.numel() // channels
        means, variances = (
            x.view(width, channels) for x in torch.batch_norm_update_stats(lines, None, None, 0)
        )
        between, mean = torch.var_mean(means, 0, correction=0)
        variance = variances.mean(0) + between
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
        inverse = (variance + norm.eps).rsqrt()
        scale = weight * inverse
        tiled = torch.stack([mean, inverse, scale, bias - mean * scale]).repeat(1, width)
        context.save_for_backward(lines, tiled)
        context.channels = channels
        return torch.addcmul(tiled[3], lines, tiled[2])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        lines, (mean, inverse, scale, _) = context.saved_tensors
        gradient, channels = upstream[0].contiguous(), context.channels
        _, *columns = torch.ops.aten.native_batch_norm_backward(
            gradient, lines, scale, None, None, mean, inverse, True, 0.0, [False, True, True]
        )
        sums = torch.stack(columns).view(2, -1, channels).sum(1)
        by_weight, by_bias = sums.repeat(1, len(mean) // channels) * (
            scale * (-channels / lines.numel())
        )
        slope = by_weight * inverse
        by_line = torch.addcmul(by_bias - slope * mean, lines, slope).addcmul_(gradient, scale)
        return by_line, sums[0], sums[1], None
