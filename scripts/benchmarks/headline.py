"""The sections on photos with stock timm models, in which an earlier release can take part."""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import fidelity, ours, peers, workloads
from benchmarks.commands import command, run_python
from benchmarks.race import Heat, Table
from benchmarks.workloads import Workload

import kdcache

RESNET_50 = "timm:resnet50.a1_in1k"
TEACHERS = {"ResNet-50": RESNET_50, "ViT-S": "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"}
STUDENTS = {"ResNet-18": "timm:resnet18", "MobileNetV3-small": "timm:mobilenetv3_small_100"}
SWEPT = [
    f"timm:{name}"
    for name in ("mobilenetv3_small_050", "mobilenetv3_small_100", "lcnet_050", "tinynet_e")
]
SWEEP_EPOCHS, SWEEP_VIEWS = 20, 4
_LIVE_IMAGES, _COPIES = 32, 8


def _photos(given: Namespace, name: str, teacher: str = RESNET_50, **options: object) -> Workload:
    folder = workloads.photo_folder(given.photos, given.work)
    options = {"pretrained": bool(given.photos), "recipe": None} | options
    student = STUDENTS["MobileNetV3-small"]
    return Workload(
        given.work / name, str(folder), teacher, student, 32, (3, 224, 224), 1000, options
    )


def _releases(given: Namespace, work: Workload) -> dict[str, Workload]:
    """The same work for each kdcache, in a folder of its own."""
    if given.previous is None:
        return {"kdcache": work}
    home = work.home.with_name(f"{work.home.name}-previous")
    return {"kdcache": work, "the previous release": replace(work, home=home, code=given.previous)}


def teachers(given: Namespace) -> Iterator[Heat]:
    for title, teacher in TEACHERS.items():
        work = _photos(given, title, teacher, views=4)
        contestants = {
            f"{name}, build-cache": partial(ours.build, own, whole=True)
            for name, own in _releases(given, work).items()
        }
        contestants["torchdistill, filling its cache"] = partial(
            peers.torchdistill_fill, work, 0, _LIVE_IMAGES, None
        )
        yield Heat(f"building with {title}, rows", contestants)


def students(given: Namespace) -> Iterator[Heat]:
    built = _releases(given, _photos(given, "students", augment="imagenet"))
    for title, student in STUDENTS.items():
        works = {name: replace(work.built(), student=student) for name, work in built.items()}
        contestants = {
            f"{name}, distill": partial(ours.distill, work, epochs=10)
            for name, work in works.items()
        }
        for workers in peers.WORKERS:
            contestants[f"torchdistill's cache, {workers} workers"] = partial(
                peers.torchdistill_cached, works["kdcache"], workers
            )
        yield Heat(f"distilling to {title}, images", contestants)


def _epochs(work: Workload, memory: int, cores: int) -> Iterator[float]:
    script = Path(__file__).with_name("epochs.py")
    while True:
        yield run_python(script, work.cache, memory, cores, code=work.code).result


def embedded(given: Namespace) -> Iterator[Heat | Table]:
    """A small teacher, whose logits take little of the cache."""
    work = _photos(given, "embedded", "convnet-2", augment="imagenet", embed_images=True)
    files = sum(1 for path in Path(work.data).glob("*/*"))
    folder = workloads.repeated_folder(Path(work.data), given.work / "copies", _COPIES * files)
    options = work.build_options | {"pretrained": False, "normalize": "imagenet"}
    works = _releases(given, replace(work, data=str(folder), build_options=options))
    summaries = {name: kdcache.inspect(own.built().cache) for name, own in works.items()}
    sizes = {name: found["arrays"]["pixels"]["bytes_per_row"] for name, found in summaries.items()}
    yield Table("embedded photos", ["kB each"], {k: [f"{v / 1e3:.1f}"] for k, v in sizes.items()})

    memory, cores = summaries["kdcache"]["bytes"] // 10, len(os.sched_getaffinity(0))
    contestants = {name: partial(_epochs, own, memory, cores) for name, own in works.items()}
    contestants["kdcache, on one core"] = partial(_epochs, works["kdcache"], memory, 1)
    for workers in peers.WORKERS:
        contestants[f"stock DataLoader on the files, {workers} workers"] = partial(
            peers.stock_loader, works["kdcache"], workers
        )
    title = f"embedded photos, ten times a budget of {memory / 1e6:.1f} MB, {cores} cores, images"
    yield Heat(title, contestants, shows_memory=False)


def accuracy(given: Namespace) -> Iterator[Table]:
    if given.photos is None:
        print("\nThe teacher's accuracy needs --photos.")
        return
    options = {"augment": "imagenet", "views": given.views}
    works = _releases(given, _photos(given, f"views-{given.views}", **options))
    works["kdcache, embedded"] = _photos(given, f"jpeg-{given.views}", embed_images=True, **options)
    rows = {
        name: fidelity.compare(work.built().cache, RESNET_50, given.photos)
        for name, work in works.items()
    }
    yield Table("ResNet-50 on imagenet views", fidelity.COLUMNS, rows)


def sweep(given: Namespace) -> Iterator[Table]:
    """Once, since it is long. A sweep also trains each student on labels alone."""
    work = _photos(given, "sweep", views=SWEEP_VIEWS)
    images = sum(1 for _ in Path(work.data).glob("*/*"))
    with tempfile.TemporaryDirectory() as out:
        cache, models = Path(out, "cache"), {"teacher": work.teacher, "data": work.data}
        built = command("build-cache", out=cache, **models, **work.options())
        options = work.distill_options() | {"epochs": SWEEP_EPOCHS, "student": SWEPT}
        swept = command("sweep", from_cache=cache, out=Path(out, "sweep"), **options)
    live = run_python("-c", "import timm, torchdistill.core.distillation; print(0)").seconds
    alone, trained = 0.0, SWEEP_EPOCHS * 0.9 * images  # a sweep holds out a tenth to rank on
    for student in SWEPT:
        started, own = time.perf_counter(), replace(work, student=student)
        epochs = peers.torchdistill_live(own, 0, _LIVE_IMAGES)
        live += time.perf_counter() - started
        next(epochs)  # warms up
        live += trained / next(epochs)
        alone += trained / next(peers.plain_loop(own, 0))
    ours = built.seconds + swept.seconds
    seconds = {
        "kdcache build-cache, then sweep with its baselines": ours,
        "of which build-cache": built.seconds,
        "torchdistill with a live teacher, scaled": live,
        "that, and the baselines in a plain loop, scaled": live + alone,
    }
    yield Table(
        f"{len(SWEPT)} students, {SWEEP_EPOCHS} epochs, {images} photos, {SWEEP_VIEWS} views",
        ["seconds", "this / first row"],
        {name: [f"{value:,.0f}", f"{value / ours:.2f}"] for name, value in seconds.items()},
    )
