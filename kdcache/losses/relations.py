"""Losses on how the samples of a batch relate. The two sides may have any widths."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.losses.numerics import precise, unit

_TRIPLETS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 25}
_PKT_EPSILON = 1e-7


def _gram(features: Tensor) -> Tensor:
    if features.dim() == 4 and not features.is_contiguous():  # any order of features will do
        features = features.permute(0, 2, 3, 1)
    return features.flatten(1) @ features.flatten(1).T


@precise
def sp(student: Tensor, teacher: Tensor) -> Tensor:
    """Similarity-preserving KD (Tung and Mori, 2019): match row-normalised Gram matrices."""
    return F.mse_loss(unit(_gram(student)), unit(_gram(teacher)))


@precise
def pkt(student: Tensor, teacher: Tensor) -> Tensor:
    """Probabilistic knowledge transfer (Passalis and Tefas, 2018): match cosine affinities."""

    def affinities(features: Tensor) -> Tensor:
        similarity = ((_gram(unit(features.flatten(1))) + 1) / 2).clamp(min=0)
        return similarity / similarity.sum(1, keepdim=True)

    ours, theirs = affinities(student), affinities(teacher)
    return (theirs * ((theirs + _PKT_EPSILON) / (ours + _PKT_EPSILON)).log()).mean()


@precise
def pkdt(
    student: Tensor, teacher: Tensor, transformer: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """`pkt` after a BatchTransformer has run over the student's embeddings.

    Without `transformer`, `student` is taken to be its output already.
    """
    return pkt(transformer(student.flatten(1)) if transformer else student, teacher)


@precise
def rkd(
    student: Tensor, teacher: Tensor, distance_weight: float = 1.0, angle_weight: float = 2.0
) -> Tensor:
    """Relational KD (Park et al., 2019): match distances of pairs and angles of triplets."""
    ours, theirs = _distances(student), _distances(teacher.detach())
    loss = distance_weight * F.smooth_l1_loss(ours[0], theirs[0])
    if angle_weight:
        loss = loss + angle_weight * _AngleLoss.apply(*ours, *theirs)
    return loss


def _distances(features: Tensor) -> tuple[Tensor, Tensor]:
    """Pairwise distances over their mean, and their inverses. Both are 0 for duplicates."""
    # float64, because distances come from differences of large, nearly equal products.
    wide = features.flatten(1).to(torch.float32 if features.is_mps else torch.float64)
    gram = _gram(wide - wide.mean(0))
    squares = gram.diag()[:, None] + gram.diag() - 2 * gram
    apart = squares > 1e-8 * squares.mean()
    distances = torch.where(apart, squares, 1).sqrt() * apart
    mean = distances.sum() / max(len(gram) * (len(gram) - 1), 1)
    distances = (distances / torch.where(mean > 0, mean, 1)).to(features.dtype)
    return distances, apart / torch.where(apart, distances, 1)


def _cosines(distances: Tensor, inverses: Tensor, half_squares: Tensor) -> Tensor:
    """[i, j, k]: the cosine of the angle at i between j and k, by the law of cosines."""
    legs = distances.square() / 2
    cosines = (legs[:, :, None] + legs[:, None, :]).sub_(half_squares)
    return cosines.mul_(inverses[:, :, None]).mul_(inverses[:, None, :])


class _AngleLoss(torch.autograd.Function):
    """Takes the gradient with the value, a few anchors at a time, so no B³ tensor is ever kept."""

    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx,
        ours: Tensor,
        our_inverses: Tensor,
        theirs: Tensor,
        their_inverses: Tensor,
    ) -> Tensor:
        count = len(ours)
        step = max(1, _TRIPLETS_AT_ONCE.get(ours.device.type, 1 << 22) // count**2)
        our_halves, their_halves = ours.square() / 2, theirs.square() / 2
        total = ours.new_zeros(())
        by_half_square, by_inverse = torch.zeros_like(ours), torch.zeros_like(ours)
        for start in range(0, count, step):
            at = slice(start, start + step)
            inverses = our_inverses[at]
            cosines = _cosines(ours[at], inverses, our_halves)
            target = _cosines(theirs[at], their_inverses[at], their_halves)
            total += F.smooth_l1_loss(cosines, target, reduction="sum")
            slopes = torch.sub(cosines, target, out=target).clamp_(-1, 1)
            by_inverse[at] = 2 * cosines.mul_(slopes).sum(2) * ours[at]
            slopes.mul_(inverses[:, :, None]).mul_(inverses[:, None, :])
            by_half_square[at] += 2 * slopes.sum(2)
            by_half_square -= slopes.sum(0)
        context.save_for_backward(by_half_square * ours / count**3, by_inverse / count**3)
        return total / count**3

    @staticmethod
    def backward(
        context: torch.autograd.function.FunctionCtx, *upstream: Tensor
    ) -> tuple[Tensor | None, ...]:
        by_distance, by_inverse = context.saved_tensors  # type: ignore[attr-defined]
        return upstream[0] * by_distance, upstream[0] * by_inverse, None, None
