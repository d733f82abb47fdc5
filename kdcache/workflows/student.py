"""A finished run's model, ready to use."""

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
from kdcache.models.weights import load_tensors
from kdcache.reading import Reading
from kdcache.specs import Location
from kdcache.stream.base import Stream
from kdcache.stream.scanned import Scanned
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Predictor
from kdcache.training.held_out import Trained
from kdcache.training.run_folder import read_seen


class Student:
    def __init__(
        self, run: Location, code: Any, options: RunOptions, is_plain: bool = False
    ) -> None:
        """`is_plain` keeps the memory layout that an export needs."""
        self.folder, self.options = Path(as_path(run, "The run")), options
        self.model, self.info = load_run(self.folder, options.checkpoint, code)
        self.module, self.task = self.model.module.eval(), get_task(self.info.task)
        self.placement = Placement.choose(options.device)
        self.network = self.task.network(
            Prepared(self.model, self.info.preprocessing), len(self.info.classes)
        )
        self.example = self.network.layers.inputs.to(self.placement.device)
        self.layout = (
            torch.contiguous_format if is_plain else place(self.module, self._call, self.example)
        )
        self.predict = self._projected(self.task.predictor(self.network))

    def _call(self, inputs: Tensor) -> Any:
        return self.task.call(self.module, inputs)

    def _projected(self, predict: Predictor) -> Predictor:
        if not self.options.projection:
            return predict
        path = self.folder / f"{self.options.checkpoint}-projection.safetensors"
        if not self.task.is_open_set or not path.exists():
            raise KdcacheError(
                f"{self.folder} has no projection into its teacher's space. Distil with --task "
                "embedding and its default loss, --loss embedding."
            )
        tensors = {name: x.to(self.placement.device) for name, x in load_tensors(path)[0].items()}
        return lambda inputs: F.linear(predict(inputs), tensors["weight"], tensors["bias"])

    def reading(self, given: Reading | None = None) -> Reading:
        """The run's, with whatever the user says of other data."""
        changes = {name: value for name, value in given or () if value not in (None, ())}
        return self.info.reading.model_copy(update=changes)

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

    def stream(self, data: Scanned, batch_size: int | None = None) -> Stream:
        kind, device, preprocessing = (
            self.task.input,
            self.placement.device,
            self.info.preprocessing,
        )
        batch_size = (
            batch_size
            or self.options.batch_size
            or self.task.inference_batch(preprocessing, device)
        )
        return data.stream(kind.viewer(preprocessing), batch_size, device).laid_out(self.layout)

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
