import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kdcache import KdcacheError, losses
from kdcache.losses.catalogue import LOSSES, parse_term
from kdcache.losses.forms import as_map, attention
from kdcache.models.layouts import Layouts

PUBLISHED = json.loads((Path(__file__).parent / "published-values.json").read_text())


@pytest.mark.parametrize("case", PUBLISHED["cases"], ids=lambda case: case["loss"])
def test_value_and_gradient_match_published_implementations(case):
    inputs = [
        torch.tensor(PUBLISHED["inputs"][name], dtype=None if name == "labels" else torch.float64)
        for name in case["args"]
    ]
    value = getattr(losses, case["loss"])(inputs[0].requires_grad_(), *inputs[1:], **case["kwargs"])
    value.backward()
    assert value.item() == pytest.approx(case["value"], rel=1e-6)
    assert inputs[0].grad.norm().item() == pytest.approx(case["student_grad_norm"], rel=1e-5)


AWKWARD = {
    "two classes": lambda x: x[:, :2],
    "one sample": lambda x: x[:1],
    "duplicates": lambda x: x[[0, 0, 1, 1, 1]],
    "all the same": lambda x: x[[0, 0, 0]],
    "zeros": lambda x: x * 0,
    "huge": lambda x: x * 1e4,
    "float16": lambda x: (x * 100).half(),
    "bfloat16": lambda x: x.bfloat16(),
}


@pytest.mark.parametrize("change", AWKWARD)
@pytest.mark.parametrize("name", [*LOSSES, "standardized", "binary_kd"])
def test_stays_finite(name, change):
    torch.manual_seed(0)
    takes_maps = name in LOSSES and not isinstance(LOSSES[name].takes, str)
    student, teacher = map(AWKWARD[change], torch.randn(2, 6, 5, *(3, 3) * takes_maps))
    student, labels = student.clone().requires_grad_(), torch.ones(len(student), dtype=torch.long)
    if name == "standardized":
        value = losses.kd(student, teacher, standardize=True)
    else:
        others = {"ce": [labels], "dkd": [teacher, labels]}.get(name, [teacher])
        value = (LOSSES[name].function if name in LOSSES else getattr(losses, name))(
            student, *others
        )
    value.backward()
    assert value.dtype == torch.float32
    assert value.isfinite() and student.grad.isfinite().all()


def test_rkd_gradient_equals_the_explicit_formulation():
    def angles(x):
        directions = F.normalize(x[None] - x[:, None], dim=2)
        return directions @ directions.transpose(1, 2)

    torch.manual_seed(0)
    student, teacher = torch.randn(90, 7).double().requires_grad_(), torch.randn(90, 9).double()
    ours = losses.rkd(student, teacher, distance_weight=0, angle_weight=1)
    explicit = F.smooth_l1_loss(angles(student), angles(teacher))
    torch.testing.assert_close(ours, explicit)
    gradients = [torch.autograd.grad(loss, student)[0] for loss in (ours, explicit)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_mixed_labels_equal_their_probabilities():
    student, teacher = torch.randn(2, 4, 5)
    labels, others, weights = (
        torch.tensor([0, 1, 2, 3]),
        torch.tensor([4, 0, 1, 2]),
        torch.rand(4) / 2,
    )
    soft = F.one_hot(labels, 5) * (1 - weights[:, None]) + F.one_hot(others, 5) * weights[:, None]
    torch.testing.assert_close(
        losses.ce(student, labels, others, weights), F.cross_entropy(student, soft)
    )
    mixed = losses.dkd(student, teacher, labels, mix_labels=others, mix_weights=weights)
    torch.testing.assert_close(mixed, losses.dkd(student, teacher, soft))
    rows = [
        (1 - weights[i]) * losses.dkd(student[[i]], teacher[[i]], labels[[i]])
        + weights[i] * losses.dkd(student[[i]], teacher[[i]], others[[i]])
        for i in range(4)
    ]
    torch.testing.assert_close(mixed, torch.stack(rows).mean())


def test_ce_leaves_out_unlabelled_rows():
    logits, labels = torch.randn(3, 4), torch.tensor([2, -1, 0])
    torch.testing.assert_close(
        losses.ce(logits, labels), F.cross_entropy(logits, labels, ignore_index=-1)
    )
    assert losses.ce(logits, torch.full((3,), -1)) == 0


def test_feature_losses_have_their_stated_values():
    student, teacher = torch.tensor([[3.0, 0], [0, 2]]), torch.tensor([[0.0, 5], [0, 1]])
    assert losses.fitnet(student, teacher) == pytest.approx((9 + 25 + 1) / 4)
    assert losses.feature_mse(student, teacher) == pytest.approx(1)
    assert losses.cosine(student, teacher) == pytest.approx(0.5)
    entropy = torch.special.entr((teacher / 2).softmax(1)).sum(1).mean()
    torch.testing.assert_close(
        losses.soft_ce(student, teacher, 2), losses.kd(student, teacher, 2) + 4 * entropy
    )
    with pytest.raises(ValueError, match="FeatureAdaptor"):
        losses.fitnet(student, teacher[:, :1])


def test_at_needs_only_the_attention():
    student, teacher = torch.randn(4, 3, 8, 8), torch.randn(4, 9, 4, 4)
    torch.testing.assert_close(losses.at(student, teacher), losses.at(student, attention(teacher)))


def test_pkdt_starts_as_pkt_and_ignores_the_order_of_the_batch():
    student, teacher, transformer = torch.randn(8, 6), torch.randn(8, 4), losses.BatchTransformer(6)
    torch.testing.assert_close(
        losses.pkdt(student, teacher, transformer), losses.pkt(student, teacher)
    )
    torch.nn.init.normal_(transformer.out.weight)
    order, value = torch.randperm(8), losses.pkdt(student, teacher, transformer)
    assert not torch.isclose(value, losses.pkt(student, teacher))
    torch.testing.assert_close(value, losses.pkdt(student[order], teacher[order], transformer))


@pytest.mark.parametrize(
    ("tokens", "size", "grid"),
    [(197, (224, 224), (14, 14)), (261, (224, 224), (16, 16)), (33, (64, 128), (4, 8))],
)
def test_class_and_register_tokens_are_left_out_of_maps(tokens, size, grid):
    output = torch.arange(tokens).view(1, tokens, 1)
    maps = as_map(output, Layouts(torch.zeros(1, 3, *size)).of(output, None))
    assert maps.shape == (1, 1, *grid)
    assert maps.flatten().tolist() == list(range(tokens - grid[0] * grid[1], tokens))


@pytest.mark.parametrize("spec", ["kd=", "kd=-1", "kd=nan", "at@only", "kd@a:b", "kdd"])
def test_a_bad_loss_option_is_refused(spec):
    with pytest.raises(KdcacheError):
        parse_term(spec)
