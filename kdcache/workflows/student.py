"""A finished run's model, ready to use."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdcache.config import RunOptions
from kdcache.errors import KdcacheError, as_path, public
from kdcache.inputs.base import Prepared
from kdcache.models.loading import load_run
from kdcache.models.placement import Placement, evaluating, laid_out, place
from kdcache.models.runs import RunInfo
from kdcache.reading import Reading
from kdcache.specs import Location
from kdcache.stream.base import Stream
from kdcache.stream.scanned import Scanned
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Predictor, Task
from kdcache.training.compression import simulation
from kdcache.training.held_out import Trained
from kdcache.training.run_folder import read_companion, read_seen


class Answering(ABC):
    """What `evaluate` and `predict` need of a run or of its export."""

    info: RunInfo
    options: RunOptions
    placement: Placement
    module: nn.Module
    predict: Predictor
    parameters: int
    file: Path  # of its weights
    layout = torch.contiguous_format

    @property
    def task(self) -> Task:
        return get_task(self.info.task)

    @property
    @abstractmethod
    def trained(self) -> Trained: ...

    @abstractmethod
    def latency_ms(self) -> float: ...

    def reading(self, given: Reading | None = None) -> Reading:
        """The run's, with whatever the user says of other data."""
        changes = {name: value for name, value in given or () if value not in (None, ())}
        return self.info.reading.model_copy(update=changes)

    def stream(self, data: Scanned) -> Stream:
        task, device, preprocessing = self.task, self.placement.device, self.info.preprocessing
        batch_size = self.options.batch_size or task.inference_batch(preprocessing, device)
        viewer = task.input.viewer(preprocessing)
        return data.stream(viewer, batch_size, device).laid_out(self.layout)


class Student(Answering):
    def __init__(
        self, run: Location, code: Any, options: RunOptions, is_plain: bool = False
    ) -> None:
        """`is_plain` keeps the memory layout and the float arithmetic that an export needs."""
        self.folder, self.options = Path(as_path(run, "The run")), options
        self.model, self.info = load_run(self.folder, options.checkpoint, code)
        self.module, self.parameters = self.model.module.eval(), self.model.parameters
        self.file = self.folder / f"{options.checkpoint}.safetensors"
        self.placement = Placement.choose(options.device)
        self.network = self.task.network(
            Prepared(self.model, self.info.preprocessing), len(self.info.classes)
        )
        self.example = self.network.layers.inputs.to(self.placement.device)
        self.int8_ranges = read_companion(self.folder, options.checkpoint, "int8")
        predict = self.task.predictor(self.network)
        if not is_plain:
            predict = self._rounded(predict) if self.int8_ranges else predict
            self.layout = place(self.module, self._call, self.example)
        self.predict = self._projected(predict) if options.projection else predict

    def _call(self, inputs: Tensor) -> Any:
        return self.task.call(self.module, inputs)

    def _rounded(self, predict: Predictor) -> Predictor:
        """As it was trained."""
        int8 = simulation(self.task, self.network).to(self.placement.device)
        int8.restore(self.int8_ranges)

        def rounded(inputs: Tensor) -> Any:
            with int8.attached(self.module):
                return predict(inputs)

        return rounded

    def _projected(self, predict: Predictor) -> Predictor:
        saved = read_companion(self.folder, self.options.checkpoint, "projection")
        if not self.task.is_open_set or not saved:
            raise KdcacheError(
                f"{self.folder} has no projection into its teacher's space. Distil with --task "
                "embedding and its default loss, --loss embedding."
            )
        weight, bias = (saved[name].to(self.placement.device) for name in ("weight", "bias"))
        return lambda inputs: F.linear(predict(inputs), weight, bias)

    @property
    def trained(self) -> Trained:
        info = self.info
        hashes, labelled = read_seen(self.folder)
        return Trained(
            info.classes,
            info.label_map,
            hashes,
            labelled,
            info.data.find(self.folder) if info.data else None,
            info.preprocessing,
        )

    def latency_ms(self) -> float:
        one = laid_out(self.example[:1], self.layout)
        with evaluating(self.module):
            return self.placement.latency_ms(lambda: self._call(one))


@public
def load_student(
    run: Location, model: Any = None, checkpoint: Literal["last", "best"] = "last"
) -> nn.Module:
    """The run's model on the CPU in eval mode, with `classes` and `preprocessing` attributes.

    `model` names the factory again, for a run that was made from one.
    """
    options = RunOptions.parse({"checkpoint": checkpoint})
    loaded, info = load_run(Path(as_path(run, "The run")), options.checkpoint, model)
    module: Any = loaded.module.eval()
    module.classes, module.preprocessing = list(info.classes), info.preprocessing
    get_task(info.task).hand_over(Prepared(loaded, info.preprocessing))
    return loaded.module
