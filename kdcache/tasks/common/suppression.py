"""A detector's own choice among its boxes, as part of an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kdcache.tasks.common.detectors import uses_softmax


def detections(
    detector: Any, scores: Tensor, boxes: Tensor, levels: Sequence[int], size: Sequence[int]
) -> Tensor:
    """(N, K, 6) corners, score and class, best first. It runs only while a model is exported.

    `scores` are (N, anchors, classes), and `levels` the number of anchors on each feature map.
    """
    most, anchors = detector.topk_candidates, scores.shape[1]
    if uses_softmax(detector):
        is_object = torch.arange(scores.shape[2]) > 0
        scores = _only_best(scores.mT * is_object[:, None], most)
    else:
        parts = [_only_best(x.flatten(1), most).view_as(x) for x in scores.split(list(levels), 1)]
        scores = torch.cat(parts, 1).mT
    boxes = boxes.clamp(min=0).minimum(torch.tensor([size[1], size[0]] * 2).float())
    limits = (detector.detections_per_img, detector.nms_thresh, detector.score_thresh)
    chosen = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        (boxes, scores, *(torch.tensor([limit]) for limit in limits)),
        dtype=torch.int64,
        shape=(limits[0], 3),
    )
    places = tuple(chosen[:, axis] for axis in range(3))
    kept = torch.zeros_like(scores).index_put(places, scores[places]).flatten(1)
    top = kept.topk(min(limits[0], kept.shape[1]))
    corners = boxes.gather(1, (top.indices % anchors)[..., None].expand(-1, -1, 4))
    classes = (top.indices // anchors).float()
    rows = torch.cat([corners, top.values[..., None], classes[..., None]], 2)
    return rows * (top.values > 0)[..., None]


def _only_best(scores: Tensor, count: int) -> Tensor:
    """Along the last axis, all others become 0."""
    if count >= scores.shape[-1]:
        return scores
    top = scores.topk(count)
    return torch.zeros_like(scores).scatter(-1, top.indices, top.values)
