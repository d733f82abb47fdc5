"""Weights as training scripts save them, and the heads of the models that start from them."""

import argparse
import collections
import functools
import json
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from kdcache import KdcacheError
from kdcache.models import builtins
from kdcache.models.loading import load_run, load_student, load_teacher
from kdcache.models.weights import fingerprint, save_tensors


def shape():
    return 3, (16, 16)


def net(num_classes=0):
    head = nn.Linear(4, num_classes) if num_classes else nn.Identity()
    pool = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), *pool, head)


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def saved(tmp_path, content):
    torch.save(content, tmp_path / "weights.pth")
    return str(tmp_path / "weights.pth")


def teacher(spec, weights, kind="classifier", classes=None, size=None):
    return load_teacher(spec, kind, classes, shape, size, weights)


def student(spec, classes, kind="classifier", **options):
    return load_student(spec, kind, classes, shape, **options)


def format_1_run(folder, name, module, classes, task="classification"):
    info = {
        "format": 1,
        "task": task,
        "architecture": {"name": name, "classes": len(classes), "size": [16, 16]},
        "preprocessing": {"size": [16, 16], "mean": [0.1] * 3, "std": [0.2] * 3},
        "classes": classes,
        "cache": None,
        "finished": True,
    }
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps(info))
    save_tensors(folder / "last.safetensors", module.state_dict(), info)
    return folder


