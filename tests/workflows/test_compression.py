"""int8, training for it, and pruning."""

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx.numpy_helper import to_array
from safetensors.torch import load_file
from torch import nn

import kdcache
from kdcache import KdcacheError
from kdcache.models.int8_simulation import Int8Simulation, scale_and_zero, weight_scales
from kdcache.models.model import Architecture, Model
from kdcache.models.pruning import prune
from kdcache.models.widths import narrow
from tests.support import interrupted

QUICK = {"epochs": 3, "batch_size": 32}


def constants(path):
    return {x.name: to_array(x) for x in onnx.load(path).graph.initializer}


@pytest.fixture(scope="module")
def fragile(stripes, tmp_path_factory):
    home = tmp_path_factory.mktemp("fragile")
    model = kdcache.load_student(stripes / "teacher")
    with torch.no_grad():  # one channel a thousand times larger, which the next layer undoes
        for tensor in model.block2[1].parameters():
            tensor[:2] *= 1000
        model.block3[0].weight[:, :2] /= 1000
    options = {"image_size": 16, "lr": 1e-9, "epochs": 1, "optimizer": "sgd", "loss": "kd"}
    kdcache.distill(stripes / "cache", model, home / "run", **options)
    return home / "run", model


def test_int8_spares_the_layers_that_cannot_bear_it(fragile, stripes, tmp_path):
    run, model = fragile
    options = {"model": model, "quantize": "int8"}
    everywhere = kdcache.export(run, "onnx", tmp_path / "all.onnx", margin=100, **options)
    cost = everywhere["quantization"]
    assert cost["layers_in_int8"] == 5 and cost["int8"] < cost["float"] - 15
    cost = kdcache.export(run, "onnx", tmp_path / "a.onnx", margin=2, **options)["quantization"]
    assert cost["layers_in_int8"] <= 3 and cost["int8"] >= cost["float"] - 2 > 70
    assert kdcache.evaluate(tmp_path / "a.onnx", stripes / "data")["top1"] == cost["int8"]


def test_int8_that_loses_too_much_is_not_written(fragile, tmp_path, monkeypatch):
    monkeypatch.setattr("kdcache.workflows.quantizing._drift", lambda *_: 0)
    with pytest.raises(KdcacheError, match="distill --student RUN --quantize int8"):
        kdcache.export(fragile[0], "onnx", tmp_path / "a.onnx", model=fragile[1], quantize="int8")
    assert not (tmp_path / "a.onnx").exists()


def test_an_export_has_the_scales_and_integers_that_were_trained(stripes, tmp_path):
    kdcache.distill(stripes / "cache", "resnet8", tmp_path / "run", quantize="int8", **QUICK)
    cost = kdcache.export(tmp_path / "run", "onnx", tmp_path / "a.onnx", margin=100)["quantization"]
    assert cost["layers_in_int8"] == cost["layers"] == 10
    found, ranges = (
        constants(tmp_path / "a.onnx"),
        load_file(tmp_path / "run/last-int8.safetensors"),
    )
    scales = {x.item() for x in found.values() if x.shape == () and x.dtype == np.float32}
    learnt = [x for pair in ranges.values() for x in pair if not x.isnan().any()]
    assert len(learnt) > 10 and {scale_and_zero(*x)[0].item() for x in learnt} <= scales
    weight = kdcache.load_student(tmp_path / "run").layer2[0].first[0].weight
    levels = (weight / weight_scales(weight)[:, None, None, None]).round().detach().numpy()
    assert (abs(found["model.layer2.0.first.0.weight_quantized"]) == abs(levels)).mean() > 0.999
    ours, theirs = (
        [
            x["top"][0]["probability"]
            for x in kdcache.predict(source, stripes / "data/val")["predictions"]
        ]
        for source in (tmp_path / "a.onnx", tmp_path / "run")
    )
    np.testing.assert_allclose(ours, theirs, atol=0.05)


