import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kdcache
from tests import texts, victims
from tests.support import TEACHER, ZOO, assert_same_rows, build, rows_of, start_process

OPTIONS = {"views": 3, "feature": "body", "augment": "strong"}


def torchrun(*arguments, module="kdcache", **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [
        *launcher,
        *rendezvous,
        "-m",
        module,
        *map(str, arguments),
        "--device",
        "cpu",
        "--json",
    ]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | environment,
        check=False,
    )


def test_two_ranks_finish_a_build_that_one_began_with_the_same_rows(shared, tmp_path):
    images = shared / "images"
    build(images, tmp_path / "alone", **OPTIONS)
    start_process(victims.build_killed_at_sync, images, tmp_path / "cache", OPTIONS, 48).join()
    known = ["--image-size", 16, "--normalize", "none", "--feature", "body"]
    result = torchrun(
        "build-cache", "--teacher", TEACHER, "--data", images, "--out", tmp_path / "cache", *known
    )
    assert result.returncode == 0, result.stderr
    assert 3 * 26 < json.loads(result.stdout)["rows_computed"] < 270
    assert_same_rows(rows_of(tmp_path / "cache"), rows_of(tmp_path / "alone"), 0.01)


def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(768, num_classes))


def test_two_ranks_learn_what_one_does_from_the_whole_batch(cache, shared, tmp_path):
    student, options = f"{__file__}:linear", ["--epochs", 3, "--optimizer", "sgd", "--lr", 0.001]
    result = torchrun(
        "distill",
        "--from-cache",
        cache,
        "--student",
        student,
        "--out",
        tmp_path / "two",
        "--batch-size",
        15,
        "--accumulate",
        3,
        "--val",
        shared / "images",
        *options,
    )
    assert result.returncode == 0, result.stderr
    one = kdcache.distill(
        cache,
        student,
        tmp_path / "one",
        batch_size=90,
        epochs=3,
        optimizer="sgd",
        lr=0.001,
        val=shared / "images",
        device="cpu",
    )
    for ours, theirs in zip(json.loads(result.stdout)["epochs"], one["epochs"], strict=True):
        assert all(
            ours[key] == pytest.approx(theirs[key], rel=1e-3) for key in ("samples", "loss", "top1")
        )
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "last.safetensors") for name in ("one", "two"))
    )
    assert result.stderr.count("Epoch 3/3") == 1


def test_a_killed_rank_ends_the_job_and_it_resumes(cache, tmp_path):
    flag = tmp_path / "flag"
    flag.write_text(str(tmp_path / "run" / "checkpoint.safetensors"))
    losses = ["--loss", "tests.victims:loss_that_kills_rank_1", "--loss", "fitnet"]
    command = [
        "distill",
        "--from-cache",
        cache,
        "--student",
        "convnet-2",
        "--out",
        tmp_path / "run",
        "--epochs",
        4,
        "--batch-size",
        16,
        *losses,
    ]
    killed = torchrun(*command, KILL_FLAG=str(flag))
    assert killed.returncode != 0 and "SIGKILL" in killed.stderr and not flag.exists()
    resumed = torchrun(*command, KILL_FLAG=str(flag))
    assert "Resuming" in resumed.stderr, resumed.stderr
    assert [epoch["samples"] for epoch in json.loads(resumed.stdout)["epochs"]] == [90] * 4


def test_ranks_train_beside_unused_parameters_and_leave_no_thread_behind(cache, tmp_path):
    """A thread of gloo's that frees a tensor while Python shuts down aborts the process."""
    options = ["--epochs", 2, "--lr", 0.01, "--batch-size", 16, "--loss", "kd=1"]
    student = ["--student", f"{ZOO}:ColourNet", "--out", tmp_path / "run"]
    result = torchrun(
        "distill", "--from-cache", cache, *student, *options, module="tests.watched_exit"
    )
    assert result.returncode == 0, result.stderr
    assert [epoch["samples"] for epoch in json.loads(result.stdout)["epochs"]] == [90] * 2
    assert result.stderr.count("gloo threads at exit: 0") == 2, result.stderr


def test_two_ranks_cache_text_and_agree_on_their_races(tmp_path):
    data, model = (
        texts.write_prose(tmp_path / "data"),
        texts.language_model(tmp_path / "model", weights=True),
    )
    options = ["--task", "causal-lm", "--max-length", 16, "--allow-low-accuracy"]
    result = torchrun(
        "build-cache", "--teacher", model, "--data", data, "--out", tmp_path / "cache", *options
    )
    assert result.returncode == 0, result.stderr
    assert kdcache.verify(tmp_path / "cache", model)["ok"]
    epochs = -(-600 * 2 * 2 // json.loads(result.stdout)["samples"])  # steps enough for races
    options = ["--student", model, "--out", tmp_path / "run", "--batch-size", 2, "--epochs", epochs]
    result = torchrun("distill", "--from-cache", tmp_path / "cache", *options)
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)
    assert len(run["races"]) == 3 and run["epochs"][-1]["loss"] < run["epochs"][0]["loss"]
