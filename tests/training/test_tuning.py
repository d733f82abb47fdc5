import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import kdcache
from kdcache import KdcacheError
from kdcache.losses.catalogue import parse_term
from kdcache.models.model import Architecture, Model
from kdcache.tasks import get_task
from kdcache.training import tuning, weighting
from kdcache.training.defaults import first_rate
from kdcache.training.optimizers import Muon
from kdcache.training.weighting import tempered
from tests import zoo
from tests.support import STUDENT, build, make_images

SHORT = {"epochs": 10, "batch_size": 15, "device": "cpu"}  # 60 steps
RACED = SHORT | {"epochs": 30}


@pytest.fixture
def short_races(monkeypatch):
    monkeypatch.setattr(tuning, "_FEWEST_STEPS", 4)
    monkeypatch.setattr(tuning, "_STEPS_TO_PAY", 4)


@pytest.fixture
def steps():
    """The optimiser of each step that is taken."""
    taken = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: taken.append(optimizer)):
        yield taken


class Spotted(nn.Module):
    def __init__(self, width=16, gain=1.0):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, width, 3, 2), nn.Conv2d(width, width, 3)
        self.depthwise = nn.Conv2d(width, width, 3, groups=width)
        self.offset, self.head = nn.Parameter(torch.ones(1, width)), nn.Linear(width, 3)
        self.gain = gain

    def no_weight_decay(self):
        return {"offset"}

    def forward(self, images):
        maps = self.depthwise(self.body(self.stem(images).relu()).relu())
        return self.gain * self.head(maps.mean((2, 3)) + self.offset)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_choice_is_seeded_printed_stored_and_resumed(
    cache, tmp_path, capsys, short_races, steps
):
    options = RACED | {"optimizer": "adamw"}
    whole = kdcache.distill(cache, STUDENT, tmp_path / "whole", **options)
    printed, races = capsys.readouterr().err, whole["races"]
    assert [race["strength"] for race in races] == [1, 1, 1, 0]
    assert all(f"rate {race['lr']:g}, layer losses x" in printed for race in races)
    assert f"--lr {whole['lr']:g}" in printed and f"--loss {whole['losses'][-1]}" in printed
    stored = json.loads((tmp_path / "whole/config.json").read_text())
    assert (stored["lr"], stored["races"]) == (whole["lr"], races)
    assert 180 + 4 * races[0]["steps"] <= len(steps) <= 180 * 1.25

    def stop_part_way(*_):
        if len(steps) == 100:
            raise KeyboardInterrupt

    steps.clear()
    with register_optimizer_step_post_hook(stop_part_way), pytest.raises(KeyboardInterrupt):
        kdcache.distill(cache, STUDENT, tmp_path / "run", **options)
    capsys.readouterr()
    resumed = kdcache.distill(cache, STUDENT, tmp_path / "run", **options)
    printed = capsys.readouterr().err
    assert "Resuming" in printed and "Races" not in printed
    assert (resumed["races"], resumed["losses"]) == (races, whole["losses"])
    assert resumed["epochs"][-1]["loss"] == whole["epochs"][-1]["loss"]


def test_what_the_user_sets_is_not_raced(cache, tmp_path, short_races):
    run = kdcache.distill(cache, STUDENT, tmp_path / "rate", lr=0.02, **RACED)
    assert [(race["lr"], race["strength"]) for race in run["races"]] == [(0.02, 1), (0.02, 0)]
    assert run["lr"] == 0.02
    run = kdcache.distill(cache, STUDENT, tmp_path / "weight", loss=["kd", "cosine=3"], **RACED)
    assert [race["strength"] for race in run["races"]] == [1, 1, 1]
    assert run["losses"][-1].endswith("=3")


def test_a_first_rate_that_is_too_low_is_beaten(images, tmp_path, short_races):
    run = kdcache.train(Spotted(), images, tmp_path / "run", image_size=16, **RACED)
    first, *_, last = run["races"]
    assert last["loss"] < first["loss"] and first["lr"] < run["lr"] < last["lr"]


