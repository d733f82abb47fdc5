"""An export, used without kdcache or in the place of its run."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from PIL import Image

import kdcache
from kdcache import KdcacheError
from tests.support import STRIPES

PAGE = Path(__file__).parents[2] / "docs/shipping.md"
ONNXRUNTIME, TIMM, TRANSFORMERS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


def run(code):
    exec(code, names := {})
    return names


def shares_of(source, image):
    [row] = kdcache.predict(source, image)["predictions"]
    return [next(x["probability"] for x in row["top"] if x["class"] == name) for name in STRIPES]


@pytest.fixture(scope="module")
def home(stripes, tmp_path_factory):
    """A student with a margin around its centre crop."""
    home = tmp_path_factory.mktemp("exports")
    options = {"image_size": 12, "epochs": 4, "lr": 0.003}
    kdcache.train("timm:test_resnet", stripes / "data", home / "run", **options)
    kdcache.export(home / "run", "onnx", home / "student.onnx")
    return home


@pytest.mark.parametrize("size", [(7, 9), (16, 16), (45, 30), (600, 900)])
def test_the_documented_lines_give_the_answers_of_predict(home, monkeypatch, size):
    monkeypatch.chdir(home)
    coarse = np.random.default_rng(0).integers(0, 256, (11, 11, 3), np.uint8)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(coarse).resize(size, Image.NEAREST).save("photo.jpg", exif=exif)
    found = run(ONNXRUNTIME)
    assert found["share"] < 1 and found["classes"] == list(STRIPES)
    assert json.loads(found["notes"]["decoding"])["filter_to_shrink"] == "bicubic"
    shares = torch.from_numpy(found["logits"][0]).softmax(0)
    for source in ("run", "student.onnx"):
        np.testing.assert_allclose(shares, shares_of(source, "photo.jpg"), atol=1e-4)


def test_an_export_scores_as_its_run_does(home, stripes):
    ours, theirs = (kdcache.evaluate(home / x, stripes / "data") for x in ("student.onnx", "run"))
    assert 40 < ours["top1"] == theirs["top1"] and ours["by_class"] == theirs["by_class"]
    assert ours["bytes"] == (home / "student.onnx").stat().st_size


def test_another_tools_file_is_not_guessed_at(home, stripes, tmp_path):
    model = onnx.load(home / "student.onnx")
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(KdcacheError, match="does not say how its input is prepared"):
        kdcache.evaluate(tmp_path / "other.onnx", stripes / "data")
    with pytest.raises(KdcacheError, match="neither a run folder nor a whole ONNX file"):
        kdcache.evaluate(home / "run/last.safetensors", stripes / "data")


@pytest.mark.parametrize("name", ["timm:test_resnet", "timm:test_vit"])
def test_a_timm_student_reloads_in_timm(stripes, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    kdcache.distill(stripes / "cache", name, "run", image_size=16, epochs=1)
    kdcache.export("run", "hf", "folder")
    found, photo = run(TIMM), stripes / "data/val/down/1-001.png"
    shares = found["model"](found["prepare"](Image.open(photo))[None])[0].softmax(0)
    assert found["classes"] == list(STRIPES)
    np.testing.assert_allclose(shares.detach(), shares_of("run", photo), atol=1e-4)


def test_a_transformers_student_reloads_in_transformers(stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]).save_pretrained("untrained")
    kdcache.distill(stripes / "cache", "hf:untrained", "run", image_size=16, epochs=2)
    kdcache.export("run", "hf", "folder")
    photo = stripes / "data/val/down/1-001.png"
    found = {x["label"]: x["score"] for x in run(TRANSFORMERS)["classify"](str(photo))}
    np.testing.assert_allclose([found[x] for x in STRIPES], shares_of("run", photo), atol=1e-4)


def test_a_model_of_neither_library_has_no_folder(stripes, tmp_path):
    with pytest.raises(KdcacheError, match="is neither"):
        kdcache.export(stripes / "teacher", "hf", tmp_path / "folder")
    assert not (tmp_path / "folder").exists()
