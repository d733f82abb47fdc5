"""A project that release 0.1.0 made: its caches and its interrupted runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import kdcache
from tests import zoo
from tests.support import assert_matches_teacher, assert_same_rows, files_of, make_images, rows_of

PROJECT = Path(__file__).parents[1] / "fixtures" / "format-1" / "project"
UNBROKEN = json.loads((PROJECT / "losses.json").read_text())  # each epoch's, as 0.1.0 found them


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(PROJECT, tmp_path / "project")


def wide_teacher():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return zoo.ColourNet(5)


def losses_of(run):
    return [epoch["loss"] for epoch in run["epochs"]]


@pytest.mark.parametrize(
    ("name", "teacher"),
    [("teacher", zoo.teacher), ("probe", zoo.teacher), ("subset", wide_teacher)],
)
def test_a_cache_verifies_and_grows_with_no_option_given(project, name, teacher):
    cache, images = project / f"{name}.zarr", project / "images"
    before, files = rows_of(cache), files_of(cache)
    assert kdcache.verify(cache, teacher())["largest_difference"] < 0.01
    assert files_of(cache) == files
    assert kdcache.build_cache(teacher(), images, cache, device="cpu")["rows_computed"] == 0
    assert_same_rows(rows_of(cache), before)
    make_images(images, 6, seed=1)
    grown = kdcache.build_cache(teacher(), images, cache, views=3, device="cpu")
    assert (grown["rows_computed"], grown["samples"]) == (12 + 3 * 6, 18)
    assert json.loads((cache / "manifest.json").read_text())["format"] == 2
    assert kdcache.verify(cache, teacher())["ok"]


def test_a_build_that_was_cut_short_resumes(project):
    cache = project / "teacher.zarr"
    before = rows_of(cache)
    (cache / "logits.fp16.values/c.1.0.0").unlink()
    assert (
        kdcache.build_cache(zoo.teacher(), project / "images", cache, device="cpu")["rows_computed"]
        == 12
    )
    assert_same_rows(rows_of(cache), before, 1e-3)
    assert assert_matches_teacher(cache) == 24


def test_interrupted_runs_resume_to_the_losses_of_unbroken_ones(project, capsys):
    distilled = kdcache.distill(
        project / "teacher.zarr",
        zoo.student,
        project / "distilling",
        loss=["ce", "kd", "fitnet"],
        device="cpu",
    )
    trained = kdcache.train(zoo.student, project / "images", project / "training", device="cpu")
    assert capsys.readouterr().err.count("Resuming at step 1 of epoch 2") == 2
    assert losses_of(distilled) == pytest.approx(UNBROKEN["distilling"], rel=1e-4)
    assert losses_of(trained) == pytest.approx(UNBROKEN["training"], rel=1e-4)


def test_the_same_settings_and_seed_give_the_same_losses(project, tmp_path):
    options = {"epochs": 3, "batch_size": 4, "lr": 3e-3, "optimizer": "adamw", "device": "cpu"}
    options["weight_decay"] = 0.05
    trained = kdcache.train(zoo.student, project / "images", tmp_path / "a", **options)
    options |= {"loss": ["ce=1", "kd=1", "fitnet=100"], "temperature": 4, "raw_features": True}
    distilled = kdcache.distill(project / "teacher.zarr", zoo.student, tmp_path / "b", **options)
    assert losses_of(trained) == pytest.approx(UNBROKEN["training"], rel=1e-4)
    assert losses_of(distilled) == pytest.approx(UNBROKEN["distilling"], rel=1e-4)
