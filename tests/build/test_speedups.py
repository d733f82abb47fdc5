"""Faster teachers. A made-up clock says what each way gains."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import kdcache
from kdcache.build import speedups
from kdcache.models.folding import find_folding
from kdcache.models.placement import Placement
from kdcache.models.shortcut import Shortcut
from kdcache.stream.cache import Cache
from tests import zoo
from tests.support import assert_same_rows, build, make_images, rows_of

OPTIONS = {"views": 4, "batch_size": 8}


@pytest.fixture
def images(tmp_path):
    return make_images(tmp_path / "images", 18)


@pytest.fixture
def machine(monkeypatch):
    """Every job is long, the CPU has bfloat16, and a way takes `costs[way]` of the time."""
    costs = {"bf16": 0.5, "late-bf16": 2.0, "fold": 0.9, "compile": 1.0}
    state = SimpleNamespace(now=0.0, costs=costs, graphs=0)
    ticks, taken = itertools.count(), Shortcut.taken

    def timed(shortcut, rows):
        costs = [state.costs[way] for way in shortcut.ways]
        state.now += torch.tensor(costs).prod().item() - 1
        return taken(shortcut, rows)

    clock = SimpleNamespace(perf_counter=lambda: next(ticks) + state.now)
    monkeypatch.setattr(Shortcut, "taken", timed)
    monkeypatch.setattr(speedups, "time", clock)
    monkeypatch.setattr(speedups, "has_fast_bf16", lambda device: True)
    monkeypatch.setattr(speedups, "_SHORTEST_JOB_SECONDS", 0)
    monkeypatch.setattr(speedups, "_HOPED", dict.fromkeys(speedups._HOPED, 0.9))
    monkeypatch.setattr(speedups, "_TRIAL_ROWS", 1)
    monkeypatch.setattr(Placement, "latency_ms", lambda placement, call: 1.0)
    return state


def chosen(cache):
    return Cache.open(cache).spec.speedups


def largest_gap(cache, other, column=1):
    ours, theirs = rows_of(cache), rows_of(other)
    return max((ours[key][column] - theirs[key][column]).abs().max() for key in ours)


def test_ways_that_pay_are_taken_and_the_module_comes_back_unchanged(images, tmp_path, machine):
    teacher = zoo.teacher()
    before = {name: value.clone() for name, value in teacher.state_dict().items()}
    build(images, tmp_path / "fast", teacher, **OPTIONS)
    build(images, tmp_path / "exact", teacher, precision="fp32", **OPTIONS)
    assert (chosen(tmp_path / "fast"), chosen(tmp_path / "exact")) == (("bf16", "fold"), ())
    assert 1e-3 < largest_gap(tmp_path / "fast", tmp_path / "exact") < 0.1
    assert kdcache.verify(tmp_path / "fast", teacher)["ok"]
    torch.testing.assert_close(dict(teacher.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "ways"),
    [
        ({"logits": "fp32"}, ()),
        ({"feature_encoding": "fp32"}, ()),
        ({"feature_encoding": "fp16"}, ("fold",)),
        ({"views": 1}, ()),  # too short to win back a trial
    ],
)
def test_what_was_asked_for_limits_the_ways(images, tmp_path, machine, options, ways):
    build(images, tmp_path / "cache", **OPTIONS | options)
    assert chosen(tmp_path / "cache") == ways


def test_a_slower_way_is_left(images, tmp_path, machine):
    machine.costs["bf16"] = 1.5
    build(images, tmp_path / "cache", **OPTIONS)
    assert chosen(tmp_path / "cache") == ("fold",)


def test_a_way_that_moves_the_probabilities_is_left(images, tmp_path, machine):
    teacher = zoo.Channels()
    teacher.head.weight.data /= 4
    teacher.head.bias.data += 200  # the softmax is the same, but bfloat16 has no digits left for it
    build(images, tmp_path / "cache", teacher, **OPTIONS)
    assert chosen(tmp_path / "cache") == ()
    teacher.head.bias.data -= 200
    build(images, tmp_path / "centred", teacher, **OPTIONS)
    assert chosen(tmp_path / "centred") == ("bf16",)


def test_a_probe_takes_bf16_only_where_its_features_vary_by_far_more(images, tmp_path, machine):
    def backbone(offset):
        torch.manual_seed(0)
        last = nn.Linear(3, 8)
        last.bias.data += offset
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), last, nn.Linear(8, 3))

    for name, offset, precision in (("fast", 0, "auto"), ("exact", 0, "fp32"), ("far", 99, "auto")):
        teacher = backbone(offset)
        build(images, tmp_path / name, teacher, head="probe", precision=precision, **OPTIONS)
    assert (chosen(tmp_path / "fast"), chosen(tmp_path / "far")) == (("bf16",), ())
    fast, exact = (rows_of(tmp_path / name) for name in ("fast", "exact"))
    logits = (torch.stack([rows[key][1] for key in exact]) for rows in (fast, exact))
    assert kdcache.losses.kd(*logits, 1.0) < speedups.MOST_KL


def test_verify_allows_a_bf16_cache_one_stray_row_but_no_general_change(images, tmp_path, machine):
    def changed(rows):
        def scale(_, inputs, logits):
            logits[rows] *= 1.1

        (teacher := zoo.teacher()).register_forward_hook(scale)
        return teacher

    build(images, tmp_path / "fast", zoo.teacher(), **OPTIONS)
    build(images, tmp_path / "exact", zoo.teacher(), precision="fp32", **OPTIONS)
    assert kdcache.verify(tmp_path / "fast", changed(0))["largest_difference"] > 0.08
    for cache, rows in (("fast", slice(None)), ("exact", 0)):
        with pytest.raises(kdcache.KdcacheError, match="Its code has changed"):
            kdcache.verify(tmp_path / cache, changed(rows))


def test_first_layers_that_bf16_spoils_stay_in_fp32(images, tmp_path, machine):
    machine.costs["late-bf16"] = 0.7
    teacher, seen = zoo.teacher(), []
    teacher.stem[0].register_forward_hook(lambda _, inputs, maps: maps + 300 - 300)
    for part in (teacher.stem[0], teacher.body[0]):
        part.register_forward_hook(lambda _, inputs, maps: seen.append(maps.dtype))
    build(images, tmp_path / "cache", teacher, **OPTIONS)
    assert chosen(tmp_path / "cache") == ("late-bf16", "fold")
    assert seen[-2:] == [torch.float32, torch.bfloat16] and not torch.is_autocast_enabled("cpu")
    assert kdcache.verify(tmp_path / "cache", teacher)["ok"]


def test_a_grown_cache_keeps_its_ways_whatever_the_clock_says(images, tmp_path, machine):
    build(images, tmp_path / "whole", **OPTIONS | {"views": 6})
    build(images, tmp_path / "grown", **OPTIONS)
    machine.costs = dict.fromkeys(machine.costs, 9.0)
    build(images, tmp_path / "grown", **OPTIONS | {"views": 6})
    assert_same_rows(rows_of(tmp_path / "grown"), rows_of(tmp_path / "whole"))


def test_a_cache_grows_in_fp32_on_a_cpu_without_bf16(images, tmp_path, machine, monkeypatch):
    build(images, tmp_path / "cache", **OPTIONS)
    monkeypatch.setattr(speedups, "has_fast_bf16", lambda device: False)
    build(make_images(images, 3, seed=1), tmp_path / "cache")
    new = [row for (key, _), row in rows_of(tmp_path / "cache").items() if "/1-" in key]
    inputs, logits = (torch.stack([row[n] for row in new]) for n in (0, 1))
    torch.testing.assert_close(logits, zoo.teacher().eval()(inputs), atol=0, rtol=1e-3)


def test_a_feature_that_bf16_spoils_ends_its_use(images, tmp_path, machine):
    teacher = zoo.teacher()
    teacher.stem.append(nn.Identity())
    faint = teacher.stem[2].faint = nn.Identity()
    teacher.stem[2].register_forward_hook(lambda _, inputs, x: (faint(x + 300 - 300), x)[1])
    build(images, tmp_path / "cache", teacher, **OPTIONS)
    assert "bf16" in chosen(tmp_path / "cache")
    build(images, tmp_path / "cache", teacher, feature="stem.2.faint")
    assert "bf16" not in chosen(tmp_path / "cache")
    assert kdcache.verify(tmp_path / "cache", teacher)["ok"]


def with_statistics(module):
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            for values in (part.running_mean, part.running_var, part.weight.data, part.bias.data):
                values.copy_(torch.linspace(0.3, 2, len(values)))
    return module.eval()


def test_layers_keep_their_meaning_when_folded(images, tmp_path, machine):
    machine.costs["bf16"] = 2
    teacher = with_statistics(zoo.teacher())
    options = OPTIONS | {"feature": ["stem.0", "stem.1", "body.1"], "feature_encoding": "fp16"}
    for name, precision in (("fast", "auto"), ("exact", "fp32")):
        build(
            images,
            tmp_path / name,
            teacher,
            precision=precision,
            allow_low_accuracy=True,
            **options,
        )
    assert chosen(tmp_path / "fast") == ("fold",)
    assert_same_rows(rows_of(tmp_path / "fast"), rows_of(tmp_path / "exact"), 0.02)


class Tangled(nn.Module):
    """Only the first two convolutions serve one BatchNorm alone."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1, bias=bool(n)) for n in range(6))
        self.norms = nn.ModuleList([BatchNormAct2d(3), *(nn.BatchNorm2d(3) for _ in range(5))])

    def forward(self, x):
        c, n = self.convs, self.norms
        x = n[0](c[0](x))
        x = n[1](c[1](n[1](c[1](x))))
        x = n[2](skip := c[2](x)) + skip
        x = n[3](c[3](x)) + n[3](x)
        x = n[4](c[4](x)) + c[4](x)
        return n[5](c[5](x).relu_())


