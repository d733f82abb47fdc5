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
from kdcache.config import DistillOptions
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

    settings = {"epochs": 3, "batch_size": 15, "lr": 0.01, "weight_decay": 0.05}
    kdcache.distill(
        tmp_path / "cache", student, tmp_path / "run", loss=[recorded_kd], device="cpu", **settings
    )
    options, dataset = DistillOptions(**settings), kdcache.CachedDataset(tmp_path / "cache", 15)
    optimizer = make_optimizer(twin, options)
    for step, batch in enumerate(batch for _ in range(3) for batch in dataset):
        with torch.no_grad():
            targets = teacher(batch.images)
        live.append(kdcache.losses.kd(twin(batch.images), targets))
        live[-1].backward()
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(options, (step + 0.5) / 18)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.stack(cached), torch.stack(live), rtol=1e-3, atol=0)


def test_unlabelled_images_teach_after_the_teacher_is_deleted(images, tmp_path, capsys):
    code = Path(shutil.copy(ZOO, tmp_path / "doomed.py"))
    (tmp_path / "names.txt").write_text("a_red\nb_green\nc_blue")
    flat = make_images(tmp_path / "flat", 60, seed=3, labelled=False)
    build(flat, tmp_path / "cache", f"{code}:teacher", teacher_classes=tmp_path / "names.txt")
    code.unlink()
    run = kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "run", val=images, epochs=40)
    assert run["losses"] == ["kd=0.5"] and run["top1"] == 100
    assert "drops ce" in capsys.readouterr().err
    names = {
        "run.json",
        "config.json",
        "metrics.jsonl",
        "curves.svg",
        "last.safetensors",
        "best.safetensors",
    }
    assert {path.name for path in (tmp_path / "run").iterdir()} == names


@pytest.mark.parametrize("name", [*LOSSES, f"{ZOO}:absolute_error"])
def test_every_loss_trains(cache, tmp_path, name):
    run = kdcache.distill(cache, "resnet8", tmp_path / "run", loss=name, epochs=5, batch_size=30)
    [first], [last] = (run["epochs"][i]["terms"].values() for i in (0, -1))
    assert last < first
    assert (
        load_file(tmp_path / "run/last.safetensors").keys()
        == kdcache.load_student(tmp_path / "run").state_dict().keys()
    )


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("features", "ce=0.7 kd=0.3 feature_mse@layer2:relu#1=0.25 feature_mse@layer3:relu#2=0.25"),
        ("face", "kd=0.4 rkd@penultimate:penultimate=15"),
        ("few-shot", "ce=0.3 rkd@penultimate:penultimate=10 sp@layer3:relu#2=450"),
    ],
)
def test_a_recipe_equals_the_options_that_it_prints(images, tmp_path, recipe, expected):
    teacher = zoo.teacher()
    teacher.pool.forward = lambda maps: nn.functional.adaptive_avg_pool2d(maps, 2).flatten(1)
    build(images, tmp_path / "cache", teacher, views=1, recipe=recipe)
    options = {"epochs": 1, "batch_size": 32, "device": "cpu"}
    run = kdcache.distill(tmp_path / "cache", "resnet8", tmp_path / "recipe", **options)
    assert run["losses"] == expected.split()
    spelled = kdcache.distill(
        tmp_path / "cache", "resnet8", tmp_path / "spelled", loss=run["losses"], **options
    )
    assert spelled["epochs"][0]["loss"] == run["epochs"][0]["loss"]


def test_a_reduced_form_gives_the_loss_that_its_map_gives(images, tmp_path):
    terms = []
    for name, features in (("maps", ["body"]), ("reduced", ["body:attention", "body:pooled"])):
        build(images, tmp_path / name, views=1, feature=features, feature_encoding="fp32")
        losses = ["at@layer2:body", "rkd@layer3:body"]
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
    run = kdcache.distill(cache, "torchvision:resnet18", tmp_path / "run", **options)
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
