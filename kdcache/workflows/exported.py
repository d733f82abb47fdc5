"""An ONNX export, to score and to ask like the run that it came from."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from kdcache.config import RunOptions
from kdcache.errors import KdcacheError, as_path, import_extra, reason
from kdcache.models.export_notes import read_notes
from kdcache.models.model import Architecture
from kdcache.models.onnx_files import OnnxModel
from kdcache.models.placement import Placement
from kdcache.models.runs import RunInfo
from kdcache.padding import trimmed
from kdcache.specs import Location
from kdcache.tasks import get_task
from kdcache.training.held_out import Trained
from kdcache.workflows.student import Answering, Student


def open_student(run: Location, code: Any, options: RunOptions) -> Answering:
    path = Path(as_path(run, "The run"))
    if not path.is_file():
        return Student(run, code, options)
    if code is not None or options.checkpoint != "last" or options.projection:
        raise KdcacheError(
            f"{path} is whole as it is. Drop --model, --checkpoint and --projection."
        )
    return Exported(path, options)


class Exported(Answering):
    """It runs in onnxruntime, on the CPU."""

    def __init__(self, path: Path, options: RunOptions) -> None:
        onnx = import_extra("onnx", "onnx")
        try:
            self._session, graph = OnnxModel(path), onnx.load(path, "protobuf").graph
        except KdcacheError:
            raise
        except Exception as error:  # protobuf and the runtime have their own types
            raise KdcacheError(
                f"{path} is neither a run folder nor a whole ONNX file ({reason(error)})."
            ) from error
        if not (notes := read_notes(self._session.metadata, path)):
            raise KdcacheError(
                f"{path} does not say how its input is prepared. Give a file from 'kdcache export'."
            )
        task = get_task(notes.task)
        self.info = RunInfo(
            **dict(notes) | {"labels": task.labels},
            kind=task.model_kind,
            architecture=Architecture(name=path.name),
        )
        self.file, self.options, self.placement = path, options, Placement.choose("cpu")
        self.module = nn.Identity()
        self.parameters = sum(math.prod(tensor.dims) for tensor in graph.initializer)
        self.predict = lambda inputs: task.imported(self._session(task.input.to_named(inputs)))

    @property
    def trained(self) -> Trained:
        info, unknown = self.info, np.zeros(0, np.int64)
        return Trained(info.classes, info.label_map, unknown, unknown, None, info.preprocessing)

    def latency_ms(self) -> float:
        kind = self.task.input
        one = kind.to_named(trimmed(kind.example(self.info.preprocessing))[:1])
        return self.placement.latency_ms(lambda: self._session(one))
