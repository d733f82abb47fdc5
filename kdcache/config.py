"""Every option, once. The CLI, TOML files and Python keywords all come from these classes."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, ValidationError

from kdcache.errors import KdcacheError, unknown
from kdcache.reading import Reading
from kdcache.specs import Size, Spec, TaskName, option

DEFAULT_MEMORY = 4 << 30
MAX_EPOCHS_PER_VIEW = 20
MAX_VIEWS = 10_000
# Repeated options are singular on the command line; lists read better in the plural.
PLURALS = {"features": "feature", "losses": "loss"}

Location = str | os.PathLike[str]


def _parse_size(value: Any) -> Any:
    if isinstance(value, str):
        value = value.lower().split("x") if "x" in value.lower() else int(value)
    return (value, value) if isinstance(value, int) else value


def _parse_normalize(value: Any) -> Any:
    if value == "imagenet":
        return (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if value == "none":
        return (0.0,), (1.0,)
    if isinstance(value, str):
        value = [half.split(",") for half in value.split("/")]
    if len(value) != 2 or {len(value[0]), len(value[1])} not in ({1}, {3}):
        raise ValueError("give imagenet, none or MEAN/STD, such as 0.5/0.25 or R,G,B/R,G,B")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_commas(value: Any) -> Any:
    return [part for item in _as_list(value) for part in str(item).split(",")]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Text = Annotated[str, BeforeValidator(_path_as_text)]
ImageSize = Annotated[Size, BeforeValidator(_parse_size)]
Normalize = Annotated[
    tuple[tuple[float, ...], tuple[Positive, ...]], BeforeValidator(_parse_normalize)
]
Names = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
RecipeName = Literal["classification", "features", "face", "few-shot", "segmentation", "detection"]


class Options(Spec):
    device: str | None = option(None, "cpu, cuda, cuda:N or mps. Default: the fastest present.")

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate keywords. `config` names a TOML file, whose values the others override."""
        given = {option_key(key): value for key, value in options.items() if value is not None}
        if "config" in given:
            given = read_toml(given.pop("config")) | given
        for key in given.keys() - cls.model_fields.keys():
            raise unknown("option", key, cls.model_fields)
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            raise KdcacheError(
                f"Bad value {given[key]!r} for --{key.replace('_', '-')}: "
                f"{first['msg'].removeprefix('Value error, ')}."
            ) from None


class BatchOptions(Options):
    batch_size: Count | None = option(None, "Images in a batch, in each process.")
    memory: ByteSize = option(
        DEFAULT_MEMORY, "Budget for decoded images and cached rows. Default: 4GiB.", ge=1 << 16
    )


class JobOptions(BatchOptions, Reading):
    task: TaskName | None = option(None, "Default: the cache's task, or classification.")
    seed: Seed = option(0, "Seed of the views, the order and the initial weights.")
    image_size: ImageSize | None = option(None, "The model's input size: N or HEIGHTxWIDTH.")
    normalize: Normalize | None = option(None, "The model's input scale: imagenet, none, MEAN/STD.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "Mixed precision. auto is 16 bits on CUDA and fp32 elsewhere."
    )
    skip_unreadable: bool = option(False, "Leave out images that cannot be decoded.")

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})


class BuildOptions(JobOptions):
    weights: Text | None = option(None, "The teacher's weights: safetensors or a state dict.")
    views: int | None = option(
        None, "Augmented views of each image. Default: 8, or 1 under none.", ge=1, le=MAX_VIEWS
    )
    augment: str | None = option(None, "Default: the data set's own preset, or crop.")
    feature: Names = option((), "Also cache LAYER[:map|attention|pooled]. Repeatable.")
    logits: str | None = option(None, "fp32, fp16 (default), int8, topK such as top32, or none.")
    feature_encoding: Literal["fp32", "fp16", "int8"] | None = option(
        None, "Default: int8 for maps, fp16 for the other forms."
    )
    recipe: RecipeName | None = option(None, "Cache the layers that this recipe needs.")
    head: Literal["teacher", "probe", "subset"] | None = option(
        None,
        "Whose logits to store: the teacher's (default), those of a linear head fitted to your "
        "labels, or the teacher's for your classes only.",
    )
    teacher_classes: Text | None = option(None, "File of the teacher's class names, one a line.")
    ignore_labels: bool = option(False, "Treat the images as unlabelled.")
    allow_low_accuracy: bool = option(False, "Go on although the teacher scores near chance.")
    embed_images: bool = option(False, "Store the images too, so that the cache is enough alone.")
    max_bytes: ByteSize | None = option(None, "Stop early if the cache will pass this size.")
    dry_run: bool = option(False, "Time a few batches, print the plan, and write nothing.")


