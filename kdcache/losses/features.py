"""Losses on a layer's output. Where widths differ, pass the student's through a FeatureAdaptor."""

import torch.nn.functional as F
from torch import Tensor

from kdcache.losses.forms import attention, to_common_size
from kdcache.losses.numerics import precise, unit


def _aligned(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    if student.dim() == teacher.dim() == 4:
        student, teacher = to_common_size(student, teacher)
    if student.shape != teacher.shape:  # broadcasting would give a wrong number in silence
        raise ValueError(
            f"The student's features are {tuple(student.shape)} and the teacher's are "
            f"{tuple(teacher.shape)}. Pass the student's through a FeatureAdaptor."
        )
    return student, teacher


def _units(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    student, teacher = _aligned(student, teacher)
    if student.dim() == 4:  # flatten in memory order, which for channels-last needs no copy
        student, teacher = student.permute(0, 2, 3, 1), teacher.permute(0, 2, 3, 1)
    return unit(student.flatten(1)), unit(teacher.flatten(1))


@precise
def fitnet(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared error of hints (Romero et al., 2015)."""
    return F.mse_loss(*_aligned(student, teacher))


@precise
def feature_mse(student: Tensor, teacher: Tensor) -> Tensor:
    """The squared distance between each sample's L2-normalised features, averaged over samples."""
    return F.mse_loss(*_units(student, teacher), reduction="sum") / len(student)


@precise
def cosine(student: Tensor, teacher: Tensor) -> Tensor:
    """One minus the mean cosine similarity."""
    student, teacher = _units(student, teacher)
    return 1 - (student * teacher).sum(1).mean()


@precise
def vector(student: Tensor, teacher: Tensor) -> Tensor:
    """The squared distance between vectors of one space, as a share of the teacher's lengths."""
    student, teacher = _aligned(student, teacher)
    return (student - teacher).square().sum() / teacher.square().sum().clamp(min=1e-12)


@precise
def attention_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean KL divergence of each token's attention, (N, L, L). Rows of zeros do not count."""
    student, teacher = _aligned(student, teacher)
    gaps = teacher * (teacher.clamp(min=1e-12).log() - student.clamp(min=1e-12).log())
    return gaps.sum() / teacher.any(-1).sum().clamp(min=1)


@precise
def at(student: Tensor, teacher: Tensor) -> Tensor:
    """Attention transfer (Zagoruyko and Komodakis, 2017).

    Each side is a map (N, C, H, W) or its attention (N, H, W).
    """
    ours, theirs = ((attention(x) if x.dim() == 4 else x)[:, None] for x in (student, teacher))
    return F.mse_loss(*_units(ours, theirs))
