"""ONNX files as teachers."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from kdcache import KdcacheError
from kdcache.models.loading import load_student, load_teacher
from kdcache.models.weights import fingerprint

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
IMAGES = torch.rand(5, 3, 8, 6, generator=torch.Generator().manual_seed(0))
LOGITS = IMAGES.mean((2, 3)) @ torch.from_numpy(WEIGHT)


def write(path, shape, outputs=("logits",), weight=WEIGHT, metadata=None, **saving):
    """Its logits are the mean colour times `weight`, and its map is the input."""
    nodes = [
        helper.make_node(
            "ReduceMean", ["x"], ["mean"], axes=[1, 2] if shape[3] == 3 else [2, 3], keepdims=0
        ),
        helper.make_node("MatMul", ["mean", "weight"], ["logits"]),
        helper.make_node("Identity", ["x"], ["map"]),
    ]
    graph = helper.make_graph(
        nodes,
        "teacher",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path, **saving)
    return path


def teacher(path):
    return load_teacher(path, "classifier", None, lambda: (3, (8, 6)))


@pytest.mark.parametrize("shape", [("n", 3, 8, 6), (1, 3, 8, 6), (2, 8, 6, 3)])
def test_any_batch_size_and_layout_give_the_same_outputs(tmp_path, shape):
    model = teacher(write(tmp_path / "m.onnx", shape, ("map", "logits")))
    outputs = model.module(IMAGES)
    torch.testing.assert_close(outputs["logits"], LOGITS)
    assert torch.equal(outputs["map"], IMAGES)
    assert (model.architecture.size, model.input_channels, model.parameters) == ((8, 6), 3, 12)
    assert model.preprocessing is None and not model.has_head


def test_an_exported_run_brings_its_classes_and_preprocessing(tmp_path):
    metadata = {
        "task": "classification",
        "classes": json.dumps(list("abcd")),
        "preprocessing": json.dumps({"size": [8, 6], "mean": [0.5] * 3, "std": [0.25] * 3}),
    }
    model = teacher(write(tmp_path / "m.onnx", ("n", 3, 8, 6), metadata=metadata))
    torch.testing.assert_close(model.module(IMAGES), LOGITS)
    assert model.has_head and model.class_names == list("abcd")
    assert model.preprocessing.std == (0.25,) * 3


def test_the_fingerprint_covers_external_weights(tmp_path):
    prints = set()
    for gain in (1, 2):
        (tmp_path / str(gain)).mkdir()
        saving = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
        path = write(tmp_path / f"{gain}/m.onnx", ("n", 3, 8, 6), weight=gain * WEIGHT, **saving)
        prints.add(fingerprint(teacher(path).module.state_dict()))
    assert len(prints) == 2


def test_what_cannot_teach_or_learn_is_explained(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(KdcacheError, match="whole ONNX file"):
        teacher(tmp_path / "text.onnx")
    with pytest.raises(KdcacheError, match="no ONNX file"):
        teacher(tmp_path / "absent.onnx")
    with pytest.raises(KdcacheError, match="not be trained"):
        load_student("m.onnx", "classifier", ["a"], lambda: (3, (8, 6)))
