"""Rows of tokens have one width in the store, and only as much as they need in a model.

A mask is (N, L) and true for real tokens, which come first. Inputs without padding have None.
"""

import torch.nn.functional as F
from torch import Tensor

PAD = -1  # in place of a token's id
_TOKENS_AT_ONCE = {True: 1 << 9, False: 1 << 14}  # on a CPU, and elsewhere


def mask_of(inputs: Tensor) -> Tensor | None:
    return None if inputs.is_floating_point() else inputs != PAD


def trimmed(inputs: Tensor) -> Tensor:
    """Cut to the longest row."""
    mask = mask_of(inputs)
    return inputs if mask is None else inputs[:, : int(mask.sum(1).max())]


def by_length(inputs: Tensor) -> list[Tensor]:
    """The numbers of the rows, in groups of like length, so that little padding is computed."""
    lengths, order = (inputs != PAD).sum(1).sort(descending=True, stable=True)
    groups, longest, most = [0], int(lengths[0]), _TOKENS_AT_ONCE[inputs.is_cpu]
    for length in lengths.tolist():
        if groups[-1] * longest >= most:
            groups, longest = [*groups, 0], length
        groups[-1] += 1
    return list(order.split_with_sizes(groups))


def widened(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With zeros, to rows of `shape`."""
    gaps = [wanted - size for wanted, size in zip(shape, values.shape[1:], strict=True)]
    return F.pad(values, [side for gap in gaps[::-1] for side in (0, gap)])
