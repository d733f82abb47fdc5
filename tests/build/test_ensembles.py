import pytest
import torch
import torch.nn.functional as F
import transformers

import kdcache
from kdcache import KdcacheError
from tests.models.test_hugging_face import letters, save_two_towers
from tests.support import CLASSES, ZOO, build, everything, make_images
from tests.zoo import Channels


def test_each_teacher_has_its_own_preprocessing_and_class_order(images, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(CLASSES[::-1]))
    second = {"model": Channels([2, 1, 0]), "image_size": 8, "normalize": "0.2/0.5"}
    with pytest.raises(KdcacheError, match=r"near chance|takes"):
        build(images, tmp_path / "cache", [Channels(), second])
    second["teacher-classes"] = tmp_path / "names.txt"
    build(
        images, tmp_path / "cache", [Channels(), second], views=1, logits="fp32", feature="2/head"
    )
    first, other = (
        everything(tmp_path / "cache"),
        everything(tmp_path / "cache", image_size=8, mean=0.2, std=0.5),
    )
    expected = (Channels()(first.images).softmax(1) + Channels()(other.images).softmax(1)) / 2
    torch.testing.assert_close(first.logits.softmax(1), expected)
    torch.testing.assert_close(
        first.features["2/head:map"], Channels([2, 1, 0])(other.images), atol=0.01, rtol=0
    )

    teachers = [Channels(), Channels([2, 1, 0])]
    grown = kdcache.build_cache(
        teachers, images, tmp_path / "cache", views=2, val=images, device="cpu"
    )
    assert (grown["rows_computed"], grown["teacher"]["validation"]["top1"]) == (90, 100)
    assert kdcache.verify(tmp_path / "cache", teachers)["largest_difference"] < 1e-3
    assert kdcache.distill(tmp_path / "cache", "convnet-2", tmp_path / "run", epochs=1)["epochs"]
    with pytest.raises(KdcacheError, match="2 --teacher in the cache"):
        build(images, tmp_path / "cache", Channels())


def test_without_labels_the_teachers_must_agree_with_each_other(tmp_path):
    flat = make_images(tmp_path / "flat", 60, labelled=False)
    with pytest.raises(KdcacheError, match="near chance"):
        build(flat, tmp_path / "cache", [Channels(), Channels([1, 2, 0])])
    assert build(flat, tmp_path / "cache", [Channels(), Channels()], views=1)["complete"]


def test_each_backbone_gets_a_probe(images, tmp_path):
    built = build(
        images,
        tmp_path / "cache",
        [f"{ZOO}:backbone", Channels()],
        head="probe",
        views=1,
        val=images,
    )
    assert built["arrays"].keys() >= {"output:pooled", "2/penultimate:pooled"}
    assert built["teacher"]["validation"]["top1"] == 100


def test_a_zero_shot_head_gives_clips_own_logits_from_names_alone(tmp_path):
    folder, flat = tmp_path / "clip", make_images(tmp_path / "flat", 6, labelled=False)
    save_two_towers(folder, "CLIP")
    letters().save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained(
        folder
    )
    with pytest.raises(KdcacheError, match="--teacher-classes"):
        kdcache.build_cache(folder, flat, tmp_path / "cache", head="zero-shot")
    options = {
        "head": "zero-shot",
        "teacher_classes": tmp_path / "names.txt",
        "views": 1,
        "device": "cpu",
    }
    clip, tokenizer = (
        auto.from_pretrained(folder)
        for auto in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    for names, prompt, rows in (("cat dog", "a {}", 6), ("cat dog a_cat", None, 0)):
        (tmp_path / "names.txt").write_text(names.replace(" ", "\n"))
        assert (
            kdcache.build_cache(folder, flat, tmp_path / "cache", prompt=prompt, **options)[
                "rows_computed"
            ]
            == rows
        )
        batch = everything(tmp_path / "cache")
        texts = tokenizer(
            [f"a {name.replace('_', ' ')}" for name in names.split()],
            padding=True,
            return_tensors="pt",
        )
        expected = clip(**texts, pixel_values=batch.images).logits_per_image
        torch.testing.assert_close(
            F.log_softmax(batch.logits, 1), expected.log_softmax(1), atol=0.03, rtol=0
        )