def test_a_first_rate_that_is_too_high_is_beaten(cache, tmp_path, short_races, monkeypatch):
    monkeypatch.setattr("kdcache.training.job.first_rate", lambda *_: 1.0)
    run = kdcache.distill(cache, Spotted(), tmp_path / "run", loss="kd", **RACED)
    assert run["lr"] == 0.33


def test_a_run_too_short_for_fair_races_has_none(cache, tmp_path):
    assert kdcache.distill(cache, STUDENT, tmp_path / "run", **SHORT)["races"] == []


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"recipe": "standard"}, 1),
        ({"loss": ["ce=2", "kd=3", "rkd"]}, 1),
        ({"loss": ["kd", "pkt"]}, 0.1),
        ({"recipe": "face"}, 0.6 / 0.4),
    ],
)
def test_a_measured_weight_gives_its_share_of_the_gradient(
    cache, tmp_path, monkeypatch, options, share
):
    ratios = []

    def measure_too(objective, batch, placement):
        *fixed, last = objective.values(batch)
        body = [p for name, p in objective.student.named_parameters() if "head" not in name]
        anchors = sum(x * term.weight for x, term in zip(fixed, objective.terms, strict=False))
        gradients = (torch.autograd.grad(x, body, retain_graph=True) for x in (last, anchors))
        ratios.append([torch.cat([g.flatten() for g in each]).norm().item() for each in gradients])
        return weighting.gradient_sizes(objective, batch, placement)

    monkeypatch.setattr(tuning, "gradient_sizes", measure_too)
    monkeypatch.setattr(weighting, "_VECTORS_TO_LEARN_FROM", 90)
    run = kdcache.distill(cache, Spotted(), tmp_path / "run", **options | SHORT | {"epochs": 1})
    own, anchors = np.sum(ratios[-2:], 0)
    weight = float(run["losses"][-1].rpartition("=")[2])
    assert weight * own / anchors == pytest.approx(share, rel=0.01)


def _groups(steps, student):
    """For each parameter's name: its optimiser's type and its group."""
    names = {parameter: name for name, parameter in student.named_parameters()}
    return {
        names[parameter]: (type(optimizer), group)
        for optimizer in steps
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter in names
    }


def test_muon_moves_only_the_body_and_nothing_spared_decays(cache, tmp_path, steps):
    student, options = Spotted(), SHORT | {"epochs": 1, "optimizer": "muon"}
    kdcache.distill(cache, student, tmp_path / "run", weight_decay=0.3, **options)
    groups = _groups(steps, student)
    assert groups.keys() == dict(student.named_parameters()).keys()
    assert {n for n, (kind, _) in groups.items() if kind is Muon} == {"stem.weight", "body.weight"}
    decayed = {name for name, (_, group) in groups.items() if group["weight_decay"] == 0.3}
    assert decayed == {"stem.weight", "body.weight", "depthwise.weight", "head.weight"}


def test_muon_leaves_a_dear_matrix_to_adamw(cache, tmp_path, steps):
    student = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(4)),
        *(nn.Flatten(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3)),
    )
    kdcache.distill(cache, student, tmp_path / "run", **SHORT | {"epochs": 1})
    by_muon = {name for name, (kind, _) in _groups(steps, student).items() if kind is Muon}
    assert by_muon == {"0.weight", "2.weight"}


def test_a_trained_models_rate_follows_its_weights_and_a_zeroed_head_is_faster(
    cache, tmp_path, steps
):
    small, options = Spotted(), SHORT | {"epochs": 1, "pretrained": True}
    nn.init.zeros_(small.head.weight)
    large = copy.deepcopy(small)
    for parameter in small.parameters():
        parameter.data /= 2
    low, high = (
        kdcache.distill(cache, student, tmp_path / name, **options)["lr"]
        for name, student in (("small", small), ("large", large))
    )
    assert high == pytest.approx(2 * low, rel=0.1)
    rates = {name: group["lr"] for name, (_, group) in _groups(steps, small).items()}
    assert rates["head.weight"] / rates["body.weight"] == pytest.approx(6e-3 / low)


def test_a_projection_gives_vectors_like_the_teachers(tmp_path):
    images, teacher = (
        make_images(tmp_path / "images", size=(16, 16), labelled=False),
        zoo.backbone(),
    )
    build(images, tmp_path / "cache", teacher, task="embedding", augment="none")
    kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "run", **RACED)
    files = sorted(make_images(tmp_path / "new", 12, 1, (16, 16), labelled=False).iterdir())
    found = kdcache.predict(tmp_path / "run", files, projection=True)["predictions"]
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    ours, theirs = torch.tensor([row["embedding"] for row in found]), teacher(pixels / 255).detach()
    assert (ours - theirs).square().mean() < 0.1 * theirs.var(0).mean()


def test_a_segmentation_probe_labels_the_images_that_have_no_mask(tmp_path):
    rng, truth = np.random.default_rng(0), {}
    for folder in ("images", "masks"):
        (tmp_path / "scenes" / folder).mkdir(parents=True)
    for number in range(24):
        patches = truth[str(number)] = rng.integers(0, 3, (4, 4), dtype=np.uint8)
        mask = patches.repeat(4, 0).repeat(4, 1)
        pixels = rng.integers(0, 100, (16, 16, 3), np.uint8) + 150 * np.eye(3, dtype=np.uint8)[mask]
        Image.fromarray(pixels).save(tmp_path / f"scenes/images/{number}.png")
        if number < 12:
            Image.fromarray(mask).save(tmp_path / f"scenes/masks/{number}.png")
    teacher = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU())
    options = {"task": "segmentation", "head": "probe", "augment": "none"}
    build(tmp_path / "scenes", tmp_path / "cache", teacher, **options)
    dataset = kdcache.CachedDataset(tmp_path / "cache", 24)
    [batch] = dataset
    names = [dataset.keys[sample].rpartition("/")[2][:-4] for sample in batch.sample_ids.tolist()]
    hits = batch.logits.argmax(1).numpy() == np.stack([truth[name] for name in names])
    unlabelled = (batch.masks == 255).flatten(1).all(1).numpy()
    assert unlabelled.sum() == 12 and hits[unlabelled].mean() > 0.95


def test_a_collapsed_student_is_not_saved(cache, tmp_path):
    student = Spotted()
    nn.init.constant_(student.body.bias, -100)  # every unit after it is dead
    with pytest.raises(KdcacheError, match="collapsed: it gives the same output"):
        kdcache.distill(cache, student, tmp_path / "run", **SHORT | {"epochs": 1})
    assert not list((tmp_path / "run").rglob("last.safetensors"))


def detached(student, teacher):
    return (student.detach() - teacher).square().mean()


def flat(student, teacher):
    return student.argmax(1).float().mean() + 0 * student.sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ([detached], "detached cannot move"),
        ([flat], "flat cannot move"),
        (["kd", flat], "flat cannot be weighed"),
    ],
)
def test_a_loss_that_cannot_move_is_an_error(cache, tmp_path, loss, message):
    with pytest.raises(KdcacheError, match=message):
        kdcache.distill(cache, STUDENT, tmp_path / "run", loss=loss, **SHORT)


@pytest.mark.parametrize(
    ("loss", "task", "samples", "is_trained", "strength"),
    [
        ("embedding", "classification", 5000, False, 1),
        ("embedding", "classification", 250, False, 0.125),
        ("embedding", "classification", 250, True, 1),
        ("fitnet", "classification", 250, False, 1),
        ("at", "segmentation", 5000, False, 0.1),
        ("dist", "segmentation", 250, False, 1),
    ],
)
def test_losses_on_layers_are_weakened_where_they_would_harm(
    loss, task, samples, is_trained, strength
):
    term = tempered(parse_term(loss), get_task(task), samples, is_trained)
    assert term.loss.strength == strength


def test_large_trained_weights_do_not_raise_the_rate_without_bound():
    layer = torch.nn.Linear(8, 8)
    model = Model(layer, Architecture(name="own"), pretrained=True)
    for size, rate in ((0.05, 1e-3), (5, 3e-3)):
        torch.nn.init.constant_(layer.weight, size)
        assert first_rate(model, "muon") == rate
