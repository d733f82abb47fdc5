import copy
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kdcache
from kdcache import KdcacheError
from kdcache.losses.catalogue import LOSSES
from tests import victims, zoo
from tests.support import STUDENT, ZOO, build, files_of, make_images, start_process


def test_losses_equal_a_live_teachers_step_for_step(images, tmp_path):
    build(images, tmp_path / "cache", views=3, logits="fp32", augment="strong")
    student = nn.Sequential(*(m for m in zoo.student(3) if not isinstance(m, nn.Dropout)))
    twin, teacher, cached, live = copy.deepcopy(student), zoo.teacher().eval(), [], []

    def recorded_kd(ours, theirs):
        cached.append(kdcache.losses.kd(ours, theirs))
        return cached[-1]

    settings = {"epochs": 3, "batch_size": 15, "lr": 0.01, "weight_decay": 0, "optimizer": "adamw"}
    settings |= {"schedule": "constant", "warmup": 0, "device": "cpu"}
    kdcache.distill(tmp_path / "cache", student, tmp_path / "run", loss=[recorded_kd], **settings)
    dataset = kdcache.CachedDataset(tmp_path / "cache", 15)
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    for batch in (batch for _ in range(3) for batch in dataset):
        with torch.no_grad():
            targets = teacher(batch.images)
        live.append(kdcache.losses.kd(twin(batch.images), targets))
        live[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.stack(cached[-18:]), torch.stack(live), rtol=1e-3, atol=0)


def test_unlabelled_images_teach_after_the_teacher_is_deleted(images, tmp_path, capsys):
    code = Path(shutil.copy(ZOO, tmp_path / "doomed.py"))
    (tmp_path / "names.txt").write_text("a_red\nb_green\nc_blue")
    flat = make_images(tmp_path / "flat", 60, seed=3, labelled=False)
    build(flat, tmp_path / "cache", f"{code}:teacher", teacher_classes=tmp_path / "names.txt")
    code.unlink()
    run = kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "run", val=images, epochs=40)
    assert run["losses"][0] == "kd=0.5" and run["top1"] == 100
    assert "drops ce" in capsys.readouterr().err
    names = {
        "run.json",
        "config.json",
        "metrics.jsonl",
        "curves.svg",
        "last.safetensors",
        "best.safetensors",
        "last-projection.safetensors",
        "best-projection.safetensors",
        "training-samples.safetensors",
    }
    assert {path.name for path in (tmp_path / "run").iterdir()} == names


@pytest.mark.parametrize(
    "name", [*(x for x in LOSSES if x != "attention_kl"), f"{ZOO}:absolute_error"]
)
def test_every_loss_moves_the_student_towards_its_target(stripes, tmp_path, name):
    """An adaptor, or BatchNorm's statistics, can lower a loss with the student standing still."""
    options = {"loss": name, "epochs": 4, "batch_size": 30, "weight_decay": 0, "optimizer": "adamw"}
    student = "convnet-8" if name == "vector" else "convnet-4"  # it needs the teacher's width
    runs = [
        kdcache.distill(stripes / "cache", student, tmp_path / str(lr), lr=lr, **options)
        for lr in (1e-9, 0.01)
    ]
    still, moved = (kdcache.load_student(run["run"]).block1[0].weight for run in runs)
    assert (moved - still).norm() > 0.05 * still.norm()
    assert runs[1]["epochs"][-1]["loss"] < 0.98 * runs[0]["epochs"][-1]["loss"]


def test_a_student_learns_from_the_teacher_alone_what_it_could_not_guess(stripes, tmp_path):
    untrained, taught = (
        kdcache.distill(
            stripes / "cache", "convnet-4", tmp_path / str(lr), loss="kd", lr=lr, epochs=16
        )
        for lr in (1e-9, 0.01)
    )
    assert untrained["top1"] < 45 and 70 < taught["top1"] < 100


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("features", "ce kd feature_mse@layer2:relu#1 feature_mse@layer3:relu#2"),
        ("face", "kd rkd@penultimate:penultimate"),
        ("few-shot", "ce rkd@penultimate:penultimate sp@layer3:relu#2"),
    ],
)
def test_a_recipe_equals_the_options_that_it_prints(images, tmp_path, recipe, expected):
    teacher = zoo.teacher()
    teacher.pool.forward = lambda maps: nn.functional.adaptive_avg_pool2d(maps, 2).flatten(1)
    build(images, tmp_path / "cache", teacher, views=1, recipe=recipe)
    options = {"epochs": 1, "batch_size": 32, "device": "cpu"}
    run = kdcache.distill(tmp_path / "cache", "resnet8", tmp_path / "recipe", **options)
    assert [loss.rpartition("=")[0] for loss in run["losses"]] == expected.split()
    spelled = kdcache.distill(
        tmp_path / "cache", "resnet8", tmp_path / "spelled", loss=run["losses"], **options
    )
    assert spelled["epochs"][0]["loss"] == run["epochs"][0]["loss"]


@pytest.mark.parametrize(("ignored", "expected"), [(False, ["ce", "rkd"]), (True, ["rkd"])])
def test_labels_stand_in_for_logits_that_a_recipe_lacks(images, tmp_path, ignored, expected):
    options = {"recipe": "face", "logits": "none", "ignore_labels": ignored}
    options |= {"task": "embedding", "embedding_layer": "penultimate"}
    build(images, tmp_path / "cache", views=1, **options)
    run = kdcache.distill(tmp_path / "cache", "resnet8", tmp_path / "run", epochs=1)
    assert [loss.partition("=")[0].partition("@")[0] for loss in run["losses"]] == expected


