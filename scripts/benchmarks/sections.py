"""Who races whom."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from benchmarks import ours, peers, workloads
from benchmarks.race import Heat
from benchmarks.workloads import Workload
from torch import nn

import kdcache
from kdcache.config import DEFAULT_MEMORY
from kdcache.inputs.pool import room_for_samples

DENSE_MODELS = Path(__file__).parents[1] / "studies" / "dense_models.py"
CANVAS_BYTES = 375 * 384 * 3  # of a generated photo, for imagenet views


def _digits(given: Namespace) -> Workload:
    data = workloads.mnist_slice(given.mnist, given.work / "mnist", 6400)
    options = {"normalize": "0.13/0.31", "views": 3}
    return Workload(
        given.work / "digits", data, "convnet-16", "convnet-8", 128, (1, 28, 28), 10, options
    )


def _photos(given: Namespace) -> Workload:
    folder = workloads.photo_folder(given.photos, given.work)
    options = {"augment": "imagenet", "feature": ["layer4"], "pretrained": bool(given.photos)}
    models = ("timm:resnet50.a1_in1k", "torchvision:mobilenet_v3_small")
    return Workload(given.work / "photos", str(folder), *models, 32, (3, 224, 224), 1000, options)


def _distilling(work: Workload, title: str, live_images: int) -> Iterator[Heat]:
    contestants = {
        "kdcache distill": partial(ours.distill, work),
        "student step alone": partial(ours.step_alone, work),
        "kdcache.distill()": partial(ours.distill, work, from_python=True),
        "student step alone, default allocator": partial(ours.step_alone, work, tuned=False),
        "torchdistill, live teacher": partial(peers.torchdistill_live, work, 2, live_images),
    }
    for workers in peers.WORKERS:
        contestants[f"plain loop, {workers} workers"] = partial(peers.plain_loop, work, workers)
        contestants[f"torchdistill's cache, {workers} workers"] = partial(
            peers.torchdistill_cached, work, workers
        )
    yield Heat(title, contestants)


def digits(given: Namespace) -> Iterator[Heat]:
    return _distilling(_digits(given).built(), "digits, images", 6400)


def photos(given: Namespace) -> Iterator[Heat]:
    return _distilling(_photos(given).built(), "photos, images", 32)


def build(given: Namespace) -> Iterator[Heat]:
    work = _photos(given)
    yield Heat(
        "building on photos, rows",
        {
            "kdcache build-cache": partial(ours.build, work),
            "teacher alone, batch 5": partial(ours.teacher_alone, work, 5),
            "torchdistill, filling its cache": partial(
                peers.torchdistill_fill, work, 0, 64, "layer4"
            ),
        },
    )


def _against_the_step(
    title: str, work: Workload, live: bool = False, with_first: bool = False
) -> Heat:
    distill = partial(ours.distill, work.built(), with_first=with_first)
    contestants = {
        "kdcache distill": distill,
        "student step alone": partial(ours.step_alone, work),
        "kdcache.distill(), keeping memory": partial(distill, from_python=True, tuned=True),
    }
    if live:
        contestants["step and live teacher"] = partial(ours.step_alone, work, live=True)
    return Heat(f"{title}, images", contestants)


def variants(given: Namespace) -> Iterator[Heat]:
    work = _photos(given)
    losses = ("kd=1", "fitnet=1", "at=1", "rkd=1")
    yield _against_the_step("photos with fitnet, at and rkd", replace(work, losses=losses))
    strong = work.build_options | {"augment": "strong", "feature": []}
    yield _against_the_step(
        "photos, strong views", replace(work, home=given.work / "strong", build_options=strong)
    )

    scenes = str(workloads.generated_scenes(given.work / "scenes", 192))
    for task, size, classes in (("segmentation", (96, 128), 11), ("detection", (144, 192), 4)):
        options = {"task": task, "image_size": size, "normalize": "imagenet"}
        models = (f"{DENSE_MODELS}:{task}_{role}" for role in ("untrained", "student"))
        yield _against_the_step(
            task,
            Workload(given.work / task, scenes, *models, 8, (3, *size), classes, options),
            True,
        )
    small = workloads.generated_folder(given.work / "pngs", 2048, (32, 32), ".png")
    options = {
        "task": "embedding",
        "augment": "shift-flip",
        "normalize": "imagenet",
        "recipe": "few-shot",
    }
    work = Workload(
        given.work / "embedding", str(small), "resnet20", "convnet-16", 64, (3, 32, 32), 10, options
    )
    yield _against_the_step("embedding", replace(work, losses=("ce=1", "rkd=1", "sp=1")), True)


def reading(given: Namespace) -> Iterator[Heat]:
    wide, pixels = given.work / "wide", torch.randint(256, (100_000, 1, 4, 4), dtype=torch.uint8)
    if not wide.exists():
        teacher = nn.Sequential(nn.Flatten(), nn.Linear(16, 1000))
        options = {"image_size": 4, "normalize": "none", "augment": "none"}
        kdcache.build_cache(teacher, pixels, wide, recipe="classification", **options)
    yield Heat(
        "1,000 logits, 200 MB with a 128 MB budget, rows",
        {
            "CachedDataset": partial(ours.dataset, wide, 256, images=False, memory="128MB"),
            "one torch.load a sample": partial(peers.file_a_sample, given.work / "files"),
        },
    )
    photos = _photos(given).built()
    maps = workloads.repeated_maps(photos.cache, "layer4:map", given.work / "maps", 2560)
    yield Heat(
        "layer4 maps, 257 MB with a 128 MB budget, rows",
        {
            "CachedDataset": partial(ours.dataset, maps, 32, images=False, memory="128MB"),
            "zarr array[i]": partial(
                peers.zarr_row_by_row, photos.cache, given.work / "rows.zarr", "layer4:map"
            ),
        },
    )
    folder = given.cifar or workloads.generated_folder(given.work / "pngs", 2048, (32, 32), ".png")
    options = {"augment": "shift-flip", "normalize": "imagenet"}
    cifar = Workload(
        given.work / "cifar", str(folder), "convnet-2", "", 128, (3, 32, 32), 10, options
    )
    for title, work in (("digits", _digits(given)), ("32x32 folder", cifar), ("photos", photos)):
        contestants = {
            "CachedDataset": partial(ours.dataset, work.built().cache, work.batch_size, features=[])
        }
        for workers in peers.WORKERS:
            contestants[f"stock DataLoader, {workers} workers"] = partial(
                peers.stock_loader, work, workers
            )
        yield Heat(f"{title} with augmentation, images", contestants)


def small(given: Namespace) -> Iterator[Heat]:
    yield Heat(
        "rkd, steps",
        {"kdcache": partial(peers.rkd_steps, False), "B x B x D": partial(peers.rkd_steps, True)},
    )
    yield Heat(
        "start-up, runs",
        {
            "kdcache inspect": partial(
                ours.runs_of, "-m", "kdcache", "inspect", str(_digits(given).built().cache)
            ),
            "kdcache --help": partial(ours.runs_of, "-m", "kdcache", "--help"),
            "import torch, torchvision": partial(ours.runs_of, "-c", "import torch, torchvision"),
        },
        shows_memory=False,
    )


def gpu(given: Namespace) -> Iterator[Heat]:
    """ViT-B/16 to ResNet-18, on more images than fit. On a CPU it shrinks to a smoke test."""
    distinct, images, batch, views = 8, 8, 4, 1
    if given.device == "cuda":
        room = room_for_samples(torch.device("cuda"), DEFAULT_MEMORY // 2)
        distinct, images, batch, views = 2048, 3 * room // CANVAS_BYTES, 256, None  # the default
    photos = workloads.generated_folder(
        given.work / f"jpegs-{distinct}", distinct, (375, 500), ".jpg"
    )
    folder = workloads.repeated_folder(photos, given.work / f"links-{images}", images)
    models, options = (
        ("timm:vit_base_patch16_224", "timm:resnet18"),
        {"augment": "imagenet", "views": views},
    )
    work = Workload(
        given.work / "vit",
        str(folder),
        *models,
        batch,
        (3, 224, 224),
        1000,
        options,
        device=given.device,
    )
    contestants = {
        "kdcache build-cache": partial(ours.build, work, kept=True),
        "teacher alone": partial(ours.teacher_alone, work, batch),
    }
    yield Heat("ViT-B/16, rows", contestants)
    yield _against_the_step(
        f"ViT-B/16 to ResNet-18, every epoch of {images:,}", work, live=True, with_first=True
    )
