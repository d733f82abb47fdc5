"""What the studies share. Each keeps its runs in --work, and resumes when run again."""

import argparse
import csv
import json
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import kdcache

SEEDS = (0, 1, 2)
# For a teacher, or a study of something else, which should not move with the defaults.
FIXED: dict[str, Any] = {"optimizer": "adamw", "lr": 6e-3, "weight_decay": 0.05}


def arguments(
    description: str | None, data: str, parts: Sequence[str] = (), seeded: bool = False
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help=data)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    if seeded:
        parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parsed = parser.parse_args()
    parsed.work.mkdir(parents=True, exist_ok=True)
    return parsed


def scored(
    run: Path, fit: Callable[..., Any], *inputs: Any, test: Any, code: Any = None, **options: Any
) -> dict[str, Any]:
    """Train unless that is done, and score the last checkpoint on `test`.

    `seconds` are the CPU's for the whole of `fit`, races included.
    """
    result = run.with_name(f"{run.name}.json")
    if not result.exists():
        started = time.process_time()
        if not (run / "last.safetensors").exists():
            fit(*inputs, run, **options)
        spent = {"seconds": time.process_time() - started}
        result.write_text(json.dumps(kdcache.evaluate(run, test, model=code) | spent))
    scores: dict[str, Any] = json.loads(result.read_text())
    return scores


def report(name: str, results: Sequence[dict[str, Any]], *metrics: str) -> None:
    """One row of a Markdown table: the mean and standard deviation, then each seed."""
    cells = []
    for metric in metrics or ("top1",):
        values = [result[metric] for result in results]
        cell = f"{statistics.mean(values):.2f}"
        if len(values) > 1:
            cell += f" ± {statistics.stdev(values):.2f} ({', '.join(f'{v:.2f}' for v in values)})"
        cells.append(cell)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def in_file_order(folder: Path) -> list[Path]:
    """The images of CLASS/NUMBER.png folders, in the order of the original data set."""
    return sorted(folder.glob("*/*.png"), key=lambda path: int(path.stem))


def write_list(path: Path, labelled: Iterable[Path], unlabelled: Iterable[Path] = ()) -> Path:
    rows = [(image, image.parent.name) for image in labelled] + [
        (image, "") for image in unlabelled
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def cifar_teacher(cifar: Path, work: Path) -> Path:
    """convnet-48 on all 50,000 images. As a list, so that no epoch scores the test split."""
    run = work / "convnet-48"
    everything = write_list(work / "all.csv", in_file_order(cifar / "train"))
    options = FIXED | {"epochs": 15, "augment": "shift-flip", "test": cifar / "test"}
    report("teacher", [scored(run, kdcache.train, "convnet-48", everything, **options)])
    return run
