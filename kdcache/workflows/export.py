"""A run's model as one file, with its preprocessing and class names, checked against PyTorch."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kdcache.config import ExportOptions, Location
from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, unknown
from kdcache.inputs.image.sources.opening import open_held_out, open_source
from kdcache.inputs.scan import scan
from kdcache.models.loading import load_run
from kdcache.models.onnx_files import OnnxModel, Outputs, quantize_onnx, write_onnx
from kdcache.models.placement import move
from kdcache.models.weights import save_tensors
from kdcache.stream.base import Stream
from kdcache.stream.batch import Batch
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.training.run_folder import CONFIG
from kdcache.workflows.inputs import Images, validation_images
from kdcache.workflows.student import Student

FORMATS = ("onnx", "safetensors")
_TOLERANCE = 1e-3  # of the largest output
_BATCH, _CALIBRATION_BATCHES, _SCORED_BATCHES = 16, 32, 256


def export(
    run: Location,
    format: str,
    out: Location,
    *,
    model: Any = None,
    data: Any = None,
    val: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Nothing is written at `out` unless the check passes."""
    settings = ExportOptions.parse(options | {"device": "cpu"})
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if Path(out).exists() and not settings.overwrite:
        raise KdcacheError(f"{out} exists. Choose another --out, or pass --overwrite.")
    student = Student(run, model, settings)
    if settings.quantize and (format != "onnx" or student.task.name == "detection"):
        raise KdcacheError("--quantize needs --format onnx, and a model that is not a detector.")
    move(student.module, student.placement.device, torch.contiguous_format)
    student.layout = torch.contiguous_format
    outputs = student.task.exported(student.module, student.layers, bool(student.info.classes))
    # Another batch size than the one traced, to show that the batch axis is free.
    images = torch.randn(3, *student.example.shape[1:], generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = outputs(images)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"model.{format}")
        result: dict[str, Any] = {"file": str(out), "format": format}
        if format == "safetensors":
            notes = student.info.model_dump(mode="json") | {"cache": None, "teacher": None}
            save_tensors(path, student.module.state_dict(), notes, _metadata(student))
            restored = load_run(student.folder, code=model, weights=path)[0].module.eval()
            layers = student.task.trace(restored, student.info.preprocessing, student.model.name)
            exported: Outputs = student.task.exported(restored, layers, bool(student.info.classes))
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
    return result | {"bytes": Path(out).stat().st_size}


def _metadata(student: Student) -> dict[str, str]:
    info = student.info
    return {
        "task": info.task,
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
    info = student.info
    if location := options.from_cache or info.cache:
        settings = {"preprocessing": info.preprocessing, "batch_size": _BATCH, "seed": 0}
        return ReplayStream.of(Cache.open(location, data), names=[], **settings)
    if data is None:
        raise KdcacheError("This run has no cache to calibrate on. Give --from-cache or --data.")
    source = open_source(data, student.task.labels)
    images = (
        validation_images(source, student.task, info.classes, False)
        if source.listing.classes
        else Images(source, scan(source), [])
    )
    return images.stream(
        info.preprocessing, 0, batch_size=_BATCH, device=student.placement.device, seed=0
    )


def _first(stream: Stream, count: int | None, epoch: int = 0) -> Iterator[Batch]:
    with closing(stream.batches(epoch)) as batches:
        yield from islice(batches, count)


def _cost(
    student: Student, exact: OnnxModel, quantized: OnnxModel, views: Stream, val: Any
) -> dict[str, Any]:
    task, classes = student.task, student.info.classes
    if val is None and (own := json.loads((student.folder / CONFIG).read_bytes()).get("val")):
        try:
            val = open_source(own, task.labels, run_code=False)
        except KdcacheError:  # it has moved, or came from code; the result says what was used
            val = None
    batches, measured_on = _first(views, _SCORED_BATCHES, epoch=1), "training views"
    if val is not None:
        images = validation_images(open_held_out(val, task.labels), task, classes, False)
        batches, measured_on = _first(student.stream(images), None), str(images.source)
    observed: tuple[list[Any], list[Any]] = ([], [])
    agreements = []
    for batch in batches:
        predictions = [next(iter(m(batch.images).values())) for m in (exact, quantized)]
        agreements.append((predictions[0].argmax(1) == predictions[1].argmax(1)).float().mean())
        if task.name != "segmentation" or batch.masks is not None:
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
