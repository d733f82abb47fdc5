"""What the Python calls return, and `--json` prints. Scores are in percent unless they say."""

from typing import Any, NotRequired, TypedDict


class TaskScores(TypedDict, total=False):
    """Each task gives its own few of these."""

    top1: float
    top5: float
    balanced_accuracy: float
    calibration_error: float
    map: float
    map50: float
    f1: float
    mae: float  # in the labels' units, as is rmse
    rmse: float
    miou: float
    pixel_accuracy: float
    recall_at_1: float
    recall_at_5: float
    recall_at_10: float
    verification: float


class ArraySummary(TypedDict):
    shape: list[int]
    encoding: str
    rows: int
    done: float
    bytes: int
    bytes_per_row: float
    compression: float
    relative_error: NotRequired[float]
    kl_at_t1: NotRequired[float]
    kl_at_t4: NotRequired[float]


class CacheSummary(TypedDict):
    cache: str
    task: str
    samples: int
    views: int
    complete: bool
    bytes: int
    classes: int
    augment: str
    teacher: dict[str, Any]
    preprocessing: dict[str, Any]
    data: dict[str, Any]
    arrays: dict[str, ArraySummary]


class BuildResult(CacheSummary):
    rows_computed: int
    rows_per_second: float
    seconds: float


class Forecast(TypedDict):
    """What a dry run gives."""

    dry_run: bool
    samples: int
    views: int
    classes: int
    complete: bool
    rows_computed: int
    rows_to_compute: int
    bytes: int
    bytes_to_write: int
    arrays: dict[str, dict[str, int]]
    seconds: float
    free_bytes: int | None
    pays_from_epoch: int


class Verification(TypedDict):
    cache: str
    ok: bool
    images_checked: int
    rows_rerun: NotRequired[int]
    largest_difference: NotRequired[float]


class Epoch(TaskScores):
    epoch: int
    seconds: float
    samples: int
    loss: float
    terms: dict[str, float]


class FitResult(TaskScores):
    run: str
    task: str
    metric: str
    parameters: int
    losses: list[str]
    lr: float
    optimizer: str
    races: list[dict[str, Any]]
    epochs: list[Epoch]


class Evaluation(TaskScores):
    run: str
    task: str
    metric: str
    samples: int
    left_out: int  # samples that the run was also trained on
    by_class: NotRequired[list[dict[str, Any]]]
    by_value: NotRequired[list[dict[str, Any]]]
    agreement: NotRequired[float]
    parameters: int
    bytes: int
    latency_ms: float
    teacher: NotRequired[dict[str, Any]]
    baseline: NotRequired[dict[str, Any]]
    notes: list[str]


class Predictions(TypedDict):
    predictions: list[dict[str, Any]]


class Ranked(TypedDict):
    rank: int
    student: str
    losses: str
    temperature: float | None
    score: float
    spread: float | None
    gain: float | None
    parameters: int
    latency_ms: float
    best_for_size: bool  # no student of its size or less scores as well
    best_for_latency: bool
    runs: list[str]


class SweepResult(TypedDict):
    metric: str
    ranked_on: str
    ranking: list[Ranked]
    csv: str
    notes: list[str]


class ExportResult(TypedDict):
    file: str
    format: str
    bytes: int
    largest_difference: float
    latency_ms: NotRequired[float]
    quantization: NotRequired[dict[str, Any]]


class LayerList(TypedDict):
    model: str
    input: list[int]
    parameters: int
    layers: list[dict[str, Any]]


class DemoResult(TypedDict):
    cache: CacheSummary
    runs: list[dict[str, Any]]
    notes: list[str]
