"""Every command on small and large inputs, from the command line and from Python.

The teachers are small, so the times are mostly kdcache's own. Those from Python leave out imports.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from benchmarks.commands import command
from benchmarks.workloads import smooth_image

import kdcache

# Images, classes, their size and suffix, and the teacher with its options.
SMALL = {"teacher": "timm:test_resnet", "image_size": 32, "feature": "layer3"}
TOKENS = {"teacher": "timm:vit_tiny_patch16_224", "image_size": 224, "feature": "blocks.11"}
CASES = {
    "100 images": (100, 10, (32, 32), ".png", SMALL),
    "100,000": (100_000, 10, (32, 32), ".png", SMALL),
    "21,000 classes": (21_000, 21_000, (32, 32), ".png", SMALL),
    "12 MP": (100, 10, (3000, 4000), ".jpg", SMALL | {"image_size": 224}),
    "ViT tokens": (500, 10, (375, 500), ".jpg", TOKENS),
}
POSITIONAL = {"inspect": "cache", "verify": "cache", "evaluate": "run", "export": "run"}

Step = tuple[str, str, dict[str, Any]]


def add_images(folder: Path, numbers: range, classes: int, size: Any, suffix: str) -> list[Path]:
    paths = [folder / f"c{number % classes}" / f"{number}{suffix}" for number in numbers]
    for number, path in zip(numbers, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        smooth_image(np.random.default_rng(number), size).save(path, quality=90)
    return paths


def forget_pages(*folders: Path) -> None:
    os.sync()
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def steps(case: str, data: Path, home: Path) -> Iterator[Step]:
    count, classes, size, suffix, teacher = CASES[case]
    cache, run, weights = home / "cache", home / "run", home / "teacher.pt"
    model = timm.create_model(teacher["teacher"].removeprefix("timm:"), num_classes=classes)
    torch.save(model.state_dict(), weights)
    build = teacher | {"data": data, "weights": weights, "views": 2, "allow_low_accuracy": True}
    yield "`build-cache`, 2 views", "build-cache", build | {"out": cache}
    yield "again, with nothing to do", "build-cache", build | {"out": cache}
    yield "`inspect --html`", "inspect", {"cache": cache, "html": home / "page.html"}
    yield "`verify`", "verify", {"cache": cache}
    distill = {"from_cache": cache, "student": "timm:test_resnet", "out": run, "epochs": 1}
    distill |= {"loss": ["kd=1", "feature_mse=1"], "optimizer": "adamw", "lr": 1e-3}
    distill |= {"overwrite": True}
    yield "`distill`, 1 epoch", "distill", distill
    forget_pages(data, cache)
    yield "the same, from a cold disk", "distill", distill
    yield "`evaluate`", "evaluate", {"run": run, "data": data}
    yield "`export` to ONNX", "export", {"run": run, "format": "onnx", "out": home / "model.onnx"}
    if classes < count:
        yield (
            "`build-cache --head probe`",
            "build-cache",
            build | {"out": home / "p", "head": "probe"},
        )
    added = add_images(data, range(count, count + count // 10), classes, size, suffix)
    yield "growing by a tenth", "build-cache", build | {"out": cache}
    for path in added:
        path.unlink()


def from_shell(name: str, options: dict[str, Any]) -> None:
    options = dict(options)
    command(name, *([options.pop(POSITIONAL[name])] if name in POSITIONAL else []), **options)


def from_python(name: str, options: dict[str, Any]) -> None:
    getattr(kdcache, name.replace("-", "_"))(**options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    cases = parser.parse_args().only
    callers: tuple[Callable[[str, dict[str, Any]], None], ...] = (from_shell, from_python)
    for name in dir(kdcache):
        getattr(kdcache, name)
    times: dict[str, dict[str, list[str]]] = {}
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            data, home = Path(scratch, "data"), Path(scratch, "home")
            add_images(data, range(CASES[case][0]), *CASES[case][1:4])
            for call in callers:
                home.mkdir()
                for title, name, options in steps(case, data, home):
                    started = time.perf_counter()
                    call(name, options)
                    seconds = f"{time.perf_counter() - started:.1f}"
                    print(f"{case}, {call.__name__}, {title}: {seconds} s", file=sys.stderr)
                    times.setdefault(title, {}).setdefault(case, []).append(seconds)
                shutil.rmtree(home)
    print(f"| Seconds: command / Python | {' | '.join(cases)} |\n|---{'|--:' * len(cases)}|")
    for title, row in times.items():
        print(f"| {title} | {' | '.join(' / '.join(row.get(case, ())) for case in cases)} |")


if __name__ == "__main__":
    main()