def test_training_for_int8_leaves_hopeless_layers_in_float(stripes, tmp_path, fragile):
    options = {"weights": fragile[0] / "last.safetensors", "quantize": "int8", "lr": 1e-5, **QUICK}
    run = kdcache.distill(
        stripes / "cache", "convnet-8", tmp_path / "run", image_size=16, **options
    )
    ranges = load_file(tmp_path / "run/last-int8.safetensors")
    assert {name for name, x in ranges.items() if x.isinf().any()} == {"block2.0", "block3.0"}
    assert run["top1"] > 70


def test_a_transformer_trains_for_int8_and_exports(stripes, tmp_path):
    options = {"quantize": "int8", "image_size": 16, "epochs": 1}
    kdcache.distill(stripes / "cache", "timm:test_vit", tmp_path / "run", **options)
    written = kdcache.export(tmp_path / "run", "onnx", tmp_path / "a.onnx", margin=100)
    assert b"DynamicQuantizeLinear" in (tmp_path / "a.onnx").read_bytes()
    assert written["bytes"] < 0.4 * (tmp_path / "run/last.safetensors").stat().st_size


def test_only_what_an_export_folds_is_rounded_late():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
            self.norm = nn.BatchNorm2d(4)

        def forward(self, images):
            shared = self.first(images)
            return self.norm(self.second(shared.relu())).relu_() + shared

    model = Forked()
    assert Int8Simulation(model, lambda: model(torch.ones(1, 3, 2, 2))).followers == [0, 2]


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext"])
def test_pruning_removes_its_share_and_can_be_built_again(name):
    model, images = (
        Model(timm.create_model(name, num_classes=3), Architecture(name=name)),
        torch.rand(2, 3, 160, 160),
    )
    pruned = prune(model, lambda module, x: module(x), images, 0.3)
    assert 0.55 < pruned.parameters / model.parameters <= 0.7
    again = timm.create_model(name, num_classes=3)
    narrow(again, pruned.architecture.widths)
    again.load_state_dict(pruned.module.state_dict())
    torch.testing.assert_close(again.eval()(images), pruned.module.eval()(images))


def test_pruning_takes_the_channels_that_do_nothing():
    module, inputs = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)), torch.rand(2, 4)
    module[0].weight.data[::2] = module[2].weight.data[:, ::2] = 0
    pruned = prune(Model(module, Architecture(name="")), lambda m, x: m(x), inputs, 0.45).module
    assert pruned[0].out_features == 16
    torch.testing.assert_close(pruned(inputs), module(inputs))


def test_a_pruned_run_recovers_resumes_and_serves_like_any_other(stripes, tmp_path):
    cache, whole = stripes / "cache", kdcache.evaluate(stripes / "teacher", stripes / "data")
    options = {"prune": 0.5, "quantize": "int8", "epochs": 6, "batch_size": 32, "lr": 0.01}
    run = kdcache.distill(cache, stripes / "teacher", tmp_path / "run", **options)
    assert run["parameters"] <= whole["parameters"] / 2 and run["top1"] > whole["top1"] - 8
    assert kdcache.evaluate(tmp_path / "run", stripes / "data")["top1"] == run["top1"]
    with interrupted(tmp_path / "again", 2):
        kdcache.distill(cache, stripes / "teacher", tmp_path / "again", **options)
    again = kdcache.distill(cache, stripes / "teacher", tmp_path / "again")
    assert again["epochs"][-1]["loss"] == pytest.approx(run["epochs"][-1]["loss"])
    twice = kdcache.distill(cache, tmp_path / "run", tmp_path / "twice", prune=0.2, epochs=1)
    assert (
        sum(x.numel() for x in kdcache.load_student(tmp_path / "twice").parameters())
        == twice["parameters"]
    )
    assert twice["parameters"] <= 0.8 * run["parameters"]


def test_what_cannot_be_pruned_is_refused(stripes, tmp_path):
    with pytest.raises(KdcacheError, match="has learnt nothing yet"):
        kdcache.distill(stripes / "cache", "convnet-8", tmp_path / "run", prune=0.5)
    with pytest.raises(KdcacheError, match=r"At most \d+% of the parameters"):
        kdcache.distill(stripes / "cache", stripes / "teacher", tmp_path / "run", prune=0.999)