def test_only_pairs_that_serve_each_other_alone_are_folded():
    module, inputs = with_statistics(Tangled()), torch.randn(2, 3, 4, 4)
    with torch.no_grad():
        folding = find_folding(module, lambda: module(inputs))
        with folding:
            folded = module(inputs)
        torch.testing.assert_close(folded, module(inputs), atol=1e-4, rtol=1e-4)
    assert set(folding.folded) == {id(conv.weight) for conv in module.convs[:2]}


@pytest.mark.parametrize("works", [True, False])
def test_a_long_job_compiles_around_its_taps(images, tmp_path, machine, monkeypatch, works):
    def backend(graph, inputs):  # generating real code would take a minute
        machine.graphs += 1
        assert works
        return graph

    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend=backend, **options)
    )
    monkeypatch.setattr(speedups, "_COMPILING_SECONDS", 0)
    machine.costs |= {"bf16": 2, "compile": 0.5}
    teacher, options = zoo.teacher(), OPTIONS | {"feature": ["stem.0", "body"]}
    build(images, tmp_path / "fast", teacher, **options)
    build(images, tmp_path / "exact", teacher, precision="fp32", **options)
    assert ("compile" in chosen(tmp_path / "fast")) == works and machine.graphs == 1
    assert_same_rows(rows_of(tmp_path / "fast"), rows_of(tmp_path / "exact"), 0.02)
    assert not any("forward" in vars(part) for part in teacher.modules())
