"""Evaluation, prediction, export, sweeps and the page."""

import csv
import json
from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open

import kdcache
from kdcache import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.models.runs import read_run
from kdcache.report import terminal
from kdcache.report.spreadsheet import to_csv
from kdcache.tasks import get_task
from kdcache.training.run_folder import read_spec
from tests.support import CLASSES, STRIPES, STUDENT, build, files_of, make_images


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("shipping")
    make_images(home / "data/train", 90)
    make_images(home / "data/val", 30, seed=1)
    build(home / "data", home / "cache", views=2, feature="body")
    kdcache.distill(
        home / "cache", "convnet-4", home / "run", epochs=12, batch_size=16, loss=["kd", "fitnet=1"]
    )
    return home


def test_classification_scores_have_their_stated_values():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.5, 0.5]])
    batch = Batch(probabilities, torch.tensor([0, 1, 1, -1]), torch.arange(4))
    task = get_task("classification")
    scores = task.score([task.observe(probabilities.log(), batch)], "ab")
    assert scores["top1"] == pytest.approx(200 / 3)
    assert scores["balanced_accuracy"] == pytest.approx(75)
    assert scores["calibration_error"] == pytest.approx(100 * (0.8 + 0.3) / 3)
    assert [(row["samples"], row["recall"]) for row in scores["by_class"]] == [(1, 100), (2, 50)]


def test_evaluate_sets_the_student_beside_its_teacher(stripes, tmp_path):
    data, options = stripes / "data", {"epochs": 3, "lr": 0.01}
    kdcache.distill(stripes / "cache", "convnet-2", tmp_path / "run", **options)
    alone = kdcache.train("convnet-2", data, tmp_path / "alone", **options)
    result = kdcache.evaluate(tmp_path / "run", data, baseline=tmp_path / "alone")
    ours, theirs = (
        np.array([row["class"] for row in kdcache.predict(run, data / "val")["predictions"]])
        for run in (tmp_path / "run", stripes / "teacher")
    )
    truth = np.repeat(STRIPES, 50)
    expected = [100 * (a == b).mean() for a, b in ((ours, truth), (theirs, truth), (ours, theirs))]
    assert [result["top1"], result["teacher"]["top1"], result["agreement"]] == pytest.approx(
        expected
    )
    assert max(expected) < 100 and expected[0] < expected[1] and not result["notes"]
    assert result["baseline"]["top1"] == alone["top1"]
    assert result["teacher"].keys() >= {"top5", "balanced_accuracy", "calibration_error"}
    assert terminal.evaluate(result).count("slanted") == 1
    assert "top1" not in kdcache.evaluate(tmp_path / "run", data / "train")["teacher"]
    better = kdcache.evaluate(tmp_path / "run", data, baseline=stripes / "teacher")
    assert "no better than the student alone" in better["notes"][0]


def test_predict_names_the_class(home):
    predictions = kdcache.predict(
        home / "run", [home / "data/val/c_blue", home / "data/val/a_red/1-000.png"]
    )
    assert [row["class"] for row in predictions["predictions"]] == ["c_blue"] * 10 + ["a_red"]


def test_a_damaged_weights_file_is_refused(cache, tmp_path):
    kdcache.distill(cache, STUDENT, tmp_path / "run", epochs=1)
    assert kdcache.load_student(tmp_path / "run", STUDENT).classes == list(CLASSES)
    weights = tmp_path / "run/last.safetensors"
    content = bytearray(weights.read_bytes())
    content[-9] ^= 1
    weights.write_bytes(content)
    with pytest.raises(KdcacheError, match="checksum"):
        kdcache.load_student(tmp_path / "run", STUDENT)


def test_exports_hold_the_student_and_what_is_needed_to_use_it(home, tmp_path):
    student, images = kdcache.load_student(home / "run"), torch.rand(5, 3, 16, 16)
    kdcache.export(home / "run", "onnx", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], student(images).detach(), atol=1e-4
    )
    assert b"kdcache/" not in (tmp_path / "a.onnx").read_bytes()  # no paths of this machine
    kdcache.export(home / "run", "safetensors", tmp_path / "a.safetensors")
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert set(file.keys()) == student.state_dict().keys()
        for metadata in (file.metadata(), session.get_modelmeta().custom_metadata_map):
            assert json.loads(metadata["classes"]) == list(CLASSES)
            assert json.loads(metadata["preprocessing"])["size"] == [16, 16]
    with pytest.raises(KdcacheError, match="--overwrite"):
        kdcache.export(home / "run", "onnx", tmp_path / "a.onnx")