class FitOptions(JobOptions):
    epochs: Count | None = option(None, "Default: 20 to 100, more for fewer images.")
    lr: Positive | None = option(None, "Peak learning rate. Default: by model and optimiser.")
    optimizer: Literal["adamw", "sgd"] = option("adamw", "SGD has Nesterov momentum 0.9.")
    weight_decay: float | None = option(None, "Default: 0.05 for AdamW, 5e-4 for SGD.", ge=0)
    schedule: Literal["cosine", "constant"] = option("cosine", "The rate after warm-up.")
    warmup: float = option(0.15, "Share of the run that warms the rate up.", ge=0, lt=1)
    accumulate: Count = option(1, "Batches in one optimiser step.")
    clip: Positive | None = option(None, "Largest gradient norm. Default: no clipping.")
    label_smoothing: float = option(0.0, "For the loss on labels.", ge=0, lt=1)
    pretrained: bool = option(False, "Start from the model's published weights.")
    holdout: bool = option(False, "Validate on a fixed tenth of the images, not trained on.")
    tensorboard: bool = option(False, "Also log to RUN/tensorboard.")
    overwrite: bool = option(False, "Replace the run that is in --out.")


class TrainOptions(FitOptions):
    augment: str | None = option(None, "Default: the data set's own preset, or crop.")


class CacheFitOptions(FitOptions):
    recipe: RecipeName | None = option(None, "A named mix of losses. Default: the cache's own.")
    loss: Annotated[tuple[Any, ...], BeforeValidator(_as_list)] = option(
        (), "NAME[@STUDENT_LAYER:TEACHER_LAYER][=WEIGHT]. Repeatable; replaces the recipe."
    )
    loss_options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # TOML and Python only
    allow_few_views: bool = option(False, f"Allow more than {MAX_EPOCHS_PER_VIEW} epochs a view.")
    local_copy: ByteSize = option(
        20 << 30, "Disk for a local copy of a remote cache; 0 keeps none. Default: 20GiB."
    )


class DistillOptions(CacheFitOptions):
    temperature: Positive | None = option(None, "Softens logits. Default: 4, or 1 on dense tasks.")


class SweepOptions(CacheFitOptions):
    temperature: Annotated[tuple[Positive, ...], BeforeValidator(_split_commas)] = option(
        (), "Temperatures to try, such as 2,4,8."
    )
    seeds: Annotated[tuple[Seed, ...], BeforeValidator(_split_commas)] = option(
        (), "Seeds to average over, such as 0,1,2. Default: --seed."
    )
    mix: Names = option((), "Losses to try together, such as 'kd=0.9 ce=0.1'. Repeatable.")
    one_at_a_time: bool = option(False, "Add the losses one by one, to show what each brings.")


class DemoOptions(Options):
    seed: Seed = option(0, "Seed of the views, the order and the initial weights.")


class VerifyOptions(Options):
    weights: Text | None = option(None, "The teacher's weights, as for build-cache.")
    rows: Count = option(64, "How many rows --teacher runs again.")


class LayersOptions(Options):
    task: TaskName = option("classification", "What kind of model it is.")
    image_size: ImageSize | None = option(None, "Default: the model's own, or 32 for a built-in.")
    weights: Text | None = option(None, "Weights to load, where they decide the model's shape.")


class RunOptions(BatchOptions):
    checkpoint: Literal["last", "best"] = option("last", "Which weights of the run to use.")


class EvaluateOptions(RunOptions):
    baseline: Text | None = option(None, "A run trained on labels alone, to compare with.")
    skip_unreadable: bool = option(False, "Leave out images that cannot be decoded.")


class ExportOptions(RunOptions):
    quantize: Literal["int8"] | None = option(None, "Quantise an ONNX export.")
    from_cache: Text | None = option(None, "The cache to calibrate on. Default: the run's.")
    overwrite: bool = option(False, "Replace the file that is at --out.")


def option_key(key: str) -> str:
    key = key.strip().lower().replace("-", "_")
    return PLURALS.get(key, key)


def read_text(path: Location) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise KdcacheError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise KdcacheError(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 "
            "(in Excel: 'CSV UTF-8')."
        ) from None


def read_toml(path: Location) -> dict[str, Any]:
    hint = "Write a path with backslashes in 'single quotes'."
    try:
        values = {option_key(key): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        hint = hint if re.search(r"\\|hex", str(error)) else "Correct that line."
        raise KdcacheError(f"{path} is not valid TOML: {error}. {hint}") from None
    for key, value in values.items():
        # "data\train" is valid TOML, but it holds a tab that nobody meant.
        if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
            raise KdcacheError(f"{path}: {key} = {value!r} holds a control character. {hint}")
    return values
