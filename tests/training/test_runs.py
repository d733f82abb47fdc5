"""A run belongs to one student, one set of labels and one set of settings, and no work is lost."""

import json
import os
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import kdcache
from kdcache import KdcacheError
from tests import zoo
from tests.support import (
    STUDENT,
    build,
    files_of,
    interrupted,
    make_images,
)
from tests.tasks.test_tasks import write_boxes, write_masks


def net(width, num_classes=3):
    return nn.Sequential(
        nn.Conv2d(3, width, 3),
        nn.BatchNorm2d(width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, num_classes),
    )


def test_a_resumed_run_keeps_the_options_that_are_left_out(cache, tmp_path):
    options = {
        "epochs": 4,
        "batch_size": 16,
        "temperature": 3,
        "loss": ["kd", "at"],
        "jitter": True,
        "seed": 5,
    }
    whole = kdcache.distill(cache, STUDENT, tmp_path / "whole", device="cpu", **options)
    with interrupted(tmp_path / "run", 2):
        kdcache.distill(cache, STUDENT, tmp_path / "run", device="cpu", **options)
    resumed = kdcache.distill(cache, STUDENT, tmp_path / "run", device="cpu")
    assert [x["loss"] for x in resumed["epochs"]] == [x["loss"] for x in whole["epochs"]]
    assert json.loads((tmp_path / "run/config.json").read_text())["jitter"] is True


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("label", "the labels"),
        ("views", "rows"),
        ("val", "validation data"),
        ("student", "the model"),
    ],
)
def test_a_run_does_not_resume_on_anything_else(tmp_path, change, message):
    data, cache, student = tmp_path / "data", tmp_path / "cache", partial(net, 4)
    make_images(data / "train", 45)
    make_images(data / "val", 6, seed=1)
    build(data, cache, views=1)
    with interrupted(tmp_path / "run", 1):
        kdcache.distill(cache, student, tmp_path / "run", epochs=3)
    if change in ("label", "val"):
        path = next(data.glob("train/a_red/*" if change == "label" else "val/a_red/*"))
        path.rename(path.parent.with_name("c_blue") / path.name)
    build(data, cache, views=1 + (change == "views"))
    with pytest.raises(KdcacheError, match=f"{message} changed"):
        kdcache.distill(
            cache, partial(net, 5) if change == "student" else student, tmp_path / "run"
        )


def test_masks_are_part_of_what_a_run_and_a_teachers_score_depend_on(tmp_path):
    train, val = write_masks(tmp_path / "data/train", 12), write_masks(tmp_path / "data/val", 16)
    options = {"task": "segmentation", "image_size": (40, 60), "views": 1}
    before = build(tmp_path / "data", tmp_path / "cache", zoo.pixel_colours(), **options)
    with interrupted(tmp_path / "run", 1):
        kdcache.distill(tmp_path / "cache", zoo.Segmenter, tmp_path / "run", epochs=3)
    for path in (train / "masks/1.png", val / "masks/15.png"):
        Image.fromarray(np.zeros((40, 60), np.uint8)).save(path)
    with pytest.raises(KdcacheError, match=r"the labels changed.*the validation data changed"):
        kdcache.distill(tmp_path / "cache", zoo.Segmenter, tmp_path / "run")
    after = build(tmp_path / "data", tmp_path / "cache", zoo.pixel_colours(), **options)
    assert after["teacher"]["validation"]["miou"] < before["teacher"]["validation"]["miou"] == 100


def test_two_students_of_one_class_are_two_rows_of_a_sweep(cache, tmp_path):
    ranking = kdcache.sweep(cache, [net(2), net(2), net(8)], tmp_path / "sweep", epochs=1)[
        "ranking"
    ]
    assert (
        len({row["runs"][0] for row in ranking}) == 6
        and len({row["student"] for row in ranking}) == 3
    )


def test_overwriting_keeps_the_old_weights_until_there_are_new_ones_and_resumes(
    cache, tmp_path, capsys
):
    out = tmp_path / "run"
    kdcache.distill(cache, "convnet-2", out, epochs=1)
    old = files_of(out)
    with pytest.raises(KdcacheError, match="not finite"):
        kdcache.distill(cache, out, out, pretrained=True, overwrite=True, lr=1e30, optimizer="sgd")
    with interrupted(out / "next", 2):
        kdcache.distill(cache, "convnet-4", out, epochs=4, overwrite=True)
    assert files_of(out).items() >= old.items() and kdcache.load_student(out).head.in_features == 16
    kdcache.distill(cache, "convnet-4", out, epochs=4, overwrite=True)
    assert "Resuming at step 1 of epoch 3" in capsys.readouterr().err
    assert kdcache.load_student(out).head.in_features == 32 and files_of(out).keys() == old.keys()


