"""Losses on logits of shape (N, classes), or (N, classes, H, W) for a loss on each pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.losses.numerics import precise, unit


def _kl(student_log: Tensor, teacher_log: Tensor) -> Tensor:
    """KL(teacher || student) over axis 1, from log-probabilities."""
    return (teacher_log.exp() * (teacher_log - student_log)).sum(1)


def _z_score(logits: Tensor) -> Tensor:
    centred = logits - logits.mean(1, keepdim=True)
    return unit(centred) * float((logits.shape[1] - 1) ** 0.5)


@precise
def kd(
    student: Tensor, teacher: Tensor, temperature: float = 4.0, standardize: bool = False
) -> Tensor:
    """T² times the mean KL between softened distributions (Hinton et al., 2015).

    `standardize` takes the z-score of each row of logits first (Sun et al., 2024).
    """
    if standardize:
        student, teacher = _z_score(student), _z_score(teacher)
    divergence = _kl((student / temperature).log_softmax(1), (teacher / temperature).log_softmax(1))
    return divergence.mean() * temperature**2


@precise
def soft_ce(student: Tensor, teacher: Tensor, temperature: float = 4.0) -> Tensor:
    """T² times the cross-entropy with the softened teacher: `kd` plus the teacher's entropy."""
    targets = (teacher / temperature).softmax(1)
    return F.cross_entropy(student / temperature, targets) * temperature**2


@precise
def sigmoid_kd(student: Tensor, teacher: Tensor, temperature: float = 2.0) -> Tensor:
    """`kd` for several labels a sample: T² times the mean KL between each pair of sigmoids."""
    softened, targets = teacher / temperature, (teacher / temperature).sigmoid()
    bce = F.binary_cross_entropy_with_logits
    divergence = bce(student / temperature, targets, reduction="none")
    return (divergence - bce(softened, targets, reduction="none")).mean() * temperature**2


@precise
def binary_kd(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """`kd` for independent sigmoid scores, as in detectors.

    The sum of the Bernoulli KLs is divided by the teacher's total score, as focal loss divides by
    the number of objects, so that the many background anchors do not dilute it.
    """
    objects = (teacher / temperature).sigmoid().sum().clamp(min=1)
    return sigmoid_kd(student, teacher, temperature) * student.numel() / objects


def _label_shares(
    labels: Tensor, mix_labels: Tensor | None, mix_weights: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """(classes, shares) for each label of the rows. A negative label has no share."""
    if mix_labels is None or mix_weights is None:
        return [(labels.clamp(min=0), labels >= 0)]
    return [
        (labels.clamp(min=0), (labels >= 0) * (1 - mix_weights)),
        (mix_labels.clamp(min=0), (mix_labels >= 0) * mix_weights),
    ]


def _labelled_mean(values: list[Tensor], shares: list[tuple[Tensor, Tensor]]) -> Tensor:
    weights = torch.stack([share for _, share in shares]).to(values[0].dtype)
    return (torch.stack(values) * weights).sum() / weights.sum().clamp(min=1)


@precise
def ce(
    student: Tensor,
    labels: Tensor,
    mix_labels: Tensor | None = None,
    mix_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy, averaged over the labelled rows. `labels` may also be probabilities.

    A mixed row counts its partner's label, `mix_labels`, with the share `mix_weights`.
    """
    if labels.is_floating_point():
        return F.cross_entropy(student, labels, label_smoothing=label_smoothing)
    shares = _label_shares(labels, mix_labels, mix_weights)
    values = [
        F.cross_entropy(student, classes, reduction="none", label_smoothing=label_smoothing)
        for classes, _ in shares
    ]
    return _labelled_mean(values, shares)


@precise
def dkd(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    temperature: float = 4.0,
    alpha: float = 1.0,
    beta: float = 8.0,
    mix_labels: Tensor | None = None,
    mix_weights: Tensor | None = None,
) -> Tensor:
    """Decoupled KD (Zhao et al., 2022): `alpha` on target against rest, `beta` within the rest.

    Labels are as for `ce`. An unlabelled row takes the teacher's top class as its target.
    """
    student, teacher = student / temperature, teacher / temperature
    top = teacher.argmax(1)
    if labels.is_floating_point():  # probabilities: the two largest are the mixed labels
        weights, pair = labels.topk(2, dim=1)
        labels, mix_labels, mix_weights = pair[:, 0], pair[:, 1], weights[:, 1] / weights.sum(1)
    if mix_labels is not None:
        mix_labels = torch.where(mix_labels < 0, top, mix_labels)
    shares = _label_shares(torch.where(labels < 0, top, labels), mix_labels, mix_weights)

    def split(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        # Gathering the other classes, where masking them out would break on huge logits.
        others = torch.arange(logits.shape[1] - 1, device=logits.device)
        rest = logits.gather(1, others + (others >= target))
        binary = torch.cat([logits.gather(1, target), rest.logsumexp(1, keepdim=True)], dim=1)
        return binary.log_softmax(1), rest.log_softmax(1)

    values = []
    for classes, _ in shares:
        ours, theirs = split(student, classes[:, None]), split(teacher, classes[:, None])
        values.append(alpha * _kl(ours[0], theirs[0]) + beta * _kl(ours[1], theirs[1]))
    return _labelled_mean(values, shares) * temperature**2


@precise
def dist(
    student: Tensor,
    teacher: Tensor,
    temperature: float = 4.0,
    inter_weight: float = 1.0,
    intra_weight: float = 1.0,
) -> Tensor:
    """DIST (Huang et al., 2022): one minus the correlation of probabilities, by row and class."""
    ours, theirs = (
        (logits / temperature).softmax(1).movedim(1, -1).flatten(0, -2)
        for logits in (student, teacher)
    )

    def distance(dim: int) -> Tensor:
        a, b = (unit(x - x.mean(dim, keepdim=True), dim) for x in (ours, theirs))
        return 1 - (a * b).sum(dim).mean()

    return (inter_weight * distance(1) + intra_weight * distance(0)) * temperature**2


@precise
def cwd(student: Tensor, teacher: Tensor, temperature: float = 4.0) -> Tensor:
    """Channel-wise distillation (Shu et al., 2021): `kd` over the positions of each channel."""
    return kd(student.flatten(2).flatten(0, 1), teacher.flatten(2).flatten(0, 1), temperature)
