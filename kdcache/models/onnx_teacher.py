"""An ONNX file as a teacher, run on the CPU by ONNX Runtime."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from kdcache.errors import KdcacheError, import_extra, reason, some
from kdcache.models.export_notes import read_notes
from kdcache.models.model import Architecture, Graph, Model
from kdcache.specs import ModelKind, Preprocessing

_FLOATS = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
}
_CHANNELS = (1, 3)


class OnnxTeacher(nn.Module):
    """Takes and gives channels-first batches of any length, whatever the file does."""

    def __init__(self, session: Any, digest: bytes, path: Path) -> None:
        super().__init__()
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _FLOATS:
            found = some([f"{x.name} as a {x.type} of shape {x.shape}" for x in inputs])
            raise KdcacheError(
                f"{path} takes {found}. Export it with one floating-point input of shape "
                "(N, C, H, W) or (N, H, W, C)."
            )
        sides = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
        self._session, self._input, self._batch = session, inputs[0], sides[0]
        self._channels_last = sides[3] in _CHANNELS and sides[1] not in _CHANNELS
        self.channels, height, width = (sides[3], *sides[1:3]) if self._channels_last else sides[1:]
        self.size = (height, width) if height and width else None
        self.output_names: list[str] = [output.name for output in session.get_outputs()]
        # In the state dict, so that a cache can tell this file from another.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        pieces = [self._run(piece) for piece in images.split(self._batch or len(images))]
        outputs = {x: torch.cat([piece[x] for piece in pieces]) for x in pieces[0]}
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        count, _, height, width = images.shape
        batch = images.detach().to("cpu", _FLOATS[self._input.type])
        batch = batch[torch.arange(self._batch or count).clamp(max=count - 1)]
        batch = batch.permute(0, 2, 3, 1) if self._channels_last else batch
        values = self._session.run(None, {self._input.name: batch.contiguous().numpy()})
        outputs = {}
        for name, value in zip(self.output_names, values, strict=True):
            is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            if not is_float or value.shape[:1] != (len(batch),):
                continue
            output = torch.from_numpy(value[:count]).to(images.device, torch.float32)
            is_map = value.ndim == 4 and abs(value.shape[1] * width / height - value.shape[2]) < 1
            outputs[name] = output.permute(0, 3, 1, 2) if is_map and self._channels_last else output
        return outputs


def load_onnx(path: Path, kind: ModelKind) -> Model:
    if not path.is_file():
        raise KdcacheError(f"There is no ONNX file at {path}. Check the path.")
    if kind == "detector":
        raise KdcacheError(
            f"{path} cannot teach a detector, because an ONNX file does not show its anchors. Give "
            "the PyTorch model or its run folder as --teacher."
        )
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    try:
        tensors = onnx.load(path).graph.initializer
        session = runtime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    except Exception as error:  # protobuf and the runtime have their own types
        raise KdcacheError(
            f"Cannot load {path} ({reason(error)}). It must be a whole ONNX file, with any "
            "external data beside it."
        ) from error
    hasher, size = xxhash.xxh3_128(path.read_bytes()), 0
    for tensor in tensors:  # the weights may lie in other files
        hasher.update(tensor.raw_data)
        size += len(tensor.raw_data)
    module = OnnxTeacher(session, hasher.digest(), path)
    model = Model(
        module,
        Architecture(name=str(path), size=module.size),
        fixed_size=module.size is not None,
        graph=Graph(
            parameters=sum(math.prod(tensor.dims) for tensor in tensors),
            bytes=max(size, path.stat().st_size),
            input_channels=module.channels if module.channels in _CHANNELS else None,
        ),
    )
    notes = read_notes(session.get_modelmeta().custom_metadata_map, path)
    if not notes or not isinstance(notes.preprocessing, Preprocessing):
        return model
    headless = not notes.classes or module.output_names == ["embedding"]
    return replace(
        model,
        preprocessing=notes.preprocessing,
        class_names=None if headless else notes.classes,
        headless=headless,
        has_head=not headless,
        trained_on=None if headless else notes.labels,
    )
