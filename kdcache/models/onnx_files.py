"""Writing, quantising and running ONNX files."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, import_extra, reason

INPUT = "images"
Outputs = Callable[[Tensor], dict[str, Tensor]]


class _Exported(nn.Module):
    def __init__(self, model: nn.Module, outputs: Outputs) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(images).values())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser log advice that is meant for their own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def write_onnx(
    model: nn.Module, outputs: Outputs, example: Tensor, metadata: Mapping[str, str], path: Path
) -> None:
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxscript", "onnx")
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                _Exported(model, outputs).eval(),
                (example,),
                input_names=[INPUT],
                output_names=list(outputs(example)),
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # the exporter has many error types
        raise KdcacheError(
            f"The model cannot be exported to ONNX ({reason(error.__cause__ or error)}). Use "
            "--format safetensors."
        ) from error
    assert program
    proto = program.model_proto
    # The exporter notes each node's source line, which holds the paths of this machine.
    for item in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        item.ClearField("metadata_props")
    onnx.helper.set_model_props(proto, dict(metadata))
    onnx.save(proto, path)


def quantize_onnx(path: Path, calibration: Iterator[Tensor]) -> None:
    """Replace the file with one whose weights and activations are 8-bit."""
    quantization = import_extra("onnxruntime.quantization", "onnx")

    class Reader:
        def get_next(self) -> dict[str, Any] | None:
            images = next(calibration, None)
            return None if images is None else {INPUT: images.contiguous().numpy()}

    with _quietly():
        quantization.quantize_static(
            path,
            path,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            reduce_range=True,  # full 8-bit weights overflow on x86 processors without VNNI
        )


class OnnxModel:
    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        self._session = runtime.InferenceSession(
            path.read_bytes(), settings, ["CPUExecutionProvider"]
        )

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        names = [output.name for output in self._session.get_outputs()]
        values = self._session.run(names, {INPUT: images.contiguous().numpy()})
        return dict(zip(names, map(torch.from_numpy, values), strict=True))
