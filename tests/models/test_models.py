import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import kdcache
from kdcache import KdcacheError
from kdcache.models import builtins
from kdcache.models.classes import imagenet_names, match_names
from tests import zoo
from tests.support import TEACHER, assert_matches_teacher, build, make_images


def test_convnets_have_their_published_sizes():
    counts = [
        sum(p.numel() for p in builtins.build(f"convnet-{w}", 10, 1, (28, 28)).parameters())
        for w in (16, 8)
    ]
    assert counts == [98_666, 25_146]


def test_imagenet_classes_match_by_id_or_by_name_but_never_ambiguously():
    wanted = ["n01440764", "Goldfish", "great_white_shark", "n02085620-Chihuahua", "crane", "7"]
    assert match_names(wanted, imagenet_names()) == [0, 1, 2, 151, None, None]


@pytest.mark.parametrize(
    ("model", "stages"),
    [
        ("resnet8", ["layer1", "layer2", "layer3"]),
        ("torchvision:resnet18", ["layer2", "layer3", "layer4"]),
        ("timm:resnet26", ["layer2", "layer3", "layer4"]),
        ("torchvision:mobilenet_v3_small", ["features.3", "features.8", "features"]),
        ("timm:test_convnext", ["stages.1", "stages.2", "norm_pre"]),
        ("timm:swin_tiny_patch4_window7_224", ["layers.1", "layers.2", "norm"]),
        ("timm:test_vit", ["blocks.3", "blocks.4", "blocks.5"]),
    ],
)
def test_layers_finds_the_stages(model, stages):
    found = kdcache.layers(model, image_size=224 if "swin" in model else 64)["layers"]
    assert [layer["name"] for layer in found if layer["stage"]][-3:] == stages


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("stemm", "stem"),
        ("relu", "relu#2"),
        ("unused", "never runs"),
        ("stem:mop", "map"),
        ("fc:attention", "Use fc:pooled"),
    ],
)
def test_a_bad_feature_is_explained(images, tmp_path, feature, message):
    with pytest.raises(KdcacheError, match=message):
        build(images, tmp_path / "cache", feature=feature)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("as_dict", [False, True])
def test_second_calls_and_parts_of_the_output_can_be_cached(images, tmp_path, as_dict):
    class Nested(zoo.ColourNet):
        def forward(self, images):
            # .view() fails on channels-last maps, as in many older models.
            extra = [images * 2, self.stem[0](images).view(len(images), -1)]
            logits = super().forward(images)
            return {"maps": extra, "logits": logits} if as_dict else (logits, extra)

    teacher, part = Nested().eval(), "output.maps.1" if as_dict else "output.1.1"
    options = {"feature": ["relu#2", part], "feature_encoding": "fp32", "allow_low_accuracy": True}
    build(images, tmp_path / "cache", teacher, views=1, **options)
    batch = next(iter(kdcache.CachedDataset(tmp_path / "cache")))
    with torch.no_grad():
        torch.testing.assert_close(
            batch.features[f"{part}:map"], teacher.stem[0](batch.images).flatten(1)
        )
        torch.testing.assert_close(
            batch.features["relu#2:map"], teacher.body(teacher.stem(batch.images).relu()).relu()
        )


def test_the_teacher_is_handed_back_as_it_came(images, tmp_path):
    teacher = zoo.teacher()
    teacher.body.eval()
    before = {name: (value.clone(), value.stride()) for name, value in teacher.state_dict().items()}
    random_state = torch.get_rng_state()
    build(images, tmp_path / "cache", teacher, views=1, feature="stem")
    assert teacher.training and teacher.drop.training and not teacher.body.training
    assert not any(module._forward_hooks for module in teacher.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    for name, value in teacher.state_dict().items():
        assert torch.equal(value, before[name][0]) and value.stride() == before[name][1]


def test_weights_load_strictly_and_never_as_pickled_objects(images, tmp_path):
    trained = zoo.ColourNet()
    torch.save({"state_dict": nn.DataParallel(trained).state_dict()}, tmp_path / "good.pt")
    build(images, tmp_path / "cache", weights=tmp_path / "good.pt", views=1)
    assert assert_matches_teacher(tmp_path / "cache", trained) == 90
    save_file(zoo.ColourNet(5).state_dict(), tmp_path / "wide.safetensors")
    torch.save(trained, tmp_path / "object.pt")
    for name, message in (
        ("wide.safetensors", r"fc.weight is \(5, 32\)"),
        ("object.pt", "pickled"),
        ("no.pt", "no weights file"),
    ):
        with pytest.raises(KdcacheError, match=message):
            build(images, tmp_path / "other", weights=tmp_path / name)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("timm:resnet5o", "resnet50"),
        ("torchvision:resnet19", "resnet18"),
        ("convnet16", "convnet-16"),
        ("convnet-16", "--weights"),
        (TEACHER, "--image-size N and --normalize"),
    ],
)
def test_a_bad_teacher_is_explained(images, tmp_path, teacher, message):
    with pytest.raises(KdcacheError, match=message):
        kdcache.build_cache(teacher, images, tmp_path / "cache")


def test_a_hugging_face_vit_teaches_a_cnn_and_learns_from_one(cache, tmp_path):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=16,
        patch_size=4,
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    name, images = f"hf:{tmp_path / 'vit'}", make_images(tmp_path / "flat", 12, labelled=False)
    built = build(images, tmp_path / "tokens", name, views=1, recipe="features")
    assert [array["shape"] for array in built["arrays"].values()][2:] == [[17, 16]] * 3
    assert kdcache.verify(tmp_path / "tokens", name)["largest_difference"] < 0.01
    run = kdcache.distill(
        tmp_path / "tokens", "convnet-4", tmp_path / "cnn", epochs=8, loss=["fitnet", "at"]
    )
    assert run["epochs"][-1]["loss"] < run["epochs"][0]["loss"]
    kdcache.distill(cache, name, tmp_path / "student", epochs=1, loss=["kd", "fitnet"])
    assert kdcache.load_student(tmp_path / "student")(torch.zeros(2, 3, 16, 16)).logits.shape == (
        2,
        3,
    )


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:google/vit-base-patch16-224"])
def test_hub_teachers_match_labels_by_wordnet_id(tmp_path, name):
    images = make_images(tmp_path / "images", 3)
    for folder, wordnet in zip(
        sorted(images.iterdir()), ("n01440764", "n01443537", "n15075141"), strict=True
    ):
        folder.rename(images / wordnet)
    assert (
        kdcache.build_cache(name, images, tmp_path / "cache", views=1, augment="strong")["classes"]
        == 1000
    )
    assert sorted(next(iter(kdcache.CachedDataset(tmp_path / "cache"))).labels.tolist()) == [
        0,
        1,
        999,
    ]
    assert kdcache.verify(tmp_path / "cache", name)["largest_difference"] < 1e-3
