"""A run's model as one file, with its preprocessing and class names, checked against PyTorch."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Unpack, cast

import torch
from torch import Tensor

from kdcache.config import ExportOptions
from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, as_path, public, unknown
from kdcache.inputs.base import Prepared
from kdcache.inputs.batch import Batch
from kdcache.inputs.scan import scan
from kdcache.keywords import ExportKeywords
from kdcache.models.loading import load_run
from kdcache.models.onnx_files import OnnxModel, Outputs, quantize_onnx, write_onnx
from kdcache.models.weights import save_tensors
from kdcache.results import ExportResult
from kdcache.specs import Location
from kdcache.stream.base import Labels, Stream
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.stream.scanned import Scanned
from kdcache.training import held_out
from kdcache.workflows.student import Student

FORMATS = ("onnx", "safetensors")
_TOLERANCE = 1e-3  # of the largest output
_BATCH, _CALIBRATION_BATCHES, _SCORED_BATCHES = 16, 32, 256


@public
def export(
    run: Location,
    format: Literal["onnx", "safetensors"],
    out: Location,
    *,
    model: Any = None,
    data: Any = None,
    val: Any = None,
    **options: Unpack[ExportKeywords],
) -> ExportResult:
    """Nothing is written at `out` unless the check passes."""
    settings = ExportOptions.parse({**options, "device": "cpu"})
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if Path(as_path(out, "out")).exists() and not settings.overwrite:
        raise KdcacheError(f"{out} exists. Choose another --out, or pass --overwrite.")
    student = Student(run, model, settings, is_plain=True)
    task, info = student.task, student.info
    if settings.quantize and (format != "onnx" or task.scored == "predictor"):
        raise KdcacheError("--quantize needs --format onnx, and a model that is not a detector.")
    if settings.projection and format != "onnx":
        raise KdcacheError(
            "--projection needs --format onnx. The run's folder has it as safetensors."
        )
    outputs = task.exported(student.network, student.predict)
    # Another batch size than the one traced, to show that the batch axis is free.
    images = torch.randn(3, *student.example.shape[1:], generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = outputs(images)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"model.{format}")
        result: dict[str, Any] = {"file": str(out), "format": format}
        if format == "safetensors":
            places = dict.fromkeys(("cache", "data", "val", "teacher"))
            save_tensors(
                path,
                student.module.state_dict(),
                info.model_dump(mode="json") | places,
                _metadata(student),
            )
            restored = load_run(student.folder, code=model, weights=path)[0]
            restored.module.eval()
            network = task.network(Prepared(restored, info.preprocessing), len(info.classes))
            exported: Outputs = task.exported(network, task.predictor(network))
            result["largest_difference"] = _compare(expected, exported, images)
        else:
            write_onnx(student.module, outputs, student.example, _metadata(student), path)
            session = OnnxModel(path)
            result["largest_difference"] = _compare(expected, session, images)
            if settings.quantize:
                views = _training_views(student, settings, data)
                quantize_onnx(path, (b.images for b in _first(views, _CALIBRATION_BATCHES)))
                result["quantization"] = _cost(student, session, OnnxModel(path), views, val)
                session = OnnxModel(path)
            result["latency_ms"] = student.placement.latency_ms(lambda: session(images[:1]))
        write_atomically(Path(out), path.read_bytes())
    return cast(ExportResult, result | {"bytes": Path(out).stat().st_size})


def _metadata(student: Student) -> dict[str, str]:
    info = student.info
    return {
        "task": info.task,
        "labels": info.labels,
        "classes": json.dumps(info.classes),
        "preprocessing": info.preprocessing.model_dump_json(),
    }


def _compare(expected: dict[str, Tensor], exported: Outputs, images: Tensor) -> float:
    with torch.no_grad():
        found = exported(images)
    differences = [
        ((found[name] - values).abs().max() / values.abs().max().clamp(min=1)).item()
        for name, values in expected.items()
    ]
    if not all(difference <= _TOLERANCE for difference in differences):
        raise KdcacheError(
            f"The exported model differs from the PyTorch one by {max(differences):.1%}, so it was "
            "not written. Check that the model's forward pass does not branch on its data."
        )
    return max(differences)


def _training_views(student: Student, options: ExportOptions, data: Any) -> Stream:
    info, kind = student.info, student.task.input
    if location := options.from_cache or (info.cache and info.cache.find(student.folder)):
        return ReplayStream.of(
            Cache.open(location, data), [], _BATCH, 0, preprocessing=info.preprocessing
        )
    if data is None:
        raise KdcacheError("This run has no cache to calibrate on. Give --from-cache or --data.")
    samples = scan(source := kind.open(data, info.labels, info.reading))
    labels = Labels.of(info.labels, samples.labels * 0 - 1, None, (), len(info.classes))
    viewer = kind.viewer(info.preprocessing)
    return Scanned(source, samples, labels).stream(viewer, _BATCH, student.placement.device, seed=0)


def _first(stream: Stream, count: int | None, epoch: int = 0) -> Iterator[Batch]:
    with closing(stream.batches(epoch)) as batches:
        yield from islice(batches, count)


def _cost(
    student: Student, exact: OnnxModel, quantized: OnnxModel, views: Stream, val: Any
) -> dict[str, Any]:
    task, classes = student.task, student.info.classes
    batches, measured_on = _first(views, _SCORED_BATCHES, epoch=1), "training views"
    if source := held_out.named_source(
        val, student.info.val, student.folder, task, student.info.reading
    ):
        scanned = held_out.for_scoring(source, task, student.trained, False)
        batches, measured_on = _first(student.stream(scanned), None), str(source)
    observed: tuple[list[Any], list[Any]] = ([], [])
    agreements = []
    for batch in batches:
        predictions = [next(iter(m(batch.images).values())) for m in (exact, quantized)]
        agreements.append((predictions[0].argmax(1) == predictions[1].argmax(1)).float().mean())
        for observations, prediction in zip(observed, predictions, strict=True):
            observations.append(task.observe(prediction, batch))
    before, after = (task.score(o, classes).get(task.metric) if o else None for o in observed)
    cost = {"metric": task.metric, "float": before, "int8": after, "measured_on": measured_on}
    if before is None:  # no labels, so compare with the float model's own answers
        cost |= {
            "metric": "agreement",
            "float": 100.0,
            "int8": 100 * torch.stack(agreements).mean().item(),
        }
    return cost