WRAPPERS = {
    "compiled DDP": lambda own, other: under("module._orig_mod.", own),
    "compiled part": lambda own, other: {k.replace(".", "._orig_mod."): v for k, v in own.items()},
    "Lightning": lambda own, other: {
        "state_dict": under("net.", own) | {"loss.weight": torch.ones(5)},
        "hyper_parameters": collections.defaultdict(list, lr=[0.1]),
    },
    "objects": lambda own, other: {
        "net": own,
        "args": argparse.Namespace(out=pathlib.Path("runs")),
        "best": np.float64(0.9),
        "history": np.arange(3),
    },
    "average": lambda own, other: {"model_ema": under("module.", other), "model": own},
    "only an average": lambda own, other: {"ema": own},
    "twice": lambda own, other: {"best": own, "last": own},
    "list": lambda own, other: [own, 7],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_and_their_classes_are_found_in_any_wrapper(tmp_path, wrapper):
    own = net(5).state_dict()
    model = teacher(net, saved(tmp_path, WRAPPERS[wrapper](own, net(5).state_dict())), classes=3)
    assert fingerprint(model.module.state_dict()) == fingerprint(own)
    assert model.architecture.classes == 5 and model.has_head


def test_a_factory_that_adds_a_class_loads_at_its_default(tmp_path):
    def with_background(num_classes=20):
        return net(num_classes + 1)

    model = teacher(with_background, saved(tmp_path, with_background().state_dict()))
    assert model.architecture.classes == 20


def test_two_models_in_a_file_stop_with_advice_that_works(tmp_path):
    first, second = net(2).state_dict(), net(2).state_dict()
    file = saved(tmp_path, {"student": first, "teacher": second})
    with pytest.raises(KdcacheError, match=r"student, teacher.*weights\.pth#student"):
        teacher(net, file)
    assert fingerprint(teacher(net, f"{file}#teacher").module.state_dict()) == fingerprint(second)
    with pytest.raises(KdcacheError, match="Choose from: student, teacher"):
        teacher(net, f"{file}#tutor")


def test_objects_beside_the_weights_are_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    own = net(2).state_dict()
    model = teacher(net, saved(tmp_path, {"model": own, "extra": Touch()}))
    assert fingerprint(model.module.state_dict()) == fingerprint(own)
    assert not (tmp_path / "touched").exists()


def test_a_deeper_models_weights_do_not_fit(tmp_path):
    file = saved(tmp_path, builtins.build("resnet14", 3, *shape()).state_dict())
    with pytest.raises(KdcacheError, match=r"layer1\.1"):
        teacher("resnet8", file)
    with pytest.raises(KdcacheError, match=r"layer1\.1"):
        student("resnet8", ["a", "b"], weights=file)


@pytest.mark.parametrize(
    ("name", "classes", "size_is_known"),
    [("test_convnext", 3, False), ("test_convnext", 0, False), ("test_vit", 3, True)],
)
def test_timm_weights_give_the_classes_but_not_always_the_size(
    tmp_path, name, classes, size_is_known
):
    import timm

    own = timm.create_model(name, num_classes=classes).state_dict()
    save_file(own, tmp_path / "weights.safetensors")
    model = teacher(f"timm:{name}", str(tmp_path / "weights.safetensors"), classes=7)
    assert fingerprint(model.module.state_dict()) == fingerprint(own)
    assert (model.headless, model.size_is_known) == (not classes, size_is_known)


def test_a_detectors_classes_come_from_its_weights(tmp_path):
    from torchvision import models

    name = "ssdlite320_mobilenet_v3_large"
    own = models.get_model(name, num_classes=3, weights_backbone=None).state_dict()
    model = teacher(f"torchvision:{name}", saved(tmp_path, own), "detector")
    assert model.architecture.classes == 3
    assert fingerprint(model.module.state_dict()) == fingerprint(own)


def test_googlenet_rescales_with_trained_weights_and_has_no_auxiliary_head(tmp_path):
    from torchvision import models

    own = models.googlenet(num_classes=3, init_weights=False)
    file = saved(tmp_path, own.state_dict())
    model = student("torchvision:googlenet", ["a", "b", "c"], weights=file)
    assert model.module.transform_input and model.architecture.transform_input
    assert model.module.train()(torch.rand(2, 3, 32, 32)).shape == (2, 3)
    assert torch.equal(model.module.fc.weight, own.fc.weight)
    old = load_run(format_1_run(tmp_path / "run", "torchvision:googlenet", own, ["a", "b", "c"]))[0]
    assert not old.module.transform_input
    assert fingerprint(old.module.state_dict()) == fingerprint(own.state_dict())


@pytest.mark.parametrize(("name", "width"), [("squeezenet1_1", 512), ("shufflenet_v2_x0_5", 1024)])
def test_a_torchvision_student_without_classes_gives_its_embedding(name, width):
    model = student(f"torchvision:{name}", [])
    assert model.headless and model.module.eval()(torch.rand(2, 3, 32, 32)).shape == (2, width)


def test_a_head_follows_class_names_into_the_next_run(tmp_path):
    own = builtins.build("convnet-2", 3, *shape())
    run = format_1_run(tmp_path / "run", "convnet-2", own, ["ant", "bee", "cat"])
    for spec, options in (
        (run, {"pretrained": True}),
        ("convnet-2", {"weights": str(run / "last.safetensors")}),
    ):
        model = student(spec, ["cat", "wasp", "ant", "fly"], **options)
        images = torch.rand(2, 3, 16, 16)
        logits, before = model.module.eval()(images), own.eval()(images)
        torch.testing.assert_close(logits[:, [2, 0]], before[:, [0, 2]])
        assert not logits[:, [1, 3]].any()
        assert model.pretrained and model.preprocessing.std == (0.2,) * 3
    assert student(run, [], pretrained=True).module(images).shape == (2, 16)
    assert not student(run, ["ant"]).pretrained


def test_a_backbone_is_given_a_head_at_zero(tmp_path):
    own = builtins.build("convnet-2", 0, *shape())
    run = format_1_run(tmp_path / "run", "convnet-2", own, [], "embedding")
    module = student(run, ["a", "b"], pretrained=True).module
    assert torch.equal(module.hidden[0].weight, own.hidden[0].weight)
    assert module.head.weight.shape == (2, 16)
    assert not module.head.weight.any() and not module.head.bias.any()


def test_a_foreign_head_is_kept_only_if_it_fits(tmp_path):
    own = net(2)
    file = saved(tmp_path, own.state_dict())
    assert torch.equal(student(net, ["a", "b"], weights=file).module[4].weight, own[4].weight)
    for spec in (net, net(3)):
        module = student(spec, ["a", "b", "c"], weights=file).module
        assert torch.equal(module[0].weight, own[0].weight) and not module[4].weight.any()


def test_a_head_before_a_relu_is_not_zeroed(tmp_path):
    def rectified(num_classes):
        return net(num_classes).append(nn.ReLU())

    file = saved(tmp_path, rectified(2).state_dict())
    assert student(rectified, ["a", "b", "c"], weights=file).module[4].weight.all()


def test_a_detectors_rows_follow_names_for_each_anchor(tmp_path):
    def anchored(num_classes):
        return nn.Sequential(nn.Conv2d(3, 2 * num_classes, 1))

    own = anchored(2)
    run = format_1_run(tmp_path / "run", "anchored", own, ["a", "b"], "detection")
    new = student(anchored, ["c", "b", "a"], "detector", weights=str(run / "last.safetensors"))
    assert torch.equal(new.module[0].bias[[2, 1, 5, 4]], own[0].bias)
    assert new.module[0].bias[[0, 3]].all()


def test_names_hold_no_address():
    class Maker:
        def __call__(self):
            return net()

    assert student(functools.partial(net, num_classes=4), ["a"]).name == "net(num_classes=4)"
    assert student(Maker(), []).name == "Maker"
    assert student(net(), []).name == "Sequential object"