@pytest.mark.parametrize("name", ["run.json", "sweep.json"])
def test_another_tools_folder_is_never_touched(cache, tmp_path, name):
    (tmp_path / name).write_text('{"format": 1, "name": "mine"}')
    (tmp_path / "config.json").write_text("{}")
    before = files_of(tmp_path)
    for call in (kdcache.distill, kdcache.sweep):
        with pytest.raises(KdcacheError, match="another --out"):
            call(cache, STUDENT, tmp_path, overwrite=True)
    assert files_of(tmp_path) == before


def test_what_would_fail_later_fails_before_the_first_epoch(cache, tmp_path, monkeypatch):
    with pytest.raises(KdcacheError, match="--batch-size or --image-size"):
        kdcache.distill(cache, zoo.with_batch_norm, tmp_path / "run", batch_size=1)
    monkeypatch.setitem(sys.modules, "pycocotools.cocoeval", None)
    data = write_boxes(tmp_path / "data", "voc")
    with pytest.raises(KdcacheError, match=r"\.\[detection\]"):
        kdcache.train(zoo.retinanet, data, tmp_path / "run", task="detection", val=data)
    assert not (tmp_path / "run").exists()


def test_bytes_written_grow_in_step_with_views_and_epochs(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    replace = os.replace
    monkeypatch.setattr(
        "pathlib.Path.replace",
        lambda old, new: (written.append(old.stat().st_size), replace(old, new)),
    )
    images, totals = make_images(tmp_path / "images", 6), []
    for count in (12, 120):
        build(images, tmp_path / f"cache{count}", views=count)
        totals.append(sum(written))
        written.clear()
        kdcache.distill(
            tmp_path / f"cache{count}", net(2), tmp_path / f"run{count}", epochs=count, lr=0.01
        )
        totals.append(sum(written))
        written.clear()
    assert totals[2] < 12 * totals[0] and totals[3] < 12 * totals[1]


def test_frozen_layers_keep_their_weights_and_statistics(cache, tmp_path):
    kdcache.distill(cache, "convnet-2", tmp_path / "first", epochs=1)
    weights = tmp_path / "first/last.safetensors"
    kdcache.distill(
        cache, "convnet-2", tmp_path / "next", epochs=2, weights=weights, freeze="..block2"
    )
    before, after = (load_file(tmp_path / name / "last.safetensors") for name in ("first", "next"))
    kept = {name.partition(".")[0] for name in before if torch.equal(before[name], after[name])}
    moved = {
        name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])
    }
    assert kept >= {"block1", "block2"} and moved == {"block3", "hidden", "head"}
    with pytest.raises(KdcacheError, match="no parameter left"):
        kdcache.distill(cache, "convnet-2", tmp_path / "none", freeze="..head")


def test_a_backbone_distilled_without_labels_is_fine_tuned_on_a_few(stripes, tmp_path):
    options = {"task": "embedding", "ignore_labels": True, "views": 4, "augment": "shift"}
    kdcache.build_cache(stripes / "teacher", stripes / "data", tmp_path / "cache", **options)
    kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "backbone", epochs=20, lr=0.01)
    options = {"fraction": 0.1, "epochs": 10, "lr": 0.01, "augment": "shift"}
    tuned = kdcache.train(
        tmp_path / "backbone",
        stripes / "data",
        tmp_path / "tuned",
        pretrained=True,
        freeze="..hidden",
        **options,
    )
    alone = kdcache.train("convnet-4", stripes / "data", tmp_path / "alone", **options)
    assert 12 < tuned["epochs"][0]["samples"] < 40 and tuned["top1"] > alone["top1"] + 10


def test_a_part_of_a_cache_lies_within_every_larger_part(cache, tmp_path):
    counts = [
        kdcache.distill(cache, STUDENT, tmp_path / str(share), epochs=1, fraction=share)["epochs"][
            0
        ]["samples"]
        for share in (0.2, 0.6, 1)
    ]
    assert 8 < counts[0] < 30 < counts[1] < 70 < counts[2] == 90


