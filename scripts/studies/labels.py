"""Multi-label and regression on labels from CamVid's masks, and an ensemble on flowers."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import SEEDS, arguments, report, scored, write_list
from PIL import Image

import kdcache

RESNET, DINO, STUDENT = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small", "convnet-8"
PRESENT = 1.0  # percent of a scene
MEASURED = ("sky", "building", "road", "tree", "car")
FLOWERS_A_CLASS = 50


def compare(
    work: Path,
    data: Path,
    test: Path,
    teachers: dict[str, str | list[str]],
    sizes: tuple[str, str],
    task: str,
    *metrics: str,
) -> None:
    """`sizes` are the teachers' and the student's."""

    def students(name: str, fit: Any, *inputs: Any) -> None:
        options = {"test": test, "task": task, "image_size": sizes[1]}
        runs = [scored(work / f"{name}-{s}", fit, *inputs, seed=s, **options) for s in SEEDS]
        report(f"{task}: student, {name}", runs, *metrics)

    students("alone", kdcache.train, STUDENT, data)
    options = {"task": task, "head": "probe", "image_size": sizes[0]}
    for name, teacher in teachers.items():
        cache = work / f"{name}.zarr"
        kdcache.build_cache(teacher, data, cache, **options)
        students(name, kdcache.distill, cache, STUDENT)
        # Scored last, so that no student's run sees the test split.
        built = kdcache.build_cache(teacher, data, cache, val=test)
        report(f"{task}: teacher, {name}", [built["teacher"]["validation"]], *metrics)


def coverage(scenes: Path, classes: int) -> tuple[list[Path], np.ndarray]:
    """The images, and the percent of each that each class covers."""
    images = sorted((scenes / "images").iterdir())
    masks = (np.asarray(Image.open(scenes / "masks" / f"{x.stem}.png")) for x in images)
    return images, 100 * np.array([[(mask == c).mean() for c in range(classes)] for mask in masks])


def write_table(path: Path, images: list[Path], names: Sequence[str], values: np.ndarray) -> Path:
    path.parent.mkdir(exist_ok=True)
    rows = [(image, *row) for image, row in zip(images, values.tolist(), strict=True)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", *names), *rows])
    return path


def scenes(camvid: Path, work: Path) -> None:
    names = np.array((camvid / "classes.txt").read_text().split())
    images, shares = coverage(camvid / "train", len(names))
    test_images, test_shares = coverage(camvid / "val", len(names))

    def study(task: str, chosen: np.ndarray, labels: Sequence[np.ndarray], *metrics: str) -> None:
        data = write_table(work / task / "train.csv", images, names[chosen], labels[0])
        test = write_table(work / task / "test.csv", test_images, names[chosen], labels[1])
        compare(work / task, data, test, {"resnet": RESNET}, ("96x128", "36x48"), task, *metrics)

    # A class that nearly every scene has, or nearly none, says little about a model.
    varies = abs((shares > PRESENT).mean(0) - 0.5) < 0.4
    labels = [(x[:, varies] > PRESENT).astype(int) for x in (shares, test_shares)]
    common = labels[1].mean(0)
    print(dict(zip(names[varies].tolist(), common.round(2).tolist(), strict=True)), flush=True)
    report("multi-label: one answer for all", [{"map": 100 * common[common > 0].mean()}], "map")
    study("multi-label", varies, labels, "map", "f1")

    measured = np.isin(names, MEASURED)
    labels = [x[:, measured].round(3) for x in (shares, test_shares)]
    errors = labels[1] - labels[0].mean(0)
    guess = {"mae": abs(errors).mean(), "rmse": np.sqrt(np.square(errors).mean())}
    report("regression: the training mean", [guess], "mae", "rmse")
    study("regression", measured, labels, "mae", "rmse")


def ensemble(flowers: Path, work: Path) -> None:
    work.mkdir(exist_ok=True)
    classes = sorted(folder for folder in (flowers / "train").iterdir() if folder.is_dir())
    images = [image for one in classes for image in sorted(one.iterdir())[:FLOWERS_A_CLASS]]
    data = write_list(work / "few.csv", images)
    teachers = {"resnet": RESNET, "dino": DINO, "both": [RESNET, DINO]}
    compare(work, data, flowers / "test", teachers, ("98", "32"), "classification", "top1")


def main() -> None:
    given = arguments(__doc__, "a folder that holds camvid/ and flowers/")
    scenes(given.data / "camvid", given.work)
    ensemble(given.data / "flowers", given.work / "ensemble")


if __name__ == "__main__":
    main()
