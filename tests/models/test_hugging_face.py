"""Hugging Face models from tiny local folders."""

import string

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image

from kdcache import KdcacheError
from kdcache.models.hubs.processors import measure
from kdcache.models.loading import load_student, load_teacher

TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
VISION = TINY | {"image_size": 16, "patch_size": 8}
IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def teacher(spec, kind="classifier", **options):
    return load_teacher(spec, kind, None, lambda: (3, (16, 16)), **options)


def student(spec, classes, **options):
    return load_student(spec, "classifier", classes, lambda: (3, (16, 16)), **options)


def vit(folder, **settings):
    config = hf.ViTConfig(**VISION | {"id2label": {0: "ant", 1: "bee", 2: "cat"}} | settings)
    model = hf.ViTForImageClassification(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "settings", "side", "fraction", "bgr"),
    [
        ("ViT", {}, 224, None, False),
        ("CLIP", {}, 224, 1, False),
        ("MobileViT", {"size": {"shortest_edge": 288}, "crop_size": 256}, 256, 256 / 288, True),
        ("EfficientNet", {"size": {"height": 64, "width": 64}}, 64, None, False),
        ("ConvNext", {"size": {"shortest_edge": 224}}, 224, 0.875, False),
        ("ConvNext", {"size": {"shortest_edge": 384}}, 384, None, False),
    ],
)
def test_preprocessing_is_what_the_processor_does(family, settings, side, fraction, bgr):
    processor = getattr(hf, f"{family}ImageProcessor")(**settings)
    found = measure(processor, 3)
    assert (found.size, found.crop_fraction, found.bgr) == ((side, side), fraction, bgr)
    colour = np.array([10, 250, 90])
    image = Image.new("RGB", (90, 70), tuple(colour))
    theirs = processor(image, return_tensors="pt").pixel_values[0, :, 9, 9]
    ours = ((colour[::-1] if bgr else colour) / 255 - found.mean) / found.std
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_processor_that_cannot_be_followed_gives_its_reason(tmp_path):
    vit(tmp_path)
    hf.DeiTImageProcessor().save_pretrained(tmp_path)
    model = teacher(tmp_path)
    assert model.preprocessing is None and "stretches" in model.unknown_preprocessing


def test_a_segmenter_says_that_it_reduces_labels(tmp_path):
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = hf.SegformerConfig(decoder_hidden_size=8, **sizes)
    hf.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    for reduces in (True, False):
        hf.SegformerImageProcessor(size=32, do_reduce_labels=reduces).save_pretrained(tmp_path)
        assert teacher(tmp_path, "segmenter").reduces_labels is reduces


def test_a_folder_needs_no_prefix_and_states_its_labels(tmp_path):
    vit(tmp_path, problem_type="multi_label_classification")
    model = teacher(str(tmp_path))
    assert (model.name, model.trained_on) == (f"hf:{tmp_path}", "classes")
    assert model.has_head and model.class_names == ["ant", "bee", "cat"]


def test_weights_from_save_pretrained_load_strictly(tmp_path):
    vit(tmp_path / "base")
    tuned = vit(tmp_path / "tuned", id2label=dict(enumerate("abcde")))
    model = teacher(tmp_path / "base", weights=str(tmp_path / "tuned/model.safetensors"))
    torch.testing.assert_close(model.module.eval()(IMAGES).logits, tuned(IMAGES).logits)
    for other, settings in (("deep", {"num_hidden_layers": 3}), ("wide", {"intermediate_size": 4})):
        vit(tmp_path / other, **settings)
        with pytest.raises(KdcacheError, match="do not fit"):
            teacher(tmp_path / "base", weights=str(tmp_path / other / "model.safetensors"))


def test_a_published_head_follows_names_or_starts_at_zero(tmp_path):
    before = vit(tmp_path)(IMAGES).logits
    logits = student(tmp_path, ["cat", "dog", "ant"], pretrained=True).module(IMAGES).logits
    torch.testing.assert_close(logits[:, [2, 0]], before[:, [0, 2]])
    assert not logits[:, 1].any()
    assert not student(tmp_path, ["x", "y"], pretrained=True).module(IMAGES).logits.any()


def test_a_backbone_and_a_classifier_start_from_each_other(tmp_path):
    classifier = vit(tmp_path)
    backbone = student(tmp_path, [], weights=str(tmp_path / "model.safetensors")).module.eval()
    expected = classifier.vit(IMAGES).last_hidden_state
    torch.testing.assert_close(backbone(IMAGES).last_hidden_state, expected)
    torch.save(backbone.state_dict(), tmp_path / "backbone.pt")
    again = student(tmp_path, ["x", "y"], weights=str(tmp_path / "backbone.pt")).module.eval()
    torch.testing.assert_close(again.vit(IMAGES).last_hidden_state, expected)
    assert not again(IMAGES).logits.any()


def letters():
    words = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {x: n for n, x in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=[])


def save_two_towers(folder, family):
    text = TINY | {"vocab_size": 54, "max_position_embeddings": 16, "eos_token_id": 53}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=VISION)
    both = getattr(hf, f"{family}Model")(config).eval()
    if family == "Siglip":
        both.logit_scale.data, both.logit_bias.data = torch.tensor([2.0]), torch.tensor([-3.0])
    both.save_pretrained(folder)
    return both


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_gives_the_models_own_logits(tmp_path, family):
    both = save_two_towers(tmp_path, family)
    prompts = ["a cat", "an old dog"]
    with pytest.raises(KdcacheError, match="tokenizer"):
        teacher(tmp_path).zero_shot(prompts)

    tokenizer = letters()
    tokenizer.save_pretrained(tmp_path)
    model = teacher(tmp_path)
    weight, bias = model.zero_shot(prompts)
    tokens = tokenizer(prompts, padding="max_length", max_length=16, return_tensors="pt")
    expected = both(pixel_values=IMAGES, **tokens).logits_per_image
    torch.testing.assert_close(F.normalize(model.module(IMAGES)) @ weight + bias, expected)
    assert model.headless and not any("text" in name for name in model.module.state_dict())
    replaced = teacher(tmp_path, weights=str(tmp_path / "model.safetensors"))
    torch.testing.assert_close(replaced.module.eval()(IMAGES), model.module(IMAGES))
    assert replaced.zero_shot is None
