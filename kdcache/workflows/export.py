"""A run's model to ship, with its preprocessing and class names, checked against PyTorch."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack, cast

import torch

from kdcache.config import ExportOptions, InputOptions
from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, as_path, public, unknown
from kdcache.inputs.base import Prepared
from kdcache.keywords import ExportKeywords
from kdcache.models.export_notes import write_notes
from kdcache.models.hubs.saving import save_folder
from kdcache.models.loading import load_run
from kdcache.models.onnx_files import Named, OnnxModel, Outputs, write_onnx
from kdcache.models.text import building
from kdcache.models.weights import save_tensors
from kdcache.results import ExportResult
from kdcache.specs import Location, Tokenizing
from kdcache.tasks.common.base import Network, Predictor
from kdcache.training.compression import check_quantizable
from kdcache.workflows.exported import Exported
from kdcache.workflows.quantizing import quantize
from kdcache.workflows.student import Student

FORMATS = ("onnx", "safetensors", "hf")
_TOLERANCE = 1e-3  # of the largest output


@public
def export(
    run: Location,
    format: Literal["onnx", "safetensors", "hf"],
    out: Location,
    *,
    model: Any = None,
    data: Any = None,
    val: Any = None,
    **options: Unpack[ExportKeywords],
) -> ExportResult:
    """Nothing is written at `out` unless the check passes."""
    settings, target = ExportOptions.parse({**options, "device": "cpu"}), Path(as_path(out, "out"))
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if target.exists() and not (settings.overwrite and target.is_dir() == (format == "hf")):
        raise KdcacheError(
            f"{out} exists. Choose another --out, or pass --overwrite to replace an export."
        )
    student = Student(run, model, settings, is_plain=True)
    _check_format(student, format, settings)
    kind = student.task.input
    outputs = _outputs(student, student.network, student.predict)
    inputs = kind.to_named(kind.other_batch(student.example))
    with torch.no_grad():
        expected = outputs(inputs)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"model.{format}")
        result: dict[str, Any] = {"file": str(out), "format": format}
        if format == "onnx":
            result |= _write_graph(student, outputs, inputs, expected, path, settings, data, val)
        else:
            again = (
                _write_folder(student, path)
                if format == "hf"
                else _write_weights(student, path, model)
            )
            again.model.module.eval()
            network = student.task.network(again, len(student.info.classes))
            reloaded = _outputs(student, network, student.task.predictor(network))
            result["largest_difference"] = _compare(expected, reloaded, inputs)
        files = [x for x in sorted(path.rglob("*")) if x.is_file()] or [path]
        for file in files:
            write_atomically(target / file.relative_to(path), file.read_bytes())
        return cast(ExportResult, result | {"bytes": sum(file.stat().st_size for file in files)})


def _check_format(student: Student, format: str, options: ExportOptions) -> None:
    if format == "hf" and student.info.architecture.widths:
        raise KdcacheError(
            "A pruned model has widths that its library cannot build. Use --format onnx."
        )
    if format == "onnx" and not student.task.has_onnx:
        raise KdcacheError(f"A model for {student.task.name} is exported with --format hf.")
    if options.quantize:
        check_quantizable(student.task)
    for name in ("quantize", "projection"):
        if getattr(options, name) and format != "onnx":
            raise KdcacheError(f"--{name} needs --format onnx.")


def _write_graph(
    student: Student,
    outputs: Outputs,
    inputs: Named,
    expected: Named,
    path: Path,
    options: ExportOptions,
    data: Any,
    val: Any,
) -> dict[str, Any]:
    names, example = list(student.task.exported_meanings()), student.example
    origins = write_onnx(
        student.module, outputs, names, student.task.input.to_named(example), _notes(student), path
    )
    result: dict[str, Any] = {"largest_difference": _compare(expected, OnnxModel(path), inputs)}
    if options.quantize or student.int8_ranges:
        known = student.int8_ranges
        ranges = {node: known[origin] for node, origin in origins.items() if origin in known}
        result["quantization"] = quantize(student, path, ranges, options, data, val)
    return result | {"latency_ms": Exported(path, options).latency_ms()}


def _outputs(student: Student, network: Network, predict: Predictor) -> Outputs:
    named, kind = student.task.exported(network, predict), student.task.input
    return lambda inputs: named(kind.from_named(list(inputs.values())))


def _write_weights(student: Student, path: Path, code: Any) -> Prepared:
    """Returns the model as it is read back."""
    info = student.info
    notes = info.model_dump(mode="json") | dict.fromkeys(("cache", "data", "val", "teacher"))
    save_tensors(path, student.module.state_dict(), notes, _notes(student))
    return Prepared(load_run(student.folder, code=code, weights=path)[0], info.preprocessing)


def _write_folder(student: Student, path: Path) -> Prepared:
    task, tokenizing = student.task, student.info.preprocessing
    if not isinstance(tokenizing, Tokenizing):
        module = save_folder(student.model, tokenizing, student.info.labels, path)
        return Prepared(replace(student.model, module=module), tokenizing)
    building.save(student.model, tokenizing, path)
    again = task.input.teacher(task.wanted(str(path)), None, None, InputOptions(), None, tokenizing)
    if again.preprocessing.fingerprint != tokenizing.fingerprint:
        raise KdcacheError("The tokenizer does not load back as it was. Upgrade transformers.")
    return again


def _notes(student: Student) -> dict[str, str]:
    return write_notes(student.info, student.task.exported_meanings())


def _compare(expected: Named, exported: Outputs, inputs: Named) -> float:
    with torch.no_grad():
        found = exported(inputs)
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
