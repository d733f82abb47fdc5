"""A teacher's distribution over a vocabulary as a few entries, and the loss against them.

Entries are (..., K, 2): a token's id, and its weight. The ids rise.
"""

import torch
from torch import Tensor

from kdcache.losses.numerics import precise

TAIL = (1 << 24) - 1  # the id that stands for all tokens without an entry; float32 holds it exactly
_LEAST = 1e-20


def top_entries(probabilities: Tensor, count: int) -> Tensor:
    """The likeliest tokens, and one entry for all the others."""
    ids = probabilities.topk(count, sorted=False).indices.sort().values
    weights = probabilities.gather(1, ids)
    tail = probabilities.scatter(1, ids, 0).sum(1, keepdim=True)
    ids = torch.cat([ids, torch.full_like(ids[:, :1], TAIL)], 1)
    return torch.stack([ids.float(), torch.cat([weights, tail], 1)], -1)


def sampled_entries(probabilities: Tensor, count: int, offsets: Tensor) -> Tensor:
    """Threshold sampling: over `offsets` in [0, 1), each token's mean weight is its probability.

    Tokens above a threshold keep their own weight. The others are drawn systematically, each with
    the chance p / threshold, and weigh as much as the threshold. `probabilities` is overwritten.
    """
    top, ids = probabilities.clamp_(min=_LEAST).topk(count)
    rest = probabilities.scatter_(1, ids, 0).sum(1, keepdim=True)  # 1 - sum would cancel
    probabilities.scatter_(1, ids, top)
    places = torch.arange(count, device=top.device)
    threshold = ((rest + top.flip(1).cumsum(1).flip(1)) / (count - places)).amin(1, keepdim=True)
    chances = (probabilities / threshold).clamp_(max=1).cumsum_(1)
    points = (places + offsets[:, None]) * (chances[:, -1:] / count)
    ids = torch.searchsorted(chances, points, right=True).clamp_(max=chances.shape[1] - 1)
    return torch.stack([ids.float(), probabilities.gather(1, ids).maximum(threshold)], -1)


@precise
def sparse_kd(student: Tensor, teacher: Tensor) -> Tensor:
    """The cross-entropy against `teacher`'s entries, (tokens, K, 2), averaged over tokens.

    `student` is its log-probability of each entry's token, (tokens, K). That of a tail is ignored.
    """
    ids, weights = teacher.unbind(-1)
    is_tail = ids == TAIL
    named = student.exp().masked_fill(is_tail, 0).sum(-1, keepdim=True)
    logs = torch.where(is_tail, (1 - named).clamp(min=1e-6).log(), student)
    return -(weights * logs).sum() / max(len(student), 1)
