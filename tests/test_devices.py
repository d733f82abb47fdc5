"""What differs between devices, as far as a CPU and some mocks can show it."""

import itertools
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.launcher import LaunchConfig

import kdcache
from kdcache import KdcacheError
from kdcache.losses.forms import resize
from kdcache.tasks.common.detectors import without_transform
from tests import zoo
from tests.support import STUDENT, build

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("detector", [zoo.retinanet, zoo.fcos])
def test_anchors_and_boxes_stay_in_fp32_under_bf16(detector, device):
    model, seen = detector(2).eval().to(device), {}
    model.postprocess_detections = lambda heads, anchors, sizes: seen.update(heads, at=anchors[0])
    images = torch.zeros(1, 3, 8, 1604, device=device)  # bfloat16 has no 1,602
    with torch.no_grad(), without_transform(model):
        model(images)
        exact = torch.cat(seen["at"])
        with torch.autocast(device, torch.bfloat16):
            model(images)
    assert torch.equal(torch.cat(seen["at"]), exact)
    assert seen["bbox_regression"][0].dtype == torch.float32


@pytest.mark.parametrize(("rank", "change"), [(2, 0.004), (0, 4.0)])
def test_verify_forgives_a_swap_of_the_last_rank_kept(images, tmp_path, rank, change):
    tied = torch.tensor([9, 5.002, 5, *[-5] * 17])
    teacher = zoo.Channels(then=lambda logits: tied.expand(len(logits), -1) + 0 * logits[:, :1])
    build(images, tmp_path / "cache", teacher, logits="top2", views=1, ignore_labels=True)
    tied[rank] += change
    if change < 1:
        assert kdcache.verify(tmp_path / "cache", teacher)["largest_difference"] < 0.01
    else:
        with pytest.raises(KdcacheError, match="differs from the cache"):
            kdcache.verify(tmp_path / "cache", teacher)


def overflowing_at(steps):
    """A loss whose gradient is not finite either, in these steps of a run."""

    def spiky(student, teacher):
        return kdcache.losses.kd(student, teacher) * (torch.inf if next(calls) in steps else 1)

    calls = itertools.count()
    return spiky


FIXED = {"epochs": 3, "batch_size": 8, "lr": 0.01, "optimizer": "adamw"}


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_survives_one_overflow(cache, tmp_path, device):
    losses = ["ce=1", overflowing_at({12})]
    run = kdcache.distill(
        cache, STUDENT, tmp_path / "run", loss=losses, precision="fp16", device=device, **FIXED
    )
    assert 0 < run["epochs"][2]["loss"] < run["epochs"][0]["loss"] < 100


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_term_that_failed_first_is_blamed(cache, tmp_path, device, precision):
    losses = ["ce=1", overflowing_at(range(5, 999))]
    options = {"precision": precision, "device": device} | FIXED
    with pytest.raises(KdcacheError, match="spiky is not finite by step"):
        kdcache.distill(cache, STUDENT, tmp_path / "run", loss=losses, **options)


@pytest.fixture
def mps(monkeypatch):
    """Tensors stay on the CPU. Gives the threads that sent any to MPS, and the seeds set there."""
    threads, seeds, to = set(), [], torch.Tensor.to

    def moved(tensor, *arguments, **options):
        if arguments and isinstance(arguments[0], torch.device) and arguments[0].type == "mps":
            threads.add(threading.current_thread())
            arguments = ("cpu", *arguments[1:])
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", moved)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", seeds.append)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    return threads, seeds


@pytest.mark.parametrize("embed", [False, True])
def test_mps_is_used_from_one_thread_and_seeded(images, tmp_path, mps, embed):
    threads, seeds = mps
    build(images, tmp_path / "cache", views=1, embed_images=embed, device="mps")
    kdcache.distill(tmp_path / "cache", STUDENT, tmp_path / "run", device="mps", **FIXED)
    assert threads == {threading.main_thread()}
    assert len(set(seeds)) >= 3 * (90 // 8)


def test_mps_out_of_memory_halves_the_batch(images, tmp_path):
    def limit(module, inputs):
        if len(inputs[0]) > 10:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)")

    teacher = zoo.teacher()
    teacher.register_forward_pre_hook(limit)
    assert build(images, tmp_path / "cache", teacher, views=1)["rows_computed"] == 90


def test_mps_is_not_asked_to_pool_to_a_size_that_does_not_divide(monkeypatch):
    class OnMps(torch.Tensor):
        is_mps = True

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def pool_as_mps_does(maps, size, pool=F.adaptive_avg_pool2d):
        assert not (maps.is_mps and (maps.shape[2] % size[0] or maps.shape[3] % size[1]))
        return pool(maps, size)

    maps = torch.rand(2, 3, 7, 8)
    expected = F.adaptive_avg_pool2d(maps, (4, 4))
    monkeypatch.setattr(F, "adaptive_avg_pool2d", pool_as_mps_does)
    assert torch.equal(resize(maps.as_subclass(OnMps), (4, 4)), expected)


@pytest.mark.skipif(not hasattr(LaunchConfig, "shutdown_timeout"), reason="it is fixed at 30 s")
def test_torchrun_waits_nearly_as_long_as_the_slurm_script_asks(monkeypatch):
    script = (Path(__file__).parents[1] / "docs/scaling.md").read_text()
    for name, value in re.findall(r"^export (\w+)=(\S+)", script, re.M):
        monkeypatch.setenv(name, value)
    warning = int(re.search(r"--signal=TERM@(\d+)", script)[1])
    assert 0.8 * warning < LaunchConfig(1, 1, 1).shutdown_timeout < warning
