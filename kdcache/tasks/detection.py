"""torchvision's one-stage detectors: RetinaNet, FCOS, SSD and SSDlite."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from kdcache import losses
from kdcache.errors import KdcacheError, import_extra
from kdcache.models.placement import evaluating
from kdcache.models.taps import Layers, fixed_images
from kdcache.specs import Preprocessing
from kdcache.store.arrays import Array
from kdcache.stream.batch import Batch
from kdcache.tasks.base import Outputs, Predictor, Scores, Task


class _AsGiven(nn.Module):
    """Stands in for a detector's own resizing and normalising, which the renderer has done."""

    def forward(self, images: Tensor, targets: Any = None) -> tuple[Any, Any]:
        from torchvision.models.detection.image_list import ImageList

        return ImageList(images, [tuple(images.shape[2:])] * len(images)), targets

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


@contextlib.contextmanager
def _without_transform(detector: nn.Module) -> Iterator[None]:
    own, detector.transform = detector.transform, _AsGiven()
    try:
        yield
    finally:
        detector.transform = own


def _feature_maps(detector: Any, images: Tensor) -> list[Tensor]:
    if not all(hasattr(detector, part) for part in ("backbone", "head", "anchor_generator")):
        raise KdcacheError(
            f"{type(detector).__name__} is not one of torchvision's one-stage detectors. Use "
            "RetinaNet, FCOS or SSD, by name or from a factory."
        )
    maps = detector.backbone(images)
    return [maps] if isinstance(maps, Tensor) else list(maps.values())


def _anchor_boxes(detector: Any, images: Tensor) -> Tensor:
    with evaluating(detector):
        maps = _feature_maps(detector, images)
        boxes: Tensor = detector.anchor_generator(_AsGiven()(images)[0], maps)[0]
    return boxes


def _uses_softmax(detector: nn.Module) -> bool:
    from torchvision.models.detection.ssd import SSD

    return isinstance(detector, SSD)


