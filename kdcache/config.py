"""Every option, once. The CLI, TOML files and Python keywords all come from these classes."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, ValidationError

from kdcache.errors import KdcacheError, unknown
from kdcache.reading import Reading
from kdcache.specs import (
    MAX_TEXT_LENGTH,
    MAX_VIEWS,
    Accepts,
    Head,
    Location,
    Precision,
    Size,
    Spec,
    option,
)

_UNLISTED = ("loss_options",)  # for TOML and Python only
DEFAULT_MEMORY = 4 << 30
MAX_EPOCHS_PER_VIEW = 20
# Repeated options are singular on the command line; lists read better in the plural.
PLURALS = {"features": "feature", "losses": "loss"}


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
    halves = value if isinstance(value, list | tuple) and len(value) == 2 else ((), ())
    halves = [_as_list(half) for half in halves]
    if {len(half) for half in halves} not in ({1}, {3}):
        raise ValueError("give imagenet, none or MEAN/STD, such as 0.5/0.25 or R,G,B/R,G,B")
    return halves


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_commas(value: Any) -> Any:
    return [part for item in _as_list(value) for part in str(item).split(",")]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Bytes = Annotated[ByteSize, Accepts("int | str")]
File = Annotated[str, BeforeValidator(_path_as_text), Accepts("Location")]
Files = Annotated[
    tuple[File, ...], BeforeValidator(_as_list), Accepts("Location | Sequence[Location]")
]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list), Accepts("str | Sequence[str]")]
ImageSize = Annotated[Size, BeforeValidator(_parse_size), Accepts("int | str | tuple[int, int]")]
Normalize = Annotated[
    tuple[tuple[float, ...], tuple[Positive, ...]],
    BeforeValidator(_parse_normalize),
    Accepts("str | tuple[Sequence[float], Sequence[float]]"),
]
Losses = Annotated[
    tuple[Any, ...], BeforeValidator(_as_list), Accepts("LossArgument | Sequence[LossArgument]")
]
Optimizer = Literal["adamw", "muon", "sgd"]
Schedule = Literal["cosine", "constant"]
_AUGMENT = "PRESET[,OPERATION[=VALUE]]... Default: the data set's own preset, or crop."


class Options(Spec):
    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate keywords. `config` names a TOML file, whose values the others override."""
        given = by_option((key, value) for key, value in options.items() if value is not None)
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

    @classmethod
    def public_fields(cls) -> list[str]:
        return [
            name
            for name, field in cls.model_fields.items()
            if field.description or name in _UNLISTED
        ]

    @property
    def chosen(self) -> dict[str, Any]:
        """Those that the user set."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def over(self, stored: Mapping[str, Any]) -> Self:
        """These options, with each that was left out taken from `stored`."""
        known = {name: value for name, value in stored.items() if name in type(self).model_fields}
        return self.parse(known | self.chosen)


class DeviceOptions(Options):
    device: Annotated[
        str | None, BeforeValidator(lambda value: value and str(value)), Accepts("str | Device")
    ] = option(None, "cpu, cuda, cuda:N or mps. Default: the fastest present.")


class BatchOptions(DeviceOptions):
    batch_size: Count | None = option(None, "Samples in a batch, in each process.")
    memory: Bytes = option(
        DEFAULT_MEMORY, "Budget for decoded samples and cached rows. Default: 4GiB.", ge=1 << 16
    )


class DataOptions(Options, Reading):
    skip_unreadable: bool = option(False, "Leave out samples that cannot be decoded.")

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})


class InputOptions(Options):
    image_size: ImageSize | None = option(None, "The model's input size: N or HEIGHTxWIDTH.")
    normalize: Normalize | None = option(None, "The model's input scale: imagenet, none, MEAN/STD.")
    max_length: int | None = option(
        None,
        "The most tokens in a text. Default: the model's own, up to 512.",
        ge=8,
        le=MAX_TEXT_LENGTH,
    )


class TeacherOptions(InputOptions):
    """What each teacher of an ensemble may have for itself."""

    weights: Files = option((), "The teacher's weights, as a file. Give one for each teacher.")
    teacher_classes: File | None = option(None, "File of the teacher's class names, one a line.")
    teacher_output: str | None = option(None, "Which output holds the logits, such as output.1.")
    teacher_gives: Literal["logits", "probabilities"] | None = option(
        None, "What that output is. Default: found from its values."
    )
    embedding_layer: str | None = option(None, "The layer that is the teacher's embedding.")


class JobOptions(BatchOptions, DataOptions, InputOptions):
    task: str | None = option(None, "Default: the cache's task, or the first of these.")
    seed: Seed = option(0, "Seed of the views, the order and the initial weights.")
    precision: Precision = option(
        "auto", "auto is 16 bits on CUDA, and on a CPU where a trial shows that they pay."
    )


class BuildOptions(JobOptions, TeacherOptions):
    views: int | None = option(
        None, "Views of each sample. Default: 4 to 17, more for fewer samples.", ge=1, le=MAX_VIEWS
    )
    augment: str | None = option(None, _AUGMENT)
    feature: Names = option((), "Also cache LAYER[:map|attention|pooled|distribution]. Repeatable.")
    logits: str | None = option(
        None,
        "fp32, fp16 (default), int8, topK such as top32, or none. For language models: "
        "sampleK (default: sample52) or topK.",
    )
    feature_encoding: Literal["fp32", "fp16", "int8"] | None = option(
        None, "Default: int8 for maps, fp16 for the other forms."
    )
    recipe: str | None = option(None, "Cache the layers that this recipe needs.")
    head: Head | None = option(
        None,
        "Whose logits to store: the teacher's (default), those of a linear head fitted to your "
        "labels, the teacher's for your classes only, or those that the class names give.",
    )
    prompt: str | None = option(None, "For a zero-shot head. Default: 'a photo of a {}.'")
    ignore_labels: bool = option(False, "Treat the samples as unlabelled.")
    allow_low_accuracy: bool = option(False, "Go on although the teacher scores near chance.")
    embed_images: bool = option(
        False,
        "Store the images too, so that the cache is enough alone. Default: only copies of photos "
        "that do not fit in --memory, for speed.",
    )
    max_bytes: Bytes | None = option(None, "Stop early if the cache will pass this size.")
    dry_run: bool = option(False, "Time a few batches, print the plan, and write nothing.")


class FitOptions(JobOptions):
    epochs: Count | None = option(
        None, "Default: 20 to 100, or 3 to 10 for text; more for less data."
    )
    lr: Positive | None = option(None, "Peak learning rate. Default: found in short races.")
    optimizer: Optimizer | None = option(
        None, "SGD has Nesterov momentum 0.9. Default: muon where it is cheap, else adamw."
    )
    weight_decay: float | None = option(None, "Default: by the rate and the run's length.", ge=0)
    schedule: Schedule = option("cosine", "The rate after warm-up.")
    warmup: float = option(0.15, "Share of the run that warms the rate up.", ge=0, lt=1)
    accumulate: Count = option(1, "Batches in one optimiser step.")
    clip: Positive | None = option(None, "Largest gradient norm. Default: no clipping.")
    label_smoothing: float = option(0.0, "For the loss on labels.", ge=0, lt=1)
    balance: bool = option(False, "Train as if every class were equally common.")
    pretrained: bool = option(False, "Start from the model's published weights.")
    weights: File | None = option(None, "Start from the weights in this file.")
    student_layers: Count | None = option(None, "Keep this many layers of a pretrained text model.")
    compile: bool = option(False, "Train through torch.compile, which takes minutes to start.")
    freeze: Names = option((), "A layer to leave as it is, BatchNorm statistics too. Repeatable.")
    fraction: float = option(1.0, "Train on this share of the samples.", gt=0, le=1)
    holdout: bool = option(False, "Validate on a fixed tenth of the samples, not trained on.")
    tensorboard: bool = option(False, "Also log to RUN/tensorboard.")
    overwrite: bool = option(False, "Replace the run that is in --out.")


class TrainOptions(FitOptions):
    augment: str | None = option(None, _AUGMENT)


class CacheFitOptions(FitOptions):
    recipe: str | None = option(None, "A named mix of losses. Default: the cache's own.")
    loss: Losses = option(
        (), "NAME[@STUDENT_LAYER:TEACHER_LAYER][=WEIGHT]. Repeatable; replaces the recipe."
    )
    loss_options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    raw_features: bool = option(False, "Compare with features as they are, not standardised.")
    jitter: bool = option(False, "Shift each cached view a little. This is not exact replay.")
    quantize: Literal["int8"] | None = option(None, "Train for an export in this type.")
    prune: float | None = option(
        None, "Remove this share of a trained student's parameters first.", gt=0, lt=1
    )
    allow_few_views: bool = option(False, f"Allow more than {MAX_EPOCHS_PER_VIEW} epochs a view.")
    local_copy: Bytes = option(
        20 << 30, "Disk for a local copy of a remote cache; 0 keeps none. Default: 20GiB."
    )


class DistillOptions(CacheFitOptions):
    temperature: Positive | None = option(None, "Softens logits. Default: the task's own.")


class SweepOptions(CacheFitOptions):
    temperature: Annotated[
        tuple[Positive, ...],
        BeforeValidator(_split_commas),
        Accepts("float | str | Sequence[float]"),
    ] = option((), "Temperatures to try, such as 2,4,8.")
    seeds: Annotated[
        tuple[Seed, ...], BeforeValidator(_split_commas), Accepts("int | str | Sequence[int]")
    ] = option((), "Seeds to average over, such as 0,1,2. Default: --seed.")
    mix: Names = option((), "Losses to try together, such as 'kd=0.9 ce=0.1'. Repeatable.")
    one_at_a_time: bool = option(False, "Add the losses one by one, to show what each brings.")


class DemoOptions(DeviceOptions):
    seed: Seed = option(0, "Seed of the views, the order and the initial weights.")


class VerifyOptions(DeviceOptions):
    weights: Files = option((), "The teacher's weights. Default: those of the build.")
    rows: Count = option(64, "How many rows --teacher runs again.")


class LayersOptions(DeviceOptions, InputOptions):
    task: str | None = option(None, "What kind of model it is.")
    weights: File | None = option(None, "Weights to load, where they decide the model's shape.")


class RunOptions(BatchOptions):
    checkpoint: Literal["last", "best"] = option("last", "Which weights of the run to use.")
    projection: bool = option(False, "Give embeddings in the teacher's space.")


class EvaluateOptions(RunOptions, DataOptions):
    baseline: File | None = option(None, "A run trained on labels alone, to compare with.")


class PredictOptions(RunOptions):
    threshold: float = option(0.5, "The least score that is named or drawn.", ge=0, le=1)
    overwrite: bool = option(False, "Replace pictures that are already in --out.")


class ExportOptions(RunOptions):
    quantize: Literal["int8"] | None = option(
        None, "Quantise an ONNX export. Default: as the run was trained."
    )
    margin: float = option(1.0, "The most points that --quantize may lose. Default: 1.", ge=0)
    from_cache: File | None = option(None, "The cache to calibrate on. Default: the run's.")
    overwrite: bool = option(False, "Replace what is at --out.")


def by_option(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keys in their one spelling. Two spellings of one option would hide one of the values."""
    values: dict[str, Any] = {}
    for spelled, value in pairs:
        key = spelled.strip().lower().replace("-", "_")
        if (key := PLURALS.get(key, key)) in values:
            raise KdcacheError(f"The option {key} is given twice, once as {spelled}. Keep one.")
        values[key] = value
    return values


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
        values = by_option(tomllib.loads(read_text(path)).items())
    except tomllib.TOMLDecodeError as error:
        hint = hint if re.search(r"\\|hex", str(error)) else "Correct that line."
        raise KdcacheError(f"{path} is not valid TOML: {error}. {hint}") from None
    for key, value in values.items():
        # "data\train" is valid TOML, but it holds a tab that nobody meant.
        if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
            raise KdcacheError(f"{path}: {key} = {value!r} holds a control character. {hint}")
    return values