def test_int8_export_reports_its_cost(home, tmp_path):
    cost = kdcache.export(home / "run", "onnx", tmp_path / "a.onnx", quantize="int8")[
        "quantization"
    ]
    assert cost["float"] == 100 and cost["int8"] > 90 and cost["measured_on"].endswith("val")
    assert b"DequantizeLinear" in (tmp_path / "a.onnx").read_bytes()
    assert (
        "classes"
        in onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    )


def test_a_sweep_ranks_its_grid_on_held_out_images_and_resumes(home, tmp_path):
    options = {"loss": ["kd=0.2,1", "ce"], "temperature": "2,4", "seeds": [0, 1], "epochs": 1}
    result = kdcache.sweep(home / "cache", "convnet-2", tmp_path / "sweep", **options)
    tried = {(row["losses"], row["temperature"]) for row in result["ranking"]}
    assert tried == {("ce=1", None)} | {(f"ce=1 kd={w}", t) for w in (0.2, 1) for t in (2, 4)}
    scores = [float(row["top1"]) for row in csv.DictReader((tmp_path / "sweep/results.csv").open())]
    assert scores == sorted(scores, reverse=True) and len(scores) == 5
    trained = {
        json.loads(path.read_text())["samples"] for path in tmp_path.glob("sweep/*/metrics.jsonl")
    }
    assert len(trained) == 1 and 70 < trained.pop() < 90
    before = files_of(tmp_path)
    assert kdcache.sweep(home / "cache", "convnet-2", tmp_path / "sweep", **options) == result
    assert files_of(tmp_path) == before


def test_a_sweep_can_add_losses_one_at_a_time(home, tmp_path):
    options = {"loss": ["ce", "kd", "at"], "one_at_a_time": True, "epochs": 1, "val": home / "data"}
    ranking = kdcache.sweep(
        home / "cache", ["convnet-2", "convnet-4"], tmp_path / "sweep", **options
    )["ranking"]
    assert sorted(len(row["losses"].split()) for row in ranking) == [1, 1, 2, 2, 3, 3]


def test_a_sweep_marks_the_students_that_are_best_for_their_cost(home, tmp_path, monkeypatch):
    scores, latencies = {"convnet-2": 70, "convnet-3": 60, "convnet-4": 80}, iter([3.0, 1.0, 2.0])

    def score(_, run):
        alone = read_spec(run).loss == ("ce=1",)
        return scores[read_run(run).architecture.name] - alone

    monkeypatch.setattr("kdcache.workflows.sweep._Sweep._score", score)
    monkeypatch.setattr("kdcache.workflows.sweep.Student.latency_ms", lambda _: next(latencies))
    result = kdcache.sweep(home / "cache", list(scores), tmp_path / "sweep", loss="kd", epochs=1)
    for cost, best in (("size", "42"), ("latency", "43")):
        marked = [row for row in result["ranking"] if row[f"best_for_{cost}"]]
        assert [(x["student"][-1], x["losses"]) for x in marked] == [(n, "kd=1") for n in best]
    assert "size and latency" in terminal.sweep(result)


def test_names_stay_text_in_spreadsheets():
    assert to_csv([{"name": "=1+1", "gain": -1.5}]) == b"name,gain\r\n'=1+1,-1.5\r\n"


def test_the_page_is_self_contained_and_names_stay_text(images, tmp_path):
    name = 'c"><script>alert(1)'
    (images / "a_red/0-000.png").rename(images / "c_blue/<b>wrong.png")
    (images / "c_blue").rename(images / name)
    build(images, tmp_path / "cache", views=1, feature="body")
    kdcache.inspect(tmp_path / "cache", html=tmp_path / "page.html")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), text.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    sources = [dict(attributes)["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 25 and all(source.startswith("data:image") for source in sources)
    assert f"{name}/<b>wrong.png" in text and f"label: {name}" in text
    with pytest.raises(KdcacheError, match="not a kdcache page"):
        kdcache.inspect(tmp_path / "cache", html=tmp_path / "cache/manifest.json")
