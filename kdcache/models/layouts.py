"""What the axes of a layer's output mean."""

import math
from collections import deque

from torch import Tensor, nn

from kdcache.padding import mask_of
from kdcache.specs import Layout

_CHANNELS_FIRST = (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.GroupNorm, nn.MaxPool2d)
_REMEMBERED = 12


class Layouts:
    """Reads the outputs of one forward pass, in the order in which they are made."""

    def __init__(self, inputs: Tensor) -> None:
        self._length = inputs.shape[1] if mask_of(inputs) is not None else None
        self._aspect = inputs.shape[-1] / inputs.shape[-2]
        self._cubes: deque[Tensor] = deque(maxlen=_REMEMBERED)  # each with its channels first

    def of(self, output: Tensor, maker: nn.Module | None) -> Layout:
        shape = output.shape[1:]
        if self._length:
            return Layout(kind="sequence" if shape[:-1] == (self._length,) else "vector")
        if len(shape) == 2:
            return Layout(kind="tokens", grid=_token_grid(shape[0], self._aspect))
        if len(shape) != 3:
            return Layout(kind="vector")
        # The two spatial axes are the pair whose ratio is the input's.
        first, last = (abs(shape[i + 1] - shape[i] * self._aspect) for i in (0, 1))
        is_last = first < 1 and last > max(1, self._aspect)
        if len(set(shape)) == 1 and shape[0] > 1:
            is_last = self._cube_is_channels_last(output.float(), maker)
        return Layout(kind="hwc" if is_last else "chw")

    def _cube_is_channels_last(self, cube: Tensor, maker: nn.Module | None) -> bool:
        """Three equal sides say nothing, so ask its maker, or the earlier maps it came from."""
        readings = {False: cube, True: cube.permute(0, 3, 1, 2)}
        if isinstance(maker, nn.Linear) or type(maker) is nn.LayerNorm:
            is_last = True
        elif isinstance(maker, _CHANNELS_FIRST):
            is_last = False
        else:
            earlier = [other for other in self._cubes if other.shape == cube.shape]
            is_last = max(
                readings,
                key=lambda last: max((_likeness(readings[last], x) for x in earlier), default=0),
            )
        self._cubes.append(readings[is_last].clone())
        return is_last


def _likeness(first: Tensor, second: Tensor) -> float:
    first, second = (x.flatten() - x.mean() for x in (first, second))
    return abs(nn.functional.cosine_similarity(first, second, 0).item())


def _token_grid(tokens: int, aspect: float) -> tuple[int, int]:
    for patches in range(tokens, max(tokens - 10, 0), -1):
        height = max(1, round(math.sqrt(patches / aspect)))
        if patches % height == 0 and abs(patches // height - height * aspect) < 1:
            return height, patches // height
    return 1, tokens
