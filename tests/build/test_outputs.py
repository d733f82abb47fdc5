"""What a teacher's output means is found out, or the build stops."""

import pytest
import torch
from torch import nn

import kdcache
from kdcache import KdcacheError
from kdcache.models.taps import Layers
from tests.support import build, everything, make_folders, make_images
from tests.zoo import Channels

ONCE = {"views": 1, "logits": "fp32"}


def cached_logits(images, tmp_path, teacher, **options):
    build(images, tmp_path / "cache", teacher, **ONCE | options)
    return everything(tmp_path / "cache")


@pytest.mark.parametrize(
    "then",
    [
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(1),
        lambda x: (x.repeat(1, 2), x),
        lambda x: (x.softmax(1), x),
        lambda x: {"scores": x[:, :2], "classes": x},
    ],
)
def test_the_teachers_own_probabilities_are_stored_however_it_returns_them(images, tmp_path, then):
    batch = cached_logits(images, tmp_path, Channels(then=then))
    torch.testing.assert_close(batch.logits.softmax(1), Channels()(batch.images).softmax(1))
    assert kdcache.verify(tmp_path / "cache", Channels(then=then))["largest_difference"] < 1e-3


def test_two_outputs_that_could_be_the_logits_need_naming_once(images, tmp_path):
    teacher = Channels(then=lambda x: (x / 3, x))
    with pytest.raises(KdcacheError, match=r"output\.0.*output\.1.*--teacher-output"):
        build(images, tmp_path / "cache", teacher)
    cached_logits(images, tmp_path, teacher, teacher_output="output.1")
    batch = cached_logits(images, tmp_path, teacher, views=2)
    torch.testing.assert_close(batch.logits, Channels()(batch.images))


@pytest.mark.parametrize("then", [lambda x: x, torch.sigmoid])
def test_one_sigmoid_logit_is_two_classes(tmp_path, then):
    images = make_folders(tmp_path / "images", {"no": 0, "yes": 1}, 20)
    batch = cached_logits(images, tmp_path, Channels([1], then))
    torch.testing.assert_close(
        batch.logits.softmax(1)[:, 1:], Channels([1])(batch.images).sigmoid()
    )
    with pytest.raises(KdcacheError, match="--teacher-classes"):
        build(images, tmp_path / "reversed", Channels([0], then))


def test_one_value_without_labels_may_be_a_quantity(tmp_path):
    flat = make_images(tmp_path / "flat", 9, labelled=False)
    with pytest.raises(KdcacheError, match=r"--teacher-classes.*--task regression"):
        build(flat, tmp_path / "cache", Channels([1]))
    (tmp_path / "names.txt").write_text("no\nyes")
    cached_logits(flat, tmp_path, Channels([1]), teacher_classes=tmp_path / "names.txt")
    run = kdcache.distill(tmp_path / "cache", "convnet-2", tmp_path / "run", epochs=1, loss="kd")
    assert run["epochs"][0]["loss"] > 0.1


def test_a_multi_label_head_is_not_taken_for_a_softmax(tmp_path):
    flat, teacher = make_images(tmp_path / "flat", 9, labelled=False), Channels(then=torch.sigmoid)
    with pytest.raises(KdcacheError, match="--task multi-label"):
        build(flat, tmp_path / "cache", teacher)
    batch = cached_logits(flat, tmp_path, teacher, task="multi-label")
    torch.testing.assert_close(batch.logits, Channels()(batch.images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_teacher_in_half_precision_builds_and_stays_so(images, tmp_path, dtype):
    batch = cached_logits(images, tmp_path, teacher := Channels().to(dtype))
    assert teacher.head.weight.dtype == dtype
    torch.testing.assert_close(batch.logits, Channels()(batch.images), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (lambda x: x + torch.randn_like(x) / 10, "each time"),
        (lambda x: x - x.mean(0), "rest of its batch"),
    ],
)
def test_a_teacher_that_does_not_repeat_itself_is_refused(images, tmp_path, then, message):
    with pytest.raises(KdcacheError, match=message):
        build(images, tmp_path / "cache", Channels(then=then))
    assert not (tmp_path / "cache").exists()


def test_a_probe_or_an_embedding_never_reads_logits(images, tmp_path):
    teacher = Channels([0, 1, 2, 0, 1])
    assert (
        "penultimate:pooled"
        in build(images, tmp_path / "probe", teacher, head="probe", views=1)["arrays"]
    )
    with pytest.raises(KdcacheError, match="--embedding-layer penultimate"):
        build(images, tmp_path / "cache", teacher, task="embedding")
    for name, model, options in (
        ("penultimate", teacher, {"embedding_layer": "penultimate"}),
        ("output", Channels([0, 1, 2, 0, 1], nn.functional.normalize), {}),
    ):
        built = build(images, tmp_path / name, model, task="embedding", views=1, **options)
        assert list(built["arrays"]) == ["views", f"{name}:pooled"]


def test_a_map_with_three_equal_sides_keeps_its_channel_axis():
    class Block(nn.Module):
        def __init__(self, back):
            super().__init__()
            self.norm, self.mix, self.back = nn.LayerNorm(8), nn.Linear(8, 8), back

        def forward(self, maps):
            maps = maps + self.mix(self.norm(maps))
            return maps.permute(0, 3, 1, 2).contiguous() if self.back else maps

    class Last(nn.Module):
        def forward(self, maps):
            return maps.permute(0, 2, 3, 1).contiguous()

    model = nn.Sequential(nn.Conv2d(3, 8, 2, 2), Last(), Block(False), Block(True), nn.ReLU())
    layers = Layers(model, model, torch.randn(2, 3, 16, 16), "model")
    assert [layers[name].layout.kind for name in "01234"] == ["chw", "hwc", "hwc", "chw", "chw"]


def test_a_student_that_ends_in_a_softmax_is_refused(cache, tmp_path):
    with pytest.raises(KdcacheError, match="Remove its last softmax"):
        kdcache.distill(cache, Channels(then=lambda x: x.softmax(1)), tmp_path / "run")


def test_outlying_channels_of_tokens_cost_the_others_nothing():
    from kdcache.stream.encodings import make_encoding

    torch.manual_seed(0)
    tokens = torch.randn(4, 50, 96)
    tokens[..., :2] = 200 + 60 * tokens[..., :2]
    errors = {}
    for name in ("int8", "int8z"):
        encoding = make_encoding(name, (50, 96), -1)
        errors[name] = (encoding.decode(encoding.encode(tokens)) - tokens)[..., 2:].std()
    assert errors["int8z"] < 0.01 < 0.2 < errors["int8"]
