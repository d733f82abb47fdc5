"""Time and peak memory as a cache grows to ImageNet's size, and far past the memory budget.

It needs 6 GB of disk in the temporary folder.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import command, run_python

SYNTHETIC = Path(__file__).with_name("benchmarks") / "synthetic.py"
BUILD = {"image_size": 8, "normalize": "none", "augment": "shift", "allow_low_accuracy": True}
BUILD |= {"recipe": "classification"}  # logits, and no layer but one that is named
DISTILL = {"student": "convnet-2", "epochs": 1, "optimizer": "adamw", "lr": 1e-3}
FIRST_BATCH = """
import sys, time
from kdcache import CachedDataset
started = time.perf_counter()
next(iter(CachedDataset(sys.argv[1], 256)))
print(time.perf_counter() - started)
"""


def measure(cache: Path, images: int, classes: int, teacher: str, memory: str, **loss: str) -> None:
    os.environ.update(SYNTHETIC_IMAGES=str(images), SYNTHETIC_CLASSES=str(classes))
    options = BUILD | {"teacher": f"{SYNTHETIC}:{teacher}", "data": f"{SYNTHETIC}:Noise"}
    options |= {"feature": "0"} if loss else {}
    built = command("build-cache", out=cache, views=1, embed_images=True, memory=memory, **options)
    with tempfile.TemporaryDirectory() as run:
        settings = DISTILL | {"batch_size": 64 if loss else 512, **loss}
        distilled = command("distill", from_cache=cache, out=run, memory=memory, **settings)
    files = [path for path in cache.rglob("*") if path.is_file()]
    shards = [path for path in files if path.match("logits*/c.*") or path.match("views*/c.*")]
    others = [path for path in files if not path.match("pixels*/*")]
    cells = (
        f"{images:,}",
        f"{built.result['bytes'] / 1e6:,.0f}",
        memory,
        f"{built.result['seconds']:.1f}",
        f"{built.peak_mb:,.0f}",
        f"{distilled.result['epochs'][0]['seconds']:.1f}",
        f"{distilled.peak_mb:,.0f}",
        f"{run_python('-c', FIRST_BATCH, cache).result:.2f}",
        "" if loss else f"{len(others) + 49 * len(shards):,}",  # each view adds as many shards
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    shutil.rmtree(cache)


def main() -> None:
    if sys.argv[1:]:
        sys.exit(__doc__)
    print(
        "| Images | Cache, MB | Budget | Build, s | Peak MB | Epoch, s | Peak MB | First batch, s "
        "| Files at 50 views |\n" + "|--:" * 9 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        for images in (1_280, 128_000, 1_280_000):
            measure(cache, images, 1000, "linear", "4GiB")
        for images in (128, 40_000, 80_000):
            measure(cache, images, 10, "wide_maps", "256MB", loss="feature_mse@block1:0=1")


if __name__ == "__main__":
    main()
