"""The Python calls' keywords, for editors. Written by scripts/write_keywords.py."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from kdcache.specs import Location

if TYPE_CHECKING:
    from torch import device as Device
else:
    Device = Any

type LossArgument = str | Callable[..., Any]


class BuildKeywords(TypedDict, total=False):
    config: Location | None
    allow_low_accuracy: bool | None
    annotation_frame: Literal["upright", "stored"] | None
    augment: str | None
    batch_size: int | None
    device: str | Device | None
    dry_run: bool | None
    embed_images: bool | None
    embedding_layer: str | None
    feature: str | Sequence[str] | None
    feature_encoding: Literal["fp32", "fp16", "int8"] | None
    features: str | Sequence[str] | None
    head: Literal["teacher", "probe", "subset", "zero-shot"] | None
    ignore_labels: bool | None
    image_size: int | str | tuple[int, int] | None
    label_column: str | Sequence[str] | None
    labels_as: Literal["tidied", "written"] | None
    logits: str | None
    mask_255: Literal["ignore", "class"] | None
    max_bytes: int | str | None
    max_length: int | None
    memory: int | str | None
    missing_annotations: Literal["unlabelled", "empty"] | None
    normalize: str | tuple[Sequence[float], Sequence[float]] | None
    path_column: str | None
    pixel_range: str | tuple[int, int] | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    prompt: str | None
    recipe: str | None
    seed: int | None
    skip_unreadable: bool | None
    split_column: str | None
    task: str | None
    teacher_classes: Location | None
    teacher_gives: Literal["logits", "probabilities"] | None
    teacher_output: str | None
    text_column: str | Sequence[str] | None
    views: int | None
    weights: Location | Sequence[Location] | None


class TrainKeywords(TypedDict, total=False):
    config: Location | None
    accumulate: int | None
    annotation_frame: Literal["upright", "stored"] | None
    augment: str | None
    balance: bool | None
    batch_size: int | None
    clip: float | None
    compile: bool | None
    device: str | Device | None
    epochs: int | None
    fraction: float | None
    freeze: str | Sequence[str] | None
    holdout: bool | None
    image_size: int | str | tuple[int, int] | None
    label_column: str | Sequence[str] | None
    label_smoothing: float | None
    labels_as: Literal["tidied", "written"] | None
    lr: float | None
    mask_255: Literal["ignore", "class"] | None
    max_length: int | None
    memory: int | str | None
    missing_annotations: Literal["unlabelled", "empty"] | None
    normalize: str | tuple[Sequence[float], Sequence[float]] | None
    optimizer: Literal["adamw", "muon", "sgd"] | None
    overwrite: bool | None
    path_column: str | None
    pixel_range: str | tuple[int, int] | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    pretrained: bool | None
    schedule: Literal["cosine", "constant"] | None
    seed: int | None
    skip_unreadable: bool | None
    split_column: str | None
    student_layers: int | None
    task: str | None
    tensorboard: bool | None
    text_column: str | Sequence[str] | None
    warmup: float | None
    weight_decay: float | None
    weights: Location | None


class DistillKeywords(TypedDict, total=False):
    config: Location | None
    accumulate: int | None
    allow_few_views: bool | None
    annotation_frame: Literal["upright", "stored"] | None
    balance: bool | None
    batch_size: int | None
    clip: float | None
    compile: bool | None
    device: str | Device | None
    epochs: int | None
    fraction: float | None
    freeze: str | Sequence[str] | None
    holdout: bool | None
    image_size: int | str | tuple[int, int] | None
    jitter: bool | None
    label_column: str | Sequence[str] | None
    label_smoothing: float | None
    labels_as: Literal["tidied", "written"] | None
    local_copy: int | str | None
    loss: LossArgument | Sequence[LossArgument] | None
    loss_options: dict[str, dict[str, Any]] | None
    losses: LossArgument | Sequence[LossArgument] | None
    lr: float | None
    mask_255: Literal["ignore", "class"] | None
    max_length: int | None
    memory: int | str | None
    missing_annotations: Literal["unlabelled", "empty"] | None
    normalize: str | tuple[Sequence[float], Sequence[float]] | None
    optimizer: Literal["adamw", "muon", "sgd"] | None
    overwrite: bool | None
    path_column: str | None
    pixel_range: str | tuple[int, int] | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    pretrained: bool | None
    prune: float | None
    quantize: Literal["int8"] | None
    raw_features: bool | None
    recipe: str | None
    schedule: Literal["cosine", "constant"] | None
    seed: int | None
    skip_unreadable: bool | None
    split_column: str | None
    student_layers: int | None
    task: str | None
    temperature: float | None
    tensorboard: bool | None
    text_column: str | Sequence[str] | None
    warmup: float | None
    weight_decay: float | None
    weights: Location | None


class SweepKeywords(TypedDict, total=False):
    config: Location | None
    accumulate: int | None
    allow_few_views: bool | None
    annotation_frame: Literal["upright", "stored"] | None
    balance: bool | None
    batch_size: int | None
    clip: float | None
    compile: bool | None
    device: str | Device | None
    epochs: int | None
    fraction: float | None
    freeze: str | Sequence[str] | None
    holdout: bool | None
    image_size: int | str | tuple[int, int] | None
    jitter: bool | None
    label_column: str | Sequence[str] | None
    label_smoothing: float | None
    labels_as: Literal["tidied", "written"] | None
    local_copy: int | str | None
    loss: LossArgument | Sequence[LossArgument] | None
    loss_options: dict[str, dict[str, Any]] | None
    losses: LossArgument | Sequence[LossArgument] | None
    lr: float | None
    mask_255: Literal["ignore", "class"] | None
    max_length: int | None
    memory: int | str | None
    missing_annotations: Literal["unlabelled", "empty"] | None
    mix: str | Sequence[str] | None
    normalize: str | tuple[Sequence[float], Sequence[float]] | None
    one_at_a_time: bool | None
    optimizer: Literal["adamw", "muon", "sgd"] | None
    overwrite: bool | None
    path_column: str | None
    pixel_range: str | tuple[int, int] | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    pretrained: bool | None
    prune: float | None
    quantize: Literal["int8"] | None
    raw_features: bool | None
    recipe: str | None
    schedule: Literal["cosine", "constant"] | None
    seed: int | None
    seeds: int | str | Sequence[int] | None
    skip_unreadable: bool | None
    split_column: str | None
    student_layers: int | None
    task: str | None
    temperature: float | str | Sequence[float] | None
    tensorboard: bool | None
    text_column: str | Sequence[str] | None
    warmup: float | None
    weight_decay: float | None
    weights: Location | None


class DemoKeywords(TypedDict, total=False):
    config: Location | None
    device: str | Device | None
    seed: int | None


class VerifyKeywords(TypedDict, total=False):
    config: Location | None
    device: str | Device | None
    rows: int | None
    weights: Location | Sequence[Location] | None


class LayersKeywords(TypedDict, total=False):
    config: Location | None
    device: str | Device | None
    image_size: int | str | tuple[int, int] | None
    max_length: int | None
    normalize: str | tuple[Sequence[float], Sequence[float]] | None
    task: str | None
    weights: Location | None


class EvaluateKeywords(TypedDict, total=False):
    config: Location | None
    annotation_frame: Literal["upright", "stored"] | None
    baseline: Location | None
    batch_size: int | None
    checkpoint: Literal["last", "best"] | None
    device: str | Device | None
    label_column: str | Sequence[str] | None
    labels_as: Literal["tidied", "written"] | None
    mask_255: Literal["ignore", "class"] | None
    memory: int | str | None
    missing_annotations: Literal["unlabelled", "empty"] | None
    path_column: str | None
    pixel_range: str | tuple[int, int] | None
    projection: bool | None
    skip_unreadable: bool | None
    split_column: str | None
    text_column: str | Sequence[str] | None


class PredictKeywords(TypedDict, total=False):
    config: Location | None
    batch_size: int | None
    checkpoint: Literal["last", "best"] | None
    device: str | Device | None
    memory: int | str | None
    overwrite: bool | None
    projection: bool | None
    threshold: float | None


class ExportKeywords(TypedDict, total=False):
    config: Location | None
    batch_size: int | None
    checkpoint: Literal["last", "best"] | None
    device: str | Device | None
    from_cache: Location | None
    margin: float | None
    memory: int | str | None
    overwrite: bool | None
    projection: bool | None
    quantize: Literal["int8"] | None
