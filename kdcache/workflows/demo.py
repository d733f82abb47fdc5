"""The whole workflow on a bundled slice of Fashion-MNIST."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack, cast

from kdcache.config import DemoOptions
from kdcache.errors import KdcacheError, public
from kdcache.inputs.image.sources.datasets import DEMO_PARTS
from kdcache.keywords import DemoKeywords
from kdcache.progress import say
from kdcache.results import CacheSummary, DemoResult
from kdcache.specs import Location
from kdcache.tasks import get_task
from kdcache.workflows.build import build_cache
from kdcache.workflows.distill import distill
from kdcache.workflows.evaluate import weak_teacher_note
from kdcache.workflows.train import train

TEACHER, STUDENT = "convnet-24", "convnet-8"
TEACHER_EPOCHS, STUDENT_EPOCHS = 20, 60


@public
def demo(out: Location | None = None, **options: Unpack[DemoKeywords]) -> DemoResult:
    """Train a teacher, cache it, and train one student with the cache and one without.

    As with a pretrained teacher, the students have fewer images than it learnt from.
    """
    shared: Any = DemoOptions.parse(options).model_dump()
    if out is not None and Path(out).exists() and any(Path(out).iterdir()):
        raise KdcacheError(f"{out} is not empty. Choose another --out.")
    with nullcontext(out) if out is not None else tempfile.TemporaryDirectory() as location:
        folder = Path(location)
        say("1/4: training the teacher")
        teacher = train(TEACHER, "demo:all", folder / "teacher", epochs=TEACHER_EPOCHS, **shared)
        say("2/4: building the cache")
        cache = build_cache(folder / "teacher", "demo:few", folder / "cache.zarr", **shared)
        shared["epochs"] = STUDENT_EPOCHS
        say("3/4: training the student on labels alone")
        alone = train(STUDENT, "demo:few", folder / "alone", **shared)
        say("4/4: training the student from the cache")
        distilled = distill(folder / "cache.zarr", STUDENT, folder / "distilled", **shared)
    runs = {
        f"teacher, {TEACHER}": teacher,
        f"student alone, {STUDENT}": alone,
        f"student distilled, {STUDENT}": distilled,
    }
    return {
        "cache": cast(CacheSummary, cache),
        "runs": [
            {
                "model": name,
                "parameters": run["parameters"],
                "top1": run["top1"],
                "seconds": sum(epoch["seconds"] for epoch in run["epochs"]),
            }
            for name, run in runs.items()
        ],
        "notes": [
            f"The teacher learnt from {DEMO_PARTS['all']:,} images, and both students from the "
            f"first {DEMO_PARTS['few']:,}.",
            *weak_teacher_note(get_task(None), teacher["top1"], alone["top1"]),
        ],
    }
