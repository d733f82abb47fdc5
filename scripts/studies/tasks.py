"""Segmentation on CamVid, detection on BCCD, and embeddings of unseen CIFAR-10 classes."""

from pathlib import Path
from typing import Any

from common import arguments, in_file_order, report, scored, write_list

import kdcache

MODELS = Path(__file__).with_name("dense_models.py")


def sizes(cache: dict[str, Any]) -> dict[str, int]:
    return {name: round(array["bytes_per_row"]) for name, array in cache["arrays"].items()}


def dense(
    task: str, data: Path, test: Path, work: Path, size: str, mixes: dict[str, list[str]]
) -> None:
    metrics = ("miou",) if task == "segmentation" else ("map", "map50")
    teacher, student = f"{MODELS}:{task}_teacher", f"{MODELS}:{task}_student"
    shared = {"task": task, "image_size": size, "normalize": "imagenet"}
    options = shared | {"test": test, "batch_size": 8}
    run = scored(
        work / "teacher", kdcache.train, teacher, data, code=teacher, epochs=15, lr=1e-3, **options
    )
    report(f"{task}: teacher", [run], *metrics, "parameters")
    weights, cache = work / "teacher" / "last.safetensors", work / "cache"
    built = kdcache.build_cache(teacher, data, cache, weights=weights, recipe=task, **shared)
    print(sizes(built), flush=True)
    options |= {"code": student, "epochs": 30}
    for name, fit, inputs, loss in (
        ("alone", kdcache.train, (student, data), None),
        *((name, kdcache.distill, (cache, student), loss) for name, loss in mixes.items()),
    ):
        run = scored(work / name, fit, *inputs, loss=loss, **options)
        report(f"{task}: {name}", [run], *metrics, "parameters")


def embedding(cifar: Path, work: Path) -> None:
    work.mkdir(exist_ok=True)
    seen = sorted(folder.name for folder in (cifar / "train").iterdir())[:5]
    images = [image for image in in_file_order(cifar / "train") if image.parent.name in seen]
    unseen = [image for image in in_file_order(cifar / "test") if image.parent.name not in seen]
    data, test = (
        write_list(work / "seen.csv", images[:4000]),
        write_list(work / "unseen.csv", unseen[:2000]),
    )
    shared = {"task": "embedding", "augment": "shift-flip"}
    cache = kdcache.build_cache(
        "timm:resnet18.a1_in1k",
        data,
        work / "cache",
        image_size=128,
        views=2,
        recipe="few-shot",
        **shared,
    )
    print(sizes(cache), flush=True)
    metrics, options = ("recall_at_1", "verification", "5_way_5_shot"), {"test": test, "epochs": 30}
    report(
        "embedding: alone",
        [scored(work / "alone", kdcache.train, "convnet-16", data, **shared, **options)],
        *metrics,
    )
    for recipe in ("face", "few-shot"):
        run = scored(
            work / recipe, kdcache.distill, work / "cache", "convnet-16", recipe=recipe, **options
        )
        report(f"embedding: {recipe}", [run], *metrics)
    # Scored last, so that the students' runs do not validate on the unseen classes.
    cache = kdcache.build_cache(
        "timm:resnet18.a1_in1k", data, work / "cache", image_size=128, val=test
    )
    report("embedding: teacher", [cache["teacher"]["validation"]], *metrics)


def main() -> None:
    given = arguments(__doc__, "a folder that holds camvid/, bccd/ and cifar10/")
    camvid, bccd = given.data / "camvid", given.data / "bccd"
    mixes = {"recipe": [], "ce-kd": ["ce=0.5", "kd=0.5"]}
    parts = {  # of the recipe, to show what each does
        "kd": ["kd=0.2"],
        "kd-at": ["kd=0.2", "at=400"],
        "kd-sp": ["kd=0.2", "sp=150"],
        "light": ["kd=0.2", "at=4", "sp=1.5"],
    }
    scenes = (camvid / "train", camvid / "val")
    dense("segmentation", *scenes, given.work / "camvid", "96x128", mixes | parts)
    lists = bccd / "ImageSets" / "Main"
    dense(
        "detection", lists / "train.txt", lists / "test.txt", given.work / "bccd", "144x192", mixes
    )
    embedding(given.data / "cifar10", given.work / "cifar")


if __name__ == "__main__":
    main()
