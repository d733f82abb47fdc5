import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kdcache.cli import commands, main
from kdcache.workflows import demo
from tests.support import TEACHER, ZOO, make_images

ROOT = Path(__file__).parents[2]
AROUND_A_LOOP = """
import copy, sys
sys.path.append({root!r})
from tests import zoo
student = zoo.student(3)
untrained = copy.deepcopy(student)
{code}
if __name__ == "__main__":
    batch = next(iter(kdcache.CachedDataset("cache.zarr")))
    for model in (untrained, student.cpu()):
        print(kdcache.losses.kd(model(batch.images), batch.logits).item())
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a command line in this process. Returns its exit status, stdout and stderr."""
    monkeypatch.setattr(commands, "tune_process", lambda: None)
    monkeypatch.delenv("KDCACHE_DEBUG", raising=False)
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["kdcache", *map(str, arguments)])
        try:
            status = main() or 0
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return call


def test_json_output_has_the_promised_keys(run, images):
    Path("job.toml").write_text(
        f"teacher = '{TEACHER}'\nviews = 5\nimage-size = 16\nnormalize = 'none'"
    )
    built = json.loads(
        run(
            "build-cache",
            "--config",
            "job.toml",
            "--data",
            images,
            "--out",
            "c",
            "--views",
            2,
            "--json",
        )[1]
    )
    expected = {"samples": 90, "views": 2, "complete": True, "classes": 3, "bytes": built["bytes"]}
    assert built.items() >= (expected | {"rows_computed": 180}).items()
    assert json.loads(run("inspect", "c", "--json")[1]).items() >= expected.items()
    status, out, err = run(
        *shlex.split("distill --from-cache c --student convnet-2 --out r --epochs 2 --json --val"),
        images,
    )
    assert status == 0 and "Epoch 2/2" in err
    assert all(
        epoch.keys() >= {"seconds", "samples", "loss", "top1"}
        for epoch in json.loads(out)["epochs"]
    )
    assert (
        json.loads(run("evaluate", "r", "--data", images, "--json")[1])["top1"]
        == json.loads(out)["top1"]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect nowhere", "no cache at"),
        ("layers resnet21", "resnet20"),
        ("train --model convnet-8 --data nowhere --out r", "no data at"),
        ("train --model convnet-8 --data . --out r --epochs many", "--epochs"),
        ("distill --student convnet-8 --out r", "--from-cache"),
        ("evaluate . --data .", "no run at"),
        ("train --model a --model b --data . --out r", "--model takes one value"),
        ("distill --from-cache c --student a --out r --lr 1 --lr 2", "--lr takes one value"),
        ("train --model a --data . --out r --task nonsense", "multi-label"),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback(run, line, message):
    status, out, err = run(*line.split())
    assert status != 0 and out == "" and message in err and "Traceback" not in err
    assert not Path("r").exists()


def test_help_and_inspect_import_no_torch(cache):
    code = (
        "import sys; from kdcache.cli import main\n"
        f"for sys.argv[1:] in (['distill', '--help'], ['inspect', {str(cache)!r}]): main()\n"
        "assert not {'torch', 'zarr', 'numpy'} & sys.modules.keys()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "--temperature" in result.stdout and "body:attention" in result.stdout


def test_the_demo_prints_its_measured_table(run, monkeypatch):
    for name, value in {"TEACHER": "convnet-4", "TEACHER_EPOCHS": 1, "STUDENT_EPOCHS": 2}.items():
        monkeypatch.setattr(demo, name, value)
    status, out, _ = run("demo", "--out", "kept")
    scores = [
        float(score)
        for score in re.findall(r"(?:teacher, convnet-4|, convnet-8) +[\d,]+ +([\d.]+)", out)
    ]
    assert status == 0 and len(scores) == 3 and min(scores) > 40
    assert "not empty" in run("demo", "--out", "kept")[2]


def documented(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_documented_commands_run(run, page):
    """As written, except that hub models and long schedules give way to small ones."""
    make_images(Path("images/train"), 60)
    make_images(Path("images/val"), 9, seed=1)
    make_images(Path(), 1, labelled=False).joinpath("0-000.png").rename("photo.jpg")
    text = "".join(documented(page, "sh")).replace("\\\n", " ")
    lines = [line for line in text.splitlines() if line.startswith("kdcache ")]
    assert len(lines) >= 3
    for line in lines:
        line = re.sub(r"--teacher \S+", f"--teacher {ZOO}:backbone --normalize none", line)
        line = re.sub(r"timm:\S+", "convnet-2", line).replace("--pretrained", "")
        arguments = shlex.split(line, comments=True)[1:]
        arguments += ["--epochs", "1"] * (arguments[0] in ("train", "distill", "sweep"))
        arguments += ["--image-size", "16"] * (arguments[0] == "build-cache")
        status, out, err = run(*arguments)
        assert status == 0 and out, (line, err)


@pytest.mark.parametrize("example", range(2))
def test_the_examples_of_an_own_loop_learn(cache, tmp_path, example):
    """As a script, because its DataLoader's workers import it."""
    (tmp_path / "cache.zarr").symlink_to(cache)
    code = documented("docs/own-loop.md", "python")[example]
    (tmp_path / "loop.py").write_text(AROUND_A_LOOP.format(root=str(ROOT), code=code))
    done = subprocess.run([sys.executable, "loop.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(float, done.stdout.split()[-2:])
    assert after < before
