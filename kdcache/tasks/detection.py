"""torchvision's one-stage detectors: RetinaNet, FCOS, SSD and SSDlite."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from kdcache import losses
from kdcache.errors import KdcacheError
from kdcache.inputs.base import Prepared
from kdcache.inputs.batch import Batch
from kdcache.losses.catalogue import Loss
from kdcache.models.taps import Layers
from kdcache.specs import Layout
from kdcache.store.arrays import Array
from kdcache.tasks.common import coco, drawing
from kdcache.tasks.common.base import (
    LabelLoss,
    Network,
    Outputs,
    Predictor,
    Scores,
    Shown,
    Targets,
    Task,
    refuse_balance,
)
from kdcache.tasks.common.detectors import (
    anchor_boxes,
    feature_maps,
    uses_softmax,
    without_transform,
)
from kdcache.tasks.common.evidence import Evidence
from kdcache.tasks.common.suppression import detections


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
    batch_size = 16
    extras = coco.EXTRAS
    labels = "boxes"
    labels_are_placed = True
    model_kind = "detector"
    layout = Layout(kind="tokens")
    activation = None
    heads = ("teacher",)
    scored = "predictor"

    def call(self, module: nn.Module, inputs: Tensor) -> Any:
        maps = feature_maps(module, inputs)
        logits = module.get_submodule("head")(maps)["cls_logits"]
        # Normalised, so that the anchors that a sparse cache leaves out are alike.
        return logits.log_softmax(2) if uses_softmax(module) else logits

    def logits_encoding(self, chosen: str | None) -> str:
        return (chosen or "top512").replace("top", "anchors")

    def anchors(self, layers: Layers) -> str:
        boxes = anchor_boxes(layers.module, layers.inputs)
        shape = xxhash.xxh32_hexdigest(boxes.mul(7).round().int().numpy(force=True).tobytes())
        kind = "softmax" if uses_softmax(layers.module) else "sigmoid"
        return f"{len(boxes):,} {kind} anchors ({shape})"

    def mean_logits(self, logits: list[Tensor]) -> Tensor:
        raise KdcacheError("Detectors cannot be an ensemble: each has its own anchors. Give one.")

    def step(self, network: Network, batch: Batch) -> Outputs:
        assert batch.boxes is not None
        objects = [rows[rows[:, 4] >= 0] for rows in batch.boxes]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in objects]
        heads: list[Tensor] = []
        hook = network.module.get_submodule("head").register_forward_hook(
            lambda _, inputs, output: heads.append(output["cls_logits"])
        )
        with hook, without_transform(network.module):
            terms = network.module(batch.images, targets)
        return Outputs(heads[0], heads[0], torch.stack(list(terms.values())).sum())

    def label_loss(self, network: Network, targets: Targets) -> LabelLoss:
        refuse_balance(targets, self)

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            assert outputs.own_loss is not None
            return outputs.own_loss

        return loss

    def own_form(self, name: str, loss: Loss, network: Network, targets: Targets) -> Loss:
        if name == "kd":
            function = _softmax_kd if uses_softmax(network.module) else losses.binary_kd
            return replace(loss, function=function, options=("temperature",))
        if loss.needs_softmax:
            raise KdcacheError(f"{name} does not apply to anchors. Use kd.")
        return loss

    def judge(self, layers: Layers) -> Callable[[Tensor, Batch], Evidence]:
        from torchvision.ops import box_iou

        anchors = anchor_boxes(layers.module, layers.inputs)
        first = int(uses_softmax(layers.module))  # where the background competes, leave it out

        def votes(logits: Tensor, batch: Batch) -> Evidence:
            """For each box, the class that scores highest on the anchors that fit it."""
            assert batch.boxes is not None
            rows, columns = (batch.boxes[..., 4] >= 0).nonzero(as_tuple=True)
            boxes, predicted = batch.boxes[rows, columns], []
            for row, scores in enumerate(logits[..., first:]):
                top = scores.max(1)
                overlaps = box_iou(boxes[rows == row, :4], anchors.to(boxes.device))
                misfits = overlaps < 0.7 * overlaps.amax(1, keepdim=True)
                predicted.append(top.indices[top.values.masked_fill(misfits, -torch.inf).argmax(1)])
            return Evidence(
                batch.sample_ids[rows], boxes[:, 4].long(), torch.cat(predicted) + first
            )

        return votes

    def statistics(self, batches: Iterable[Batch], classes: Sequence[str]) -> Scores:
        return {}  # without the boxes' offsets, logits are no detections

    def predictor(self, network: Network) -> Predictor:
        def predict(images: Tensor) -> Any:
            with without_transform(network.module):
                return network.module(images)

        return predict

    def hand_over(self, prepared: Prepared) -> None:
        """A detector resizes and normalises for itself."""
        transform: Any = prepared.model.module.transform
        transform.fixed_size = prepared.preprocessing.size[::-1]
        transform.image_mean = list(prepared.preprocessing.mean)
        transform.image_std = list(prepared.preprocessing.std)

    def exported(
        self, network: Network, predict: Predictor
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        detector: Any = network.module
        example = network.layers.inputs
        anchors = anchor_boxes(detector, example)
        places = [maps[0, 0].numel() for maps in feature_maps(detector, example)]
        levels = [len(anchors) * count // sum(places) for count in places]

        def outputs(images: Tensor) -> dict[str, Tensor]:
            head = detector.head(feature_maps(detector, images))
            logits, offsets = head["cls_logits"], head["bbox_regression"]
            every_anchor, coder = anchors.expand_as(offsets), detector.box_coder
            if "bbox_ctrness" in head:  # FCOS
                scores = (logits.sigmoid() * head["bbox_ctrness"].sigmoid()).sqrt()
                boxes = coder.decode(offsets, every_anchor)
            else:
                scores = logits.softmax(2) if uses_softmax(detector) else logits.sigmoid()
                boxes = coder.decode_single(offsets.flatten(0, 1), every_anchor.flatten(0, 1))
            found = {"scores": scores, "boxes": boxes.view_as(offsets)}
            if torch.onnx.is_in_onnx_export():
                found["detections"] = detections(
                    detector, scores, found["boxes"], levels, example.shape[2:]
                )
            return found

        return outputs

    def exported_meanings(self) -> dict[str, str]:
        corners = "left, top, right and bottom, in pixels of the model's input"
        return {
            "scores": "(batch, anchors, classes), from 0 to 1, before suppression",
            "boxes": f"(batch, anchors, 4): {corners}, before suppression",
            "detections": f"(batch, rows, 6) after suppression, best first: {corners}, then the "
            "score and the class. Unused rows are zeros",
        }

    def imported(self, outputs: Mapping[str, Tensor]) -> Any:
        if "detections" not in outputs:
            raise KdcacheError("This export has no suppression. Export its run again.")
        images = (rows[rows[:, 4] > 0] for rows in outputs["detections"])
        return [{"boxes": x[:, :4], "scores": x[:, 4], "labels": x[:, 5].long()} for x in images]

    def observe(self, prediction: Any, batch: Batch) -> list[tuple[Array, ...]]:
        """For each image: its true boxes, its ignored ones, and its detections."""
        assert batch.boxes is not None
        ignored = batch.boxes[:, :0] if batch.ignored_boxes is None else batch.ignored_boxes
        found = [torch.column_stack([d["boxes"], d["labels"], d["scores"]]) for d in prediction]
        return [
            tuple(rows[rows[:, 4] >= 0].float().numpy(force=True) for rows in image)
            for image in zip(batch.boxes, ignored, found, strict=True)
        ]

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        images = [image for batch in observations for image in batch]
        truths, ignored, found = ([image[side] for image in images] for side in range(3))
        if not any(map(len, truths)):
            return {}
        precision = coco.precisions(truths, ignored, found, len(classes))
        counts = np.bincount(np.concatenate([truth[:, 4] for truth in truths]).astype(int))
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

    def caption(self, logits: Tensor, classes: Sequence[str]) -> list[str]:
        return []

    def describe(self, prediction: Any, shown: Shown) -> list[Scores]:
        rows = []
        for row, found in enumerate(prediction):
            objects = [
                {"box": box, "class": shown.classes[label], "score": score}
                for box, label, score in _objects(found, row, shown)
            ]
            likely = [
                f"{o['class']} {o['score']:.2f}" for o in objects if o["score"] >= shown.threshold
            ]
            none = f"no object scores {shown.threshold:g} or more; --json lists all"
            rows.append({"objects": objects, "summary": ", ".join(likely) or none})
        return rows

    def picture(self, prediction: Any, row: int, sample: Any, shown: Shown) -> dict[str, Any]:
        boxes = [
            (box, label, f"{shown.classes[label]} {score:.2f}")
            for box, label, score in _objects(prediction[row], row, shown)
            if score >= shown.threshold
        ]
        return {".jpg": drawing.with_boxes(sample, boxes[::-1])}

    def sketch(self, batch: Batch, row: int, sample: Any, classes: Sequence[str]) -> dict[str, Any]:
        rows = [] if batch.boxes is None else batch.boxes[row].tolist()
        boxes = [(box, int(c), classes[int(c)]) for *box, c in rows if c >= 0]
        return {"the boxes": drawing.with_boxes(sample, boxes)} if boxes else {}


def _objects(found: dict[str, Tensor], row: int, shown: Shown) -> list[tuple[Any, int, Any]]:
    """Each detection's corners in the image's own pixels, its class and its score."""
    scale = np.tile((shown.sizes[row] / shown.input_size)[::-1], 2)
    boxes = (found["boxes"].numpy(force=True) * scale).tolist()
    return list(zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True))


TASK = Detection()
