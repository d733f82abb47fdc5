"""Small value types that several layers share, and that caches and runs store."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_IMAGE_SIDE = 4096
UNLABELLED = -1
IGNORED_PIXEL = 255
# What a sample decodes to.
PIXELS, MASKS, BOXES, IGNORED_BOXES = "pixels", "masks", "boxes", "ignored_boxes"

Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]
Size = tuple[Side, Side]  # height, width
TaskName = Literal["classification", "embedding", "segmentation", "detection"]
PresetName = Literal["none", "shift", "shift-flip", "crop", "imagenet", "strong"]
ModelKind = Literal["classifier", "segmenter", "detector"]
Form = Literal["map", "attention", "pooled"]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def option(default: Any, text: str, **constraints: Any) -> Any:
    return Field(default, description=text, **constraints)


class Preprocessing(Spec):
    """How pixels in [0, 1] become a model's input. `mean` has one value for each channel."""

    size: Size
    mean: tuple[float, ...] = Field(min_length=1, max_length=3)
    std: tuple[Annotated[float, Field(gt=0)], ...] = Field(min_length=1, max_length=3)
    # The share of the image that the centre crop keeps. None stretches the whole image instead.
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None = 1.0
    bgr: bool = False  # the model takes blue first, and `mean` and `std` are in that order

    @property
    def channels(self) -> int:
        return len(self.mean)


class Canvas(Spec):
    """The working resolution: every image is decoded to this shape before views are cut."""

    size: Size
    channels: Literal[1, 3]
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, self.channels)


class Layout(Spec):
    """What the axes of one sample of a layer's output mean."""

    kind: Literal["vector", "chw", "hwc", "tokens"]
    # For tokens: the grid of patch tokens. Class and register tokens come before it.
    grid: tuple[int, int] | None = None

    @property
    def channel_axis(self) -> int:
        """Counted with the batch axis."""
        return 1 if self.kind == "chw" else -1

    @staticmethod
    def of(shape: tuple[int, ...], image_size: tuple[int, int]) -> "Layout":
        aspect = image_size[1] / image_size[0]
        if len(shape) == 2:
            return Layout(kind="tokens", grid=_token_grid(shape[0], aspect))
        if len(shape) == 3:
            # The two spatial axes are the pair whose ratio is the image's.
            first, last = (abs(shape[i + 1] - shape[i] * aspect) for i in (0, 1))
            return Layout(kind="hwc" if first < 1 and last > max(1, aspect) else "chw")
        return Layout(kind="vector")


def _token_grid(tokens: int, aspect: float) -> tuple[int, int]:
    for patches in range(tokens, max(tokens - 10, 0), -1):
        height = max(1, round(math.sqrt(patches / aspect)))
        if patches % height == 0 and abs(patches // height - height * aspect) < 1:
            return height, patches // height
    return 1, tokens
