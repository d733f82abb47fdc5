"""bfloat16 on a CPU, and torch.compile."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import kdcache
from kdcache import KdcacheError
from tests import zoo
from tests.support import interrupted

RUN = {"epochs": 6, "batch_size": 8, "lr": 0.01, "loss": "kd", "device": "cpu"}


@pytest.fixture
def clocked(monkeypatch):
    """A student whose steps take the given seconds in each type, and the types that it ran in."""
    now = [0.0]
    monkeypatch.setattr("kdcache.training.precision.has_fast_bf16", lambda device: True)
    monkeypatch.setattr("kdcache.training.precision.perf_counter", lambda: now[0])

    def make(wide, narrow, error=0):
        torch.manual_seed(0)
        student, types = zoo.student(3), []

        def tick(module, inputs, output):
            is_narrow = output.dtype == torch.bfloat16
            now[0] += narrow if is_narrow else wide
            types.extend([output.dtype] * module.training)
            return output * (1 + error * is_narrow)

        student[-1].register_forward_hook(tick)
        return student, types

    return make


@pytest.mark.parametrize(
    ("timing", "options", "chosen"),
    [
        ((1, 0.6), {}, torch.bfloat16),
        ((1, 1.8), {}, torch.float32),
        ((0.01, 0.001), {}, torch.float32),  # over before it would pay
        ((1, 0.6, 50), {}, torch.float32),  # other losses
        ((1, 0.6), {"precision": "fp32"}, torch.float32),
    ],
)
def test_bfloat16_is_taken_only_where_it_pays(cache, tmp_path, clocked, timing, options, chosen):
    student, types = clocked(*timing)
    kdcache.distill(cache, student, tmp_path / "run", **RUN, **options)
    assert set(types[-60:]) == {chosen}


def test_a_resumed_run_keeps_its_type_without_another_trial(cache, tmp_path, clocked):
    with interrupted(tmp_path / "run", 2):
        kdcache.distill(cache, clocked(1, 0.6)[0], tmp_path / "run", **RUN)
    student, types = clocked(1, 5)
    kdcache.distill(cache, student, tmp_path / "run")
    assert set(types) == {torch.bfloat16}
    assert json.loads((tmp_path / "run/config.json").read_text())["takes_bf16"]


def test_a_compiled_run_learns_the_same_and_its_taps_still_work(cache, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    options = RUN | {"epochs": 4, "batch_size": 8, "loss": ["kd=1", "fitnet@block2.1:body=1"]}
    plain, compiled = (
        kdcache.distill(cache, "convnet-4", tmp_path / str(x), compile=x, **options)["epochs"][-1]
        for x in (False, True)
    )
    assert len(graphs) == 3  # block1, block3 and hidden
    assert compiled["terms"] == pytest.approx(plain["terms"], rel=1e-3)


def test_a_failed_compilation_names_the_option(cache, tmp_path, monkeypatch):
    def backend(graph, inputs):
        raise OSError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    student = nn.Sequential(zoo.student(3))
    with pytest.raises(KdcacheError, match=r"no compiler.*Drop --compile"):
        kdcache.distill(cache, student, tmp_path / "run", compile=True, **RUN)
    assert "forward" not in vars(student)
