"""Average precision by COCO's protocol, from pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np

from kdcache.errors import import_extra
from kdcache.store.arrays import Array

EXTRAS = {"pycocotools.cocoeval": "detection"}


def precisions(
    truths: list[Array], ignored: list[Array], found: list[Array], classes: int
) -> Array:
    """By IoU threshold, recall and class, over all areas, with up to 100 detections an image.

    Each image has rows of corners and a class. An ignored one ends in 1 if it is a crowd, and a
    detection in its score.
    """
    objects = _annotations(truths)
    for item in _annotations(ignored):
        # pycocotools overwrites an "ignore" flag, but it does ignore an area outside its range.
        objects.append(item | ({"iscrowd": 1} if item["score"] else {"area": -1}))
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
        sides = (_index(items, len(truths), classes) for items in (objects, _annotations(found)))
        scorer = import_extra("pycocotools.cocoeval", "detection").COCOeval(*sides, "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl = [[0, np.inf]], ["all"]
        scorer.evaluate()
        scorer.accumulate()
    return np.asarray(100 * scorer.eval["precision"][:, :, :, 0, -1])


def _annotations(images: list[Array]) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image,
            "category_id": int(label),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "iscrowd": 0,
            "score": last[0] if last else 1.0,
        }
        for image, rows in enumerate(images)
        for left, top, right, bottom, label, *last in rows.tolist()
    ]


def _index(annotations: list[dict[str, Any]], images: int, classes: int) -> Any:
    coco = import_extra("pycocotools.coco", "detection").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": number} for number in range(classes)],
        "annotations": [item | {"id": number} for number, item in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco
