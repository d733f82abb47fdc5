"""Writing and running ONNX files."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, import_extra, reason

Named = dict[str, Tensor]
Outputs = Callable[[Named], Named]
_SCOPES = "pkg.torch.onnx.name_scopes"


class _Exported(nn.Module):
    def __init__(self, model: nn.Module, outputs: Outputs) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, inputs: Named) -> tuple[Tensor, ...]:
        return tuple(self.outputs(inputs).values())


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser log advice that is meant for their own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _free_axes(values: Tensor) -> dict[int, str]:
    return {0: "batch"} if values.is_floating_point() else {0: "batch", 1: "length"}


def as_arrays(inputs: Named) -> dict[str, Any]:
    return {name: values.contiguous().numpy() for name, values in inputs.items()}


def write_onnx(
    model: nn.Module,
    outputs: Outputs,
    names: Sequence[str],
    example: Named,
    metadata: Mapping[str, str],
    path: Path,
) -> dict[str, str]:
    """`names` are those of the outputs. Returns the path of the module that each node came from."""
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxscript", "onnx")
    try:
        with quietly(), torch.no_grad():
            program = torch.onnx.export(
                _Exported(model, outputs).eval(),
                (example, {}),  # a last dictionary would be taken for keywords
                input_names=list(example),
                output_names=[f"output {name}" for name in names],
                dynamic_shapes=({name: _free_axes(x) for name, x in example.items()},),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # the exporter has many error types
        raise KdcacheError(
            f"The model cannot be exported to ONNX ({reason(error.__cause__ or error)}). Use "
            "--format safetensors."
        ) from error
    assert program
    # The exporter names values after their operations, and one of those is called "embedding".
    for value in (value for node in program.model.graph for value in node.outputs):
        if value.name in names:
            value.name = f"{value.name} value"
    for value, name in zip(program.model.graph.outputs, names, strict=True):
        value.name = name
    origins = {str(node.name): _origin(node) for node in program.model.graph}
    proto = program.model_proto
    # The exporter notes each node's source line, which holds the paths of this machine.
    for item in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        item.ClearField("metadata_props")
    onnx.helper.set_model_props(proto, dict(metadata))
    onnx.save(proto, path)
    return origins


def _origin(node: Any) -> str:
    """A layer that took in its BatchNorm has that one's scope, and keeps its own weights' name."""
    weights = str(node.inputs[1].name) if node.op_type in ("Conv", "Gemm") else ""
    scopes = re.findall(r"'(model\.[^']*)'", node.metadata_props.get(_SCOPES, ""))
    path = weights if weights.endswith(".weight") else "".join(scopes[-1:])
    return path.removeprefix("model.").removesuffix(".weight")


class OnnxModel:
    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        self._session = runtime.InferenceSession(
            path.read_bytes(), settings, ["CPUExecutionProvider"]
        )
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, inputs: Named) -> Named:
        names = [output.name for output in self._session.get_outputs()]
        values = self._session.run(names, as_arrays(inputs))
        return dict(zip(names, map(torch.from_numpy, values), strict=True))
