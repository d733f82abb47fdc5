"""Running torchvision's one-stage detectors on views that are already rendered."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError
from kdcache.models.placement import evaluating


class _AsGiven(nn.Module):
    """Stands in for a detector's own resizing and normalising, which the renderer has done."""

    def forward(self, images: Tensor, targets: Any = None) -> tuple[Any, Any]:
        from torchvision.models.detection.image_list import ImageList

        return ImageList(images, [tuple(images.shape[2:])] * len(images)), targets

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


@contextlib.contextmanager
def without_transform(detector: nn.Module) -> Iterator[None]:
    own, detector.transform = detector.transform, _AsGiven()
    anchors: Any = detector.anchor_generator
    # torchvision makes anchors in its maps' type and boxes in its offsets'. 16 bits are too few.
    widened = detector.get_submodule("head").register_forward_hook(
        lambda _, inputs, output: {name: values.float() for name, values in output.items()}
    )
    shapes_only = anchors.register_forward_pre_hook(
        lambda _, inputs: (inputs[0], [_float_stand_in(maps) for maps in inputs[1]])
    )
    try:
        with widened, shapes_only:
            yield
    finally:
        detector.transform = own


def feature_maps(detector: Any, images: Tensor) -> list[Tensor]:
    if not all(hasattr(detector, part) for part in ("backbone", "head", "anchor_generator")):
        raise KdcacheError(
            f"{type(detector).__name__} is not one of torchvision's one-stage detectors. Use "
            "RetinaNet, FCOS or SSD, by name or from a factory."
        )
    maps = detector.backbone(images)
    return [maps] if isinstance(maps, Tensor) else list(maps.values())


def anchor_boxes(detector: Any, images: Tensor) -> Tensor:
    with evaluating(detector):
        maps = feature_maps(detector, images)
        boxes: Tensor = detector.anchor_generator(_AsGiven()(images)[0], maps)[0]
    return boxes


def uses_softmax(detector: nn.Module) -> bool:
    from torchvision.models.detection.ssd import SSD

    return isinstance(detector, SSD)


def _float_stand_in(maps: Tensor) -> Tensor:
    return torch.empty((), device=maps.device).expand(maps.shape)
