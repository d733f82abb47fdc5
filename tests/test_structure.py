"""The rules that keep tasks and inputs in their own packages."""

import ast
import inspect
import re
import runpy
import sys
import textwrap
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict

import pytest

import kdcache
from kdcache import tasks
from tests.support import build

PACKAGE = Path(kdcache.__file__).parent


def test_a_task_is_added_in_one_file(images, tmp_path, monkeypatch):
    (tmp_path / "least_likely.py").write_text(
        textwrap.dedent("""
            from kdcache.tasks.common.base import Task

            class LeastLikely(Task):
                name, metric, lower_is_better = "least-likely", "blunders", True

                def observe(self, prediction, batch):
                    return (prediction.argmin(1) == batch.labels).sum().item()

                def score(self, observations, classes):
                    return {"blunders": float(sum(observations))}

                def describe(self, prediction, shown):
                    return [{"summary": "not " + shown.classes[c]} for c in prediction.argmin(1)]

            TASK = LeastLikely()
        """)
    )
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    built = build(images, tmp_path / "cache", task="least-likely", views=1, val=images)
    assert built["teacher"]["validation"]["blunders"] == 0
    kdcache.distill(
        tmp_path / "cache", "convnet-4", tmp_path / "run", epochs=8, lr=0.01, batch_size=16
    )
    assert kdcache.evaluate(tmp_path / "run", images)["blunders"] == 0
    [row] = kdcache.predict(tmp_path / "run", images / "a_red/0-000.png")["predictions"]
    assert row["summary"] in ("not b_green", "not c_blue")
    assert kdcache.export(tmp_path / "run", "safetensors", tmp_path / "a.safetensors")["bytes"]


def test_nothing_outside_the_tasks_compares_a_tasks_name():
    # The embedding is also a layer, a loss and an output; and format 1 stored only a task's name.
    names = set(tasks.task_names()) - {"embedding"}
    for path in PACKAGE.rglob("*.py"):
        if "tasks" not in path.relative_to(PACKAGE).parts and path.name != "upgrade.py":
            compared = [
                x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Compare)
            ]
            values = {
                x.value for node in compared for x in ast.walk(node) if isinstance(x, ast.Constant)
            }
            assert not values & names, path


@pytest.mark.parametrize("package", ["stream", "training", "store"])
def test_the_generic_packages_say_nothing_of_pixels(package):
    for path in (PACKAGE / package).glob("*.py"):
        assert not re.search(r"pixel|canvas|pillow", path.read_text(), re.I), path


def test_no_script_hides_a_standard_module():
    # A script's folder comes first on sys.path, so one such name breaks all of its neighbours.
    names = {path.stem for path in (PACKAGE.parent / "scripts").rglob("*.py")}
    assert names
    assert not names & sys.stdlib_module_names


def test_the_keywords_are_those_of_the_options():
    script = runpy.run_path(str(PACKAGE.parent / "scripts" / "write_keywords.py"))
    assert ast.dump(ast.parse(script["keywords"]())) == ast.dump(
        ast.parse(script["TARGET"].read_text())
    )


@pytest.mark.parametrize(
    "name",
    [
        "build_cache",
        "train",
        "distill",
        "sweep",
        "evaluate",
        "predict",
        "export",
        "verify",
        "layers",
    ],
)
def test_each_call_has_typed_keywords_and_a_typed_result(name):
    hints = get_type_hints(inspect.unwrap(getattr(kdcache, name)))
    assert "device" in get_args(hints["options"])[0].__optional_keys__
    assert all(map(is_typeddict, get_args(hints["return"]) or [hints["return"]]))
