"""Three students on flowers, as float, int8, trained for int8, and pruned by half with int8."""

import statistics
from pathlib import Path
from typing import Any

from common import arguments
from defaults import flowers

import kdcache
from kdcache.config import RunOptions
from kdcache.workflows.exported import Exported

STUDENTS = {
    "mobilenet": "timm:mobilenetv3_small_100",
    "resnet": "timm:resnet18.a1_in1k",
    "vit": "timm:vit_tiny_patch16_224",
}
FOR_INT8 = {"quantize": "int8", "epochs": 1}
# For rows with a run of their own: the row that it goes on from, and how.
ROWS: dict[str, tuple[str, dict[str, Any]] | None] = {
    "float": None,
    "int8": None,
    "int8 with training": ("float", FOR_INT8),
    "pruned by half, int8": ("float", {"prune": 0.5, "epochs": 4}),
    "pruned by half, int8 with training": ("pruned by half, int8", FOR_INT8),
}
TIMINGS = 15


def exports(name: str, cache: Path, work: Path) -> dict[str, Path]:
    """With no validation data, `export` judges int8 on training views, and never sees the test."""
    whole, runs, files = work / f"{name}-float", {}, {}
    if not (whole / "last.safetensors").exists():
        kdcache.distill(cache, STUDENTS[name], whole, pretrained=True, image_size=96, epochs=4)
    for number, (row, further) in enumerate(ROWS.items()):
        run = runs[row] = work / f"{name}-row{number}" if further else whole
        files[row] = work / f"{name}-row{number}.onnx"
        if further and not (run / "last.safetensors").exists():
            kdcache.distill(cache, runs[further[0]], run, **further[1])
        if not files[row].exists():
            try:
                kdcache.export(run, "onnx", files[row], quantize=None if row == "float" else "int8")
            except kdcache.KdcacheError as error:
                print(f"{name}, {row}: {error}")
    return {row: file for row, file in files.items() if file.exists()}


def main() -> None:
    given = arguments(__doc__, "a folder that holds flowers/", list(STUDENTS))
    kdcache.keep_freed_memory()
    study = next(flowers(given.data, given.work))
    cache, test = study.inputs[0], study.options["test"]
    for name in given.only:
        files = exports(name, cache, given.work)
        opened = {row: Exported(file, RunOptions()) for row, file in files.items()}
        turns = [{row: x.latency_ms() for row, x in opened.items()} for _ in range(TIMINGS)]
        for row, file in files.items():
            found, ms = kdcache.evaluate(file, test), statistics.median(x[row] for x in turns)
            cells = (f"{found['top1']:.1f}", f"{found['bytes'] / 1e6:.2f}", f"{ms:.2f}")
            print(f"| {name} | {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