def test_a_reduced_form_gives_the_loss_that_its_map_gives(images, tmp_path):
    terms = []
    for name, features in (("maps", ["body"]), ("reduced", ["body:attention", "body:pooled"])):
        build(images, tmp_path / name, views=1, feature=features, feature_encoding="fp32")
        losses = ["at@layer2:body=100", "rkd@layer3:body=1"]
        run = kdcache.distill(
            tmp_path / name, "resnet8", tmp_path / f"{name}-run", loss=losses, epochs=1
        )
        terms.append(run["epochs"][0]["terms"])
    assert terms[0] == pytest.approx(terms[1], rel=1e-3)
    with pytest.raises(KdcacheError, match="build-cache --feature body:map"):
        kdcache.distill(tmp_path / "reduced", "resnet8", tmp_path / "run", loss="sp@layer3:body")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 41}, "--views 3.*--allow-few-views"),
        ({"loss": "at@layer9:body"}, "layer3"),
        ({"loss": ["kd", "kd=2"]}, "twice"),
        ({"loss": "kd", "loss_options": {"kd": {"standardise": True}}}, "standardize"),
        ({"lr": -1}, "--lr"),
        ({"device": "tpu"}, "not available"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(cache, tmp_path, options, message):
    with pytest.raises(KdcacheError, match=message):
        kdcache.distill(cache, "resnet8", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_non_finite_loss_names_its_term(cache, tmp_path):
    with pytest.raises(KdcacheError, match="not_a_number is not finite"):
        kdcache.distill(cache, STUDENT, tmp_path / "run", loss=["kd", f"{ZOO}:not_a_number"])


def test_accumulated_batches_equal_one_large_batch(cache, tmp_path):
    def linear(num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(768, num_classes))

    options = {
        "epochs": 2,
        "optimizer": "sgd",
        "clip": 0.5,
        "label_smoothing": 0.1,
        "device": "cpu",
    }
    kdcache.distill(cache, linear, tmp_path / "large", batch_size=30, **options)
    kdcache.distill(cache, linear, tmp_path / "small", batch_size=10, accumulate=3, **options)
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "last.safetensors") for name in ("large", "small"))
    )


def test_a_last_batch_of_one_and_bfloat16_work(cache, tmp_path):
    options = {"batch_size": 89, "epochs": 1, "precision": "bf16", "loss": ["kd", "cosine"]}
    run = kdcache.distill(cache, zoo.with_batch_norm, tmp_path / "run", **options)
    assert run["epochs"][0]["samples"] == 90


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_stopped_run_resumes_to_the_same_weights(cache, tmp_path, number, optimizer, capsys):
    options = {
        "epochs": 3,
        "batch_size": 16,
        "loss": ["kd", "fitnet", "pkdt"],
        "optimizer": optimizer,
        "lr": 1e-3,
        "device": "cpu",
    }
    whole = kdcache.distill(cache, STUDENT, tmp_path / "whole", **options)
    start_process(
        victims.distill_signalled_at_step, cache, STUDENT, tmp_path / "run", options, number, 8
    ).join()
    with pytest.raises(KdcacheError, match="epochs was 3 and is now 4"):
        kdcache.distill(cache, STUDENT, tmp_path / "run", **options | {"epochs": 4})
    resumed = kdcache.distill(cache, STUDENT, tmp_path / "run", **options)
    assert (
        f"Resuming at step {2 if number == signal.SIGTERM else 0} of epoch 2"
        in capsys.readouterr().err
    )
    assert [e["loss"] for e in resumed["epochs"]] == [e["loss"] for e in whole["epochs"]]
    weights = [load_file(tmp_path / name / "last.safetensors") for name in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_train_resumes_and_its_run_can_teach(images, tmp_path, monkeypatch):
    options = {"epochs": 12, "batch_size": 16, "augment": "strong", "device": "cpu"}
    kdcache.train("convnet-4", images, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("kdcache.training.loop.say", lambda text: 1 / ("2/12" not in text))
        kdcache.train("convnet-4", images, tmp_path / "run", **options)
    kdcache.train("convnet-4", images, tmp_path / "run", **options)
    weights = [load_file(tmp_path / name / "last.safetensors") for name in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    kdcache.build_cache(tmp_path / "run", images, tmp_path / "cache", views=1)
    again = kdcache.build_cache(
        "convnet-4", images, tmp_path / "cache", weights=tmp_path / "run/last.safetensors"
    )
    assert again["rows_computed"] == 0 and again["teacher"]["training"]["top1"] > 90


def test_a_finished_run_or_a_foreign_folder_is_never_overwritten_unasked(cache, images, tmp_path):
    kdcache.distill(cache, STUDENT, tmp_path / "run", epochs=1, tensorboard=True)
    assert list(tmp_path.glob("run/tensorboard/events*"))
    before = files_of(tmp_path)
    for out, overwrite in ((tmp_path / "run", False), (images, True)):
        with pytest.raises(KdcacheError, match="another --out"):
            kdcache.distill(cache, STUDENT, out, epochs=2, overwrite=overwrite)
    assert files_of(tmp_path) == before
    kdcache.distill(cache, STUDENT, tmp_path / "run", epochs=2, overwrite=True)
    assert json.loads((tmp_path / "run/config.json").read_text())["epochs"] == 2


def test_one_value_of_normalize_serves_each_channel_of_any_model(cache, shared, tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(768, 3))

    options = {"normalize": "none", "image_size": 16, "epochs": 2}
    kdcache.train(model, shared / "images", tmp_path / "alone", **options)
    kdcache.distill(cache, model, tmp_path / "taught", **options)
    for run in ("alone", "taught"):
        assert kdcache.load_student(tmp_path / run, model).preprocessing.std == (1, 1, 1)
