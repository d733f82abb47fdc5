"""Small value types that several layers share, and that caches and runs store."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_IMAGE_SIDE = 4096
MAX_TEXT_LENGTH = 1 << 15
MAX_VIEWS = 10_000
UNLABELLED = -1
IGNORED_PIXEL = 255
# What a sample decodes to.
PIXELS, MASKS, BOXES, IGNORED_BOXES = "pixels", "masks", "boxes", "ignored_boxes"

Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]
Size = tuple[Side, Side]  # height, width
Location = str | os.PathLike[str]
Head = Literal["teacher", "probe", "subset", "zero-shot"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Speedup = Literal["bf16", "late-bf16", "fold", "compile"]
PresetName = Literal["none", "shift", "shift-flip", "crop", "imagenet", "strong"]
ModelKind = Literal[
    "classifier", "segmenter", "detector", "text classifier", "text encoder", "language model"
]
Form = Literal["map", "attention", "pooled", "distribution"]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True)
class Accepts:
    """The Python types that an option takes before it is parsed, for `kdcache.keywords`."""

    types: str


def option(default: Any, text: str, **constraints: Any) -> Any:
    return Field(default, description=text, **constraints)


class Place(Spec):
    """Where something is that a cache or a run refers to."""

    location: str
    relative_location: str | None = None  # for when both are moved or copied together

    @staticmethod
    def of(location: object, home: object) -> "Place":
        """`home` is the cache or the run."""
        text = str(location)
        is_local = Path(text).is_absolute() and "://" not in str(home)
        relative = os.path.relpath(text, Path(str(home)).resolve()) if is_local else None
        return Place(location=text, relative_location=relative)

    def find(self, home: object) -> str:
        """The relative place wins, so that a copied project reads its own files."""
        if self.relative_location and "://" not in str(home):
            beside = os.path.normpath(Path(str(home)).resolve() / self.relative_location)
            if is_there(beside):
                return beside
        return self.location


def is_there(location: str) -> bool:
    """A location may name a split of a file, after a #."""
    return any(Path(path).exists() for path in (location, location.rpartition("#")[0]) if path)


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

    @property
    def as_options(self) -> dict[str, object]:
        return {"--image-size": self.size, "--normalize": (self.mean, self.std)}


class Canvas(Spec):
    """The working resolution: every image is decoded to this shape before views are cut."""

    size: Size
    channels: Literal[1, 3]
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, self.channels)


class Views(Spec):
    """How the views of a sample are made."""

    augment: str
    canvas: Canvas
    renderer: int
    # If set, each canvas passes through a JPEG of at most this size, and the cache holds that.
    jpeg_bytes: int | None = Field(None, ge=1)

    @property
    def channels(self) -> Literal[1, 3]:
        return self.canvas.channels


class Dense(Spec):
    width: int = Field(ge=1, le=1 << 16)
    bias: bool = True
    tanh: bool = False


class Pooling(Spec):
    """How an encoder's tokens become one vector."""

    mode: Literal["mean", "cls", "max", "lasttoken"]
    dense: tuple[Dense, ...] = ()
    normalize: bool
    width: int


class Tokenizing(Spec):
    """How a text becomes a model's input."""

    fingerprint: str  # equal for tokenizers that give the same ids
    vocabulary: int  # without a last token that only pads
    max_length: int = Field(ge=1, le=MAX_TEXT_LENGTH)
    limit: int  # the most that the model could take
    pooling: Pooling | None = None
    files: str = Field("", repr=False)  # the tokenizer's, as JSON, through zlib and base64

    @property
    def as_options(self) -> dict[str, object]:
        return {"--max-length": self.max_length, "the tokenizer": self.fingerprint}


class TextViews(Spec):
    """A text has one view: itself."""

    augment: Literal["none"] = "none"

    @property
    def channels(self) -> Literal[1]:
        return 1


AnyPreprocessing = Preprocessing | Tokenizing


class Witness(Spec):
    """A few values of one rendered row, to notice a renderer or a decoder that has changed."""

    samples: tuple[int, int]  # the sample and its mix partner
    parameters: tuple[float, ...]
    values: str  # base64
    digest: str | None = None  # of the whole decoded samples, where they must match exactly


class Layout(Spec):
    """What the axes of one sample of a layer's output mean."""

    # `tokens` are an image's patches, and a `sequence` is a text's tokens, with padding after them.
    kind: Literal["vector", "chw", "hwc", "tokens", "sequence"]
    # For tokens: the grid of patch tokens. Class and register tokens come before it.
    grid: tuple[int, int] | None = None

    @property
    def channel_axis(self) -> int:
        """Counted with the batch axis."""
        return 1 if self.kind == "chw" else -1