def test_balance_lifts_the_rare_class(tmp_path):
    rng = np.random.default_rng(0)

    def data(counts):
        labels = np.repeat([0, 1], counts)
        levels = (110 + 30 * labels + rng.normal(0, 15, len(labels))).astype(np.uint8)
        return [
            (np.full((4, 4, 3), level), int(label))
            for level, label in zip(levels, labels, strict=True)
        ]

    train, val, options = (
        data([400, 12]),
        data([200, 200]),
        {"epochs": 20, "lr": 0.05, "augment": "none"},
    )
    scores = [
        kdcache.train(
            partial(net, 4, 2), train, tmp_path / str(on), val=val, balance=on, **options
        )["top1"]
        for on in (False, True)
    ]
    assert scores[0] + 10 < scores[1] > 78


def test_a_layer_loss_trains_any_layer_in_a_loop_of_the_users(stripes):
    import timm

    torch.manual_seed(0)
    dataset = kdcache.CachedDataset(stripes / "cache", 60, features=["block2"])
    student = timm.create_model("test_vit", img_size=16, patch_size=4, depth=2, num_classes=3)
    hint = kdcache.LayerLoss(dataset, student, "blocks.1", "block2")
    optimizer, values = torch.optim.Adam(student.parameters(), 3e-3), []
    for batch in (batch for _ in range(8) for batch in dataset):
        student(batch.images)
        (value := hint(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        values.append(value.item())
    assert values[-1] < 0.8 * values[0]
    hint.remove()
    assert not any(module._forward_hooks for module in student.modules())


@pytest.mark.parametrize(
    "call",
    [
        lambda cache, home: kdcache.distill(cache, STUDENT, None),
        lambda cache, home: kdcache.distill(None, STUDENT, home / "run"),
        lambda cache, home: kdcache.distill(cache, 3, home / "run"),
        lambda cache, home: kdcache.distill(cache, STUDENT, cache / "manifest.json/run"),
        lambda cache, home: kdcache.distill(
            cache, STUDENT, home / "run", loss="ce", loss_options={"ce": {"smooth": 1}}
        ),
        lambda cache, home: kdcache.distill(cache, STUDENT, home / "run", loss="kd", losses="ce"),
        lambda cache, home: kdcache.distill(cache, STUDENT, home / "run", recipe="nonsense"),
        lambda cache, home: kdcache.distill(cache, STUDENT, home / "run", normalize=3),
        lambda cache, home: kdcache.sweep(cache, STUDENT, home / "sweep", loss_options={"kdd": {}}),
        lambda cache, home: kdcache.sweep(cache, [], home / "sweep"),
        lambda cache, home: kdcache.CachedDataset(cache, device="tpu"),
        lambda cache, home: kdcache.CachedDataset(cache, mean="grey"),
        lambda cache, home: kdcache.CachedDataset(cache, temperature=0),
        lambda cache, home: kdcache.build_cache([], cache.parent / "images", home / "cache"),
        lambda cache, home: kdcache.build_cache(zoo.teacher(), 5, home / "cache"),
        lambda cache, home: kdcache.inspect(cache, html=home),
        lambda cache, home: kdcache.evaluate(home, cache),
        lambda cache, home: kdcache.layers(None),
    ],
)
def test_bad_input_raises_kdcaches_own_error(cache, tmp_path, call):
    with pytest.raises(KdcacheError):
        call(cache, tmp_path)


def test_a_short_run_leaves_batch_norm_with_the_statistics_of_its_data(tmp_path):
    norm = nn.BatchNorm2d(3, momentum=0.01)
    model = nn.Sequential(norm, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    options = {"image_size": 16, "normalize": "0,0,0/1,1,1", "augment": "none", "batch_size": 30}
    kdcache.train(model, make_images(tmp_path / "images"), tmp_path / "run", epochs=2, **options)
    saved = load_file(tmp_path / "run" / "last.safetensors")
    assert saved["0.running_mean"].tolist() == pytest.approx([(54.5 + 140 / 3) / 255] * 3, abs=0.05)
    assert saved["0.running_var"].max() < 0.1
    assert norm.momentum == 0.01


def test_a_collapsed_student_does_not_end_a_sweep(cache, tmp_path, monkeypatch):
    verdicts = iter(["gives one output", None])
    monkeypatch.setattr("kdcache.training.checks.collapse", lambda *_: next(verdicts))
    result = kdcache.sweep(cache, net(8), tmp_path / "sweep", epochs=1)
    assert len(result["ranking"]) == 1 and "has collapsed" in result["notes"][-1]
