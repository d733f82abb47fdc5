"""What the default settings gain over labels alone, on each kind of work and with each loss."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common import arguments, cifar_teacher, in_file_order, report, scored, write_list
from torchvision.datasets import FashionMNIST

import kdcache

DINO, RESNET = "hf:facebook/dinov2-small", "timm:resnet18.a1_in1k"
MODELS = Path(__file__).with_name("dense_models.py")
SHIFTS = {"augment": "shift-flip"}
ON_LOGITS = ("soft_ce=0.5", "dkd", "dist")
ON_LAYERS = ("fitnet", "feature_mse", "cosine", "cwd", "at", "sp", "rkd", "pkt", "pkdt")
VERIFIED = ("recall_at_1", "verification", "5_way_5_shot")


@dataclass(frozen=True)
class Run:
    name: str
    fit: Callable[..., Any]
    inputs: tuple[Any, Any]
    options: dict[str, Any]
    metrics: Sequence[str] = ("top1",)

    def variant(self, name: str, **options: Any) -> "Run":
        return replace(self, name=f"{self.name}-{name}", options=self.options | options)

    def half(self) -> "Run":
        return self.variant("half", epochs=self.options["epochs"] // 2)

    def alone(self, labelled: Any, **options: Any) -> "Run":
        """The same student on labels, with the same care for its settings."""
        return replace(
            self.variant("alone", **options), fit=kdcache.train, inputs=(self.inputs[1], labelled)
        )

    def scores(self, work: Path, seed: int) -> dict[str, Any]:
        folder = work / f"{self.name}-{seed}"
        return scored(folder, self.fit, *self.inputs, seed=seed, **self.options)


def distilled(
    name: str, cache: Path, student: str, metrics: Sequence[str] = ("top1",), **options: Any
) -> Run:
    return Run(name, kdcache.distill, (cache, student), options, metrics)


def cached(teacher: Any, data: Any, cache: Path, **options: Any) -> Path:
    """Builds it, unless a mark beside it says that this is done."""
    if not (mark := cache.with_suffix(".built")).exists():
        kdcache.build_cache(teacher, data, cache, **options)
        mark.touch()
    return cache


def probe(data: Path, work: Path) -> Iterator[Run]:
    images, test = in_file_order(data / "cifar10/train"), data / "cifar10/test"
    labelled = write_list(work / "labelled.csv", images[:2000])
    both = write_list(work / "probe.csv", images[:2000], images[2000:8000])
    cache = cached(DINO, both, work / "probe.zarr", head="probe", image_size=98, views=4, **SHIFTS)
    small = distilled("probe", cache, "convnet-16", test=test, epochs=37)
    tuned = distilled("resnet", cache, RESNET, test=test, epochs=4, pretrained=True, image_size=64)
    for run in (small, tuned):  # on labels alone, for as many steps
        yield from (
            run,
            run.half(),
            run.alone(labelled, epochs=4 * run.options["epochs"], **SHIFTS),
        )


def flowers(data: Path, work: Path) -> Iterator[Run]:
    classes = [sorted(folder.iterdir()) for folder in sorted((data / "flowers/train").iterdir())]
    few, rest = ([x for c in classes for x in c[part]] for part in (slice(50), slice(50, None)))
    both = write_list(work / "flowers.csv", few, rest)
    others = [x for split in ("val", "test") for x in sorted(data.glob(f"flowers/{split}/*/*"))]
    test = write_list(work / "flowers-test.csv", others)
    cache = cached(DINO, both, work / "flowers.zarr", head="probe", image_size=140, views=4)
    options = {"test": test, "epochs": 10, "pretrained": True, "image_size": 128}
    run = Run("flowers", kdcache.distill, (cache, "timm:mobilenetv3_small_100"), options)
    yield from (run, run.half(), run.alone(write_list(work / "flowers-few.csv", few), epochs=100))


def _first_5000(data: Path, work: Path) -> tuple[Path, Path]:
    """The teacher and the list."""
    few = write_list(work / "first-5000.csv", in_file_order(data / "cifar10/train")[:5000])
    return cifar_teacher(data / "cifar10", work), few


def cifar(data: Path, work: Path) -> Iterator[Run]:
    teacher, few = _first_5000(data, work)
    cache = cached(teacher, few, work / "c5k.zarr", **SHIFTS)
    run = distilled("cifar", cache, "convnet-16", test=data / "cifar10/test", epochs=60)
    yield from (run, run.half(), run.alone(few, **SHIFTS))


def losses(data: Path, work: Path) -> Iterator[Run]:
    """Short runs at one rate, so that only the losses differ."""
    layers = {"recipe": "features", "feature": ["block3", "penultimate:pooled"], "views": 4}
    teacher, few = _first_5000(data, work)
    cache = cached(teacher, few, work / "c5k-layers.zarr", **layers, **SHIFTS)
    run = distilled("with", cache, "convnet-16", test=data / "cifar10/test", epochs=15, lr=0.012)
    for recipe in ("classification", "standard", "features"):
        yield run.variant(recipe, recipe=recipe)
    for name in ON_LOGITS:
        yield run.variant(name.partition("=")[0], loss=["ce=0.5", name])
    for name in ON_LAYERS:
        yield run.variant(name, loss=["ce=0.5", "kd=0.5", name])


def embedding(data: Path, work: Path) -> Iterator[Run]:
    train, test = (in_file_order(data / "cifar10" / split) for split in ("train", "test"))
    classes = sorted({image.parent.name for image in train})[:5]
    seen = write_list(work / "seen.csv", [x for x in train if x.parent.name in classes][:4000])
    new = write_list(work / "unseen.csv", [x for x in test if x.parent.name not in classes][:2000])
    options = {"task": "embedding", **SHIFTS}
    cache = cached(RESNET, seen, work / "embedding.zarr", image_size=128, **options)
    run = distilled("embedding", cache, "convnet-16", VERIFIED, test=new, epochs=30)
    yield from (run, run.alone(seen, **options))
    yield from (run.variant(recipe, recipe=recipe) for recipe in ("face", "few-shot"))


def faces(data: Path, work: Path) -> Iterator[Run]:
    people = data / "faces"
    cache = cached(DINO, people, work / "faces.zarr", task="embedding", image_size=112, views=17)
    run = distilled("faces", cache, "convnet-16", VERIFIED, test=people / "val", image_size=56)
    yield from (run, run.alone(people, task="embedding"), run.variant("face", recipe="face"))


def camvid(data: Path, work: Path) -> Iterator[Run]:
    scenes, test = work / "scenes", data / "camvid/val"
    if not (scenes / "classes.txt").exists():
        shutil.copytree(data / "camvid/train/images", scenes / "images", dirs_exist_ok=True)
        (scenes / "masks").mkdir(exist_ok=True)
        masks = sorted((data / "camvid/train/masks").iterdir())
        for number in range(40):
            shutil.copy(masks[number * len(masks) // 40], scenes / "masks")
        shutil.copy(data / "camvid/classes.txt", scenes)
    options = {"task": "segmentation", "head": "probe", "image_size": "210x280", "views": 4}
    cache = cached(DINO, scenes, work / "scenes.zarr", val=test, **options)
    student = f"{MODELS}:segmentation_student"
    options = {"test": test, "code": student, "image_size": "96x128", "batch_size": 8, "epochs": 30}
    run = distilled("camvid", cache, student, ("miou",), **options)
    yield from (run, run.variant("segmentation", recipe="segmentation"))
    yield run.alone(scenes, task="segmentation", normalize="imagenet", epochs=30 * 367 // 40)


def bccd(data: Path, work: Path) -> Iterator[Run]:
    train, test = (data / f"bccd/ImageSets/Main/{split}.txt" for split in ("train", "test"))
    teacher, student = f"{MODELS}:detection_teacher", f"{MODELS}:detection_student"
    smears = {"task": "detection", "image_size": "144x192", "normalize": "imagenet"}
    metrics, options = ("map", "map50"), {"test": test, "batch_size": 8}
    tuning = smears | options | {"code": teacher, "epochs": 15, "pretrained": True}
    taught = scored(work / "bccd-teacher", kdcache.train, teacher, train, **tuning)
    report("teacher", [taught], *metrics)
    weights = work / "bccd-teacher/last.safetensors"
    cache = cached(teacher, train, work / "bccd.zarr", weights=weights, views=8, **smears)
    run = distilled("bccd", cache, student, metrics, code=student, epochs=30, **options)
    yield from (run, run.alone(train, **smears), run.variant("dense", recipe="dense"))


def fashion(data: Path, work: Path) -> Iterator[Run]:
    """A data set and a student that no default was chosen on."""
    train, test = (list(FashionMNIST(data, train=split)) for split in (True, False))
    teacher, few = work / "convnet-32", train[:4000]
    options = {"test": test, "epochs": 1, **SHIFTS}
    report("teacher", [scored(teacher, kdcache.train, "convnet-32", train, **options)])
    cache = cached(teacher, few, work / "fashion.zarr", views=4, **SHIFTS)
    run = distilled("fashion", cache, "resnet8", test=test, epochs=8)
    yield from (run, run.alone(few, **SHIFTS))


STUDIES = {
    study.__name__: study
    for study in (probe, flowers, cifar, embedding, faces, camvid, bccd, losses, fashion)
}


def main() -> None:
    folders = "a folder with cifar10/, flowers/, faces/, camvid/, bccd/ and FashionMNIST/"
    given = arguments(__doc__, folders, list(STUDIES), seeded=True)
    kdcache.keep_freed_memory()
    for name in given.only:
        for run in STUDIES[name](given.data, given.work):
            seeds = [run.scores(given.work, seed) for seed in given.seeds]
            report(run.name, seeds, *run.metrics, "seconds")


if __name__ == "__main__":
    main()