def _softmax_kd(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """`kd` on each anchor, divided by the teacher's total object score as `binary_kd` is."""
    objects = (1 - (teacher / temperature).softmax(2)[..., 0]).sum().clamp(min=1)
    anchors = teacher.shape[0] * teacher.shape[1]
    return losses.kd(student.flatten(0, 1), teacher.flatten(0, 1), temperature) * anchors / objects


class Detection(Task):
    name = "detection"
    recipe = "detection"
    metric = "map"
    temperature = 1.0
    labels = "boxes"
    model_kind = "detector"
    is_dense = True
    logits_rank = 3
    logits_layout = "tokens"

    def call(self, module: nn.Module, images: Tensor) -> Any:
        maps = _feature_maps(module, images)
        logits = module.get_submodule("head")(maps)["cls_logits"]
        # Normalised, so that the anchors that a sparse cache leaves out are alike.
        return logits.log_softmax(2) if _uses_softmax(module) else logits

    def logits_encoding(self, chosen: str | None) -> str:
        return (chosen or "top512").replace("top", "anchors")

    def anchors(self, module: nn.Module, preprocessing: Preprocessing) -> str:
        device = next(module.parameters()).device
        boxes = _anchor_boxes(
            module, fixed_images(preprocessing.channels, preprocessing.size, device)
        )
        shape = xxhash.xxh32_hexdigest(boxes.mul(7).round().int().numpy(force=True).tobytes())
        return (
            f"{len(boxes):,} {'softmax' if _uses_softmax(module) else 'sigmoid'} anchors ({shape})"
        )

    def step(self, module: nn.Module, batch: Batch) -> Outputs:
        assert batch.boxes is not None
        objects = [rows[rows[:, 4] >= 0] for rows in batch.boxes]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in objects]
        heads: list[Tensor] = []
        hook = module.get_submodule("head").register_forward_hook(
            lambda _, inputs, output: heads.append(output["cls_logits"])
        )
        with hook, _without_transform(module):
            terms = module(batch.images, targets)
        return Outputs(heads[0], heads[0], torch.stack(list(terms.values())).sum())

    def label_loss(self, outputs: Outputs, batch: Batch, smoothing: float) -> Tensor:
        assert outputs.own_loss is not None
        return outputs.own_loss

    def logits_loss(
        self, function: Callable[..., Tensor], module: nn.Module
    ) -> Callable[..., Tensor]:
        if function is losses.kd:
            return _softmax_kd if _uses_softmax(module) else losses.binary_kd
        if function in (losses.dkd, losses.dist, losses.soft_ce):
            raise KdcacheError(f"{function.__name__} does not apply to anchors. Use kd.")
        return function

    def predictor(self, module: nn.Module, layers: Layers, has_logits: bool) -> Predictor:
        def predict(images: Tensor) -> Any:
            with _without_transform(module):
                return module(images)

        return predict

    def exported(
        self, module: nn.Module, layers: Layers, has_logits: bool
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        """A score for each class and a box for each anchor. Suppression is left to the caller."""
        detector: Any = module
        anchors = _anchor_boxes(module, layers.images)

        def outputs(images: Tensor) -> dict[str, Tensor]:
            head = detector.head(_feature_maps(module, images))
            logits, offsets = head["cls_logits"], head["bbox_regression"]
            every_anchor = anchors.expand_as(offsets)
            if "bbox_ctrness" in head:  # FCOS
                scores = (logits.sigmoid() * head["bbox_ctrness"].sigmoid()).sqrt()
                return {"scores": scores, "boxes": detector.box_coder.decode(offsets, every_anchor)}
            boxes = detector.box_coder.decode_single(
                offsets.flatten(0, 1), every_anchor.flatten(0, 1)
            )
            scores = logits.softmax(2) if _uses_softmax(module) else logits.sigmoid()
            return {"scores": scores, "boxes": boxes.view_as(offsets)}

        return outputs

    def observe(self, prediction: Any, batch: Batch) -> list[tuple[Array, Array]]:
        """For each image, its true boxes and its detections: corners, class, and then score."""
        assert batch.boxes is not None
        found = [torch.column_stack([d["boxes"], d["labels"], d["scores"]]) for d in prediction]
        return [
            (truth[truth[:, 4] >= 0].numpy(force=True), rows.float().numpy(force=True))
            for truth, rows in zip(batch.boxes, found, strict=True)
        ]

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        images = [image for batch in observations for image in batch]
        if not any(len(truth) for truth, _ in images):
            return {}
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            truths, found = (_coco([image[side] for image in images], classes) for side in (0, 1))
            scorer = import_extra("pycocotools.cocoeval", "detection").COCOeval(
                truths, found, "bbox"
            )
            scorer.params.areaRng, scorer.params.areaRngLbl = [[0, np.inf]], ["all"]
            scorer.evaluate()
            scorer.accumulate()
        # By IoU threshold, recall and class, over all areas, with up to 100 detections an image.
        precision = 100 * scorer.eval["precision"][:, :, :, 0, -1]
        counts = np.bincount(np.concatenate([truth[:, 4] for truth, _ in images]).astype(int))
        present = np.flatnonzero(counts)
        return {
            "map": float(precision[:, :, present].mean()),
            "map50": float(precision[0][:, present].mean()),
            "by_class": [
                {
                    "class": classes[c],
                    "samples": int(counts[c]),
                    "ap": float(precision[..., c].mean()),
                }
                for c in present.tolist()
            ],
        }

    def describe(self, prediction: Any, classes: Sequence[str]) -> list[Scores]:
        columns = ([d[key].tolist() for key in ("boxes", "labels", "scores")] for d in prediction)
        return [
            {
                "objects": [
                    {"box": b, "class": classes[c], "score": s}
                    for b, c, s in zip(*image, strict=True)
                ]
            }
            for image in columns
        ]


def _coco(images: list[Array], classes: Sequence[str]) -> Any:
    annotations: list[dict[str, Any]] = []
    for image, rows in enumerate(images):
        for left, top, right, bottom, label, *score in rows.tolist():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image,
                    "category_id": int(label),
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": 0,
                    "score": score[0] if score else 1.0,
                }
            )
    coco = import_extra("pycocotools.coco", "detection").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": number} for number in range(len(classes))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
