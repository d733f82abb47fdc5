"""Several labels a sample, and numbers."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import kdcache
from kdcache import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.tasks import get_task
from tests.support import ZOO, build, everything

FITTING = {"epochs": 20, "lr": 0.02, "batch_size": 16, "optimizer": "adamw"}


def write_list(home, header, cells, count=160):
    """Images of one noisy colour each, a quarter held out, and labels made from the colour."""
    rng, lines = np.random.default_rng(0), [f"path,{header},split"]
    for number in range(count):
        colour = rng.uniform(30, 225, 3)
        Image.fromarray(
            (colour + rng.normal(0, 8, (16, 16, 3))).clip(0, 255).astype(np.uint8)
        ).save(home / f"{number}.png")
        lines.append(f"{number}.png,{cells(colour)},{'train' if number % 4 else 'val'}")
    (home / "list.csv").write_text("\n".join(lines))
    return home / "list.csv"


def test_multi_label_end_to_end(tmp_path):
    data = write_list(
        tmp_path, "red,green,blue", lambda colour: ",".join(str(int(x > 128)) for x in colour)
    )
    options = {"task": "multi-label", "augment": "crop,mixup"}
    teacher = kdcache.train("convnet-4", data, tmp_path / "teacher", **options, **FITTING)
    assert teacher["map"] > 95
    with pytest.raises(KdcacheError, match="--task"):
        kdcache.build_cache(
            tmp_path / "teacher", data, tmp_path / "wrong", ignore_labels=True, label_column="red"
        )
    built = kdcache.build_cache(tmp_path / "teacher", data, tmp_path / "cache", views=2, **options)
    assert built["teacher"]["validation"]["map"] == pytest.approx(teacher["map"], abs=0.1)
    assert set(everything(tmp_path / "cache").labels.unique().tolist()) == {0, 1}
    untaught, taught = (
        kdcache.distill(
            tmp_path / "cache", "convnet-4", tmp_path / str(lr), loss="kd", **FITTING | {"lr": lr}
        )
        for lr in (1e-9, 0.02)
    )
    assert untaught["map"] < 80 < 93 < taught["map"] == kdcache.evaluate(taught["run"], data)["map"]
    [row] = kdcache.predict(taught["run"], Image.new("RGB", (16, 16), (220, 40, 220)))[
        "predictions"
    ]
    assert sorted(row["classes"]) == ["blue", "red"]
    kdcache.inspect(tmp_path / "cache", html=tmp_path / "page.html")
    with pytest.raises(KdcacheError, match="Use kd"):
        kdcache.distill(tmp_path / "cache", "convnet-2", tmp_path / "run", loss="dkd")
    probed = build(data, tmp_path / "probe", f"{ZOO}:backbone", head="probe", views=2, **options)
    assert probed["teacher"]["validation"]["map"] > 95
    (tmp_path / "names.txt").write_text("green\nred\nblue")
    with pytest.raises(KdcacheError, match=r"takes red for green|takes green for red"):
        kdcache.build_cache(
            tmp_path / "teacher",
            data,
            tmp_path / "other",
            teacher_classes=tmp_path / "names.txt",
            **options,
        )


def test_regression_on_any_scale_end_to_end(tmp_path):
    data = write_list(
        tmp_path, "price,share", lambda colour: f"{5e5 + 1e3 * colour[0]:.1f},{colour[2] / 1e5:.7f}"
    )
    guesses = {"price": 49e3, "share": 49e-5}  # the error of always answering the mean
    fitting = FITTING | {"lr": 0.005}  # at 0.02 so short a run ends wherever its seed takes it

    def assert_learnt(run):
        errors = {row["value"]: row["mae"] for row in kdcache.evaluate(run, data)["by_value"]}
        assert all(errors[name] < 0.25 * guess for name, guess in guesses.items()), errors

    built = build(
        data, tmp_path / "cache", f"{ZOO}:backbone", task="regression", head="probe", views=2
    )
    assert built["teacher"]["validation"]["mae"] < 2500
    run = kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "run", **fitting)
    assert_learnt(tmp_path / "run")
    assert run["mae"] == pytest.approx(kdcache.evaluate(tmp_path / "run", data)["mae"], rel=1e-3)
    best = kdcache.evaluate(tmp_path / "run", data, checkpoint="best")["mae"]
    assert best == pytest.approx(min(epoch["mae"] for epoch in run["epochs"]), rel=1e-3)

    kdcache.export(tmp_path / "run", "onnx", tmp_path / "a.onnx")
    images = torch.full((1, 3, 16, 16), 0.5)
    [row] = kdcache.predict(tmp_path / "run", images)["predictions"]
    exported = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        ["values"], {"images": images.numpy()}
    )
    for values in (
        exported[0][0],
        kdcache.load_student(tmp_path / "run")(images)[0].detach(),
        list(row["values"].values()),
    ):
        np.testing.assert_allclose(values, [6.275e5, 127.5e-5], rtol=0.15)

    kdcache.train(
        tmp_path / "run",
        data,
        tmp_path / "further",
        task="regression",
        pretrained=True,
        epochs=1,
        lr=1e-6,
    )
    assert_learnt(tmp_path / "further")
    kdcache.build_cache(
        tmp_path / "run", data, tmp_path / "own", task="regression", ignore_labels=True, views=2
    )
    kdcache.distill(tmp_path / "own", "convnet-4", tmp_path / "unlabelled", **fitting)
    assert_learnt(tmp_path / "unlabelled")
    ranking = kdcache.sweep(tmp_path / "cache", "convnet-2", tmp_path / "sweep", epochs=2)[
        "ranking"
    ]
    assert ranking[0]["score"] < ranking[1]["score"]


def test_a_regressor_in_other_units_is_stopped(tmp_path):
    from tests.zoo import Channels

    data = write_list(tmp_path, "redness", lambda colour: f"{colour[0] - colour.mean() + 500:.2f}")
    with pytest.raises(KdcacheError, match="other units"):
        build(data, tmp_path / "cache", Channels([0]), task="regression")
    teacher = Channels([0], lambda x: (x * 255 / 12 + 500)[:, 0])
    assert (
        build(data, tmp_path / "cache", teacher, task="regression", views=1)["teacher"][
            "validation"
        ]["mae"]
        < 1
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("multi-label", {"map": 100 * ((1 + 2 / 3) / 2 + 1 / 2) / 2, "f1": 75}),
        ("regression", {"mae": 5 / 5}),
    ],
)
def test_scores_have_their_stated_values(name, expected):
    outputs = torch.tensor([[3.0, 1], [2, 1], [1, 9]])
    labels = torch.tensor([[1, 1], [0, 0], [1, torch.nan]])
    task = get_task(name)
    scores = task.score([task.observe(outputs, Batch(outputs, labels, torch.arange(3)))], "ab")
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
