"""What a cache means: resolved once, stored in its manifest, and changed only by the user."""

from typing import Any, Literal

from pydantic import Field

from kdcache.reading import LabelKind, Reading
from kdcache.specs import AnyPreprocessing, Head, Place, Precision, Spec, Speedup, TextViews, Views

NamesFrom = Literal["teacher", "file", "data"]


class LogitsSpec(Spec):
    """How a teacher's output becomes logits."""

    # Format 1 took the first output for logits without a check, so these two are None there.
    output: str | None
    gives: Literal["logits", "probabilities"] | None
    names: tuple[str, ...] | None  # of the teacher's classes, in its own order
    names_from: NamesFrom | None
    order: tuple[int, ...] | None = None  # the teacher's class for each stored logit


class TeacherSpec(Spec):
    name: str
    weights: str  # a digest
    response: tuple[float, ...]  # outputs for a fixed input: they change when the code does
    parameters: int
    bytes: int
    latency_ms: float
    anchors: str | None = None  # what a student must share for its logits to line up
    weights_file: Place | None = None
    asked_classes: int | None = None  # what its factory was given
    preprocessing: AnyPreprocessing
    embedding: str | None = None  # the layer that stands for a whole sample
    probed: str | None = None  # the array that a fitted head reads
    logits: LogitsSpec | None = None


class CacheSpec(Spec):
    task: str
    input: str
    labels: LabelKind
    teachers: tuple[TeacherSpec, ...] = Field(min_length=1)
    views: Views | TextViews
    reading: Reading
    classes: tuple[str, ...]  # the name of each logit
    label_map: tuple[int, ...]  # for each class of the data, its logit; -1 for one to ignore
    val: Place | None = None  # the validation data, if the user named it
    speedups: tuple[Speedup, ...] = ()  # how the teachers run on a CPU
    # The options of the same names.
    seed: int
    head: Head
    prompt: str | None = None
    recipe: str | None = None
    logits: str | None = None
    feature_encoding: Literal["fp32", "fp16", "int8"] | None = None
    precision: Precision = "auto"
    max_bytes: int | None = None
    ignore_labels: bool | None = False  # None where format 1 left it open
    skip_unreadable: bool = False
    allow_low_accuracy: bool = False
    embed_images: bool = False

    @property
    def preprocessing(self) -> AnyPreprocessing:
        """That of the first teacher, whose inputs a reader gets by default."""
        return self.teachers[0].preprocessing

    @property
    def has_fitted_head(self) -> bool:
        """Whether the logits are made from stored features, after the teacher has run."""
        return self.head in FITTED_HEADS

    @property
    def as_options(self) -> dict[str, Any]:
        """What a later build takes for the options that it leaves out."""
        kept = {name: getattr(self, name) for name in KEPT_OPTIONS}
        return kept | dict(self.reading) | {"task": self.task, "augment": self.views.augment}


FITTED_HEADS = ("probe", "zero-shot")
KEPT_OPTIONS = tuple(CacheSpec.model_fields)[tuple(CacheSpec.model_fields).index("seed") :]
