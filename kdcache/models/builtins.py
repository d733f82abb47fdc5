"""Small models that fit the data's size and channels."""

import re
from collections import OrderedDict

from torch import Tensor, nn

from kdcache.errors import KdcacheError

EXAMPLES = (
    *("convnet-8", "convnet-16", "convnet-32"),
    *("resnet8", "resnet14", "resnet20", "resnet32", "resnet56", "resnet110"),
    *("resnet8x4", "resnet32x4"),
)
_CONVNET = re.compile(r"convnet-([1-9]\d{0,2})")
_RESNET = re.compile(r"resnet(8|14|20|26|32|44|56|110)(?:x([1-8]))?")
_LARGEST_GRID = 4  # larger images are pooled to this before the hidden layer


def is_builtin(name: str) -> bool:
    return bool(_CONVNET.fullmatch(name) or _RESNET.fullmatch(name))


def build(name: str, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """With no classes, the model returns its embedding."""
    if match := _CONVNET.fullmatch(name):
        return _convnet(int(match[1]), classes, channels, size)
    match = _RESNET.fullmatch(name)
    assert match
    return _resnet(int(match[1]), int(match[2] or 1), classes, channels)


def _head(width: int, classes: int) -> nn.Module:
    return nn.Linear(width, classes) if classes else nn.Identity()


def _convnet(width: int, classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    if min(size) < 8:
        raise KdcacheError(f"A convnet needs at least 8x8 pixels, not {size}. Set --image-size.")
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, out in enumerate((width, 2 * width, 4 * width), 1):
        # ReLU and max-pooling commute, and pooling first leaves ReLU a quarter of the work.
        layers[f"block{number}"] = nn.Sequential(
            nn.Conv2d(channels, out, 3, padding=1), nn.BatchNorm2d(out), nn.MaxPool2d(2), nn.ReLU()
        )
        channels = out
    grid = (min(size[0] // 8, _LARGEST_GRID), min(size[1] // 8, _LARGEST_GRID))
    if max(size) // 8 > _LARGEST_GRID:
        layers["pool"] = nn.AdaptiveAvgPool2d(grid)
    layers["flatten"] = nn.Flatten()
    layers["hidden"] = nn.Sequential(nn.Linear(channels * grid[0] * grid[1], 8 * width), nn.ReLU())
    layers["head"] = _head(8 * width, classes)
    return nn.Sequential(layers)


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _conv_norm(inputs, outputs, 3, stride)
        self.second = _conv_norm(outputs, outputs, 3)
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = _conv_norm(inputs, outputs, 1, stride) if reshapes else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        summed: Tensor = self.second(self.first(maps).relu()) + self.shortcut(maps)
        return summed.relu_()


def _resnet(depth: int, widen: int, classes: int, channels: int) -> nn.Module:
    """The CIFAR ResNet of He et al. (2016), with projection shortcuts."""
    inputs = 16 if widen == 1 else 32
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["stem"] = _conv_norm(channels, inputs, 3).append(nn.ReLU())
    for number, outputs in enumerate((16 * widen, 32 * widen, 64 * widen), 1):
        blocks = [_Residual(inputs, outputs, 1 if number == 1 else 2)]
        blocks += [_Residual(outputs, outputs, 1) for _ in range((depth - 2) // 6 - 1)]
        layers[f"layer{number}"] = nn.Sequential(*blocks)
        inputs = outputs
    layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    layers["head"] = _head(inputs, classes)
    return nn.Sequential(layers)
