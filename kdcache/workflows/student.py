"""A finished run's model, ready to use."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.config import Location, RunOptions
from kdcache.inputs.image.sources.folder import ImageList, find_images
from kdcache.inputs.scan import scan
from kdcache.models.loading import load_run
from kdcache.models.placement import Placement, evaluating, laid_out, place
from kdcache.stream.fresh import FreshStream
from kdcache.tasks import TASKS
from kdcache.workflows.inputs import Images, inference_batch_size


class Student:
    def __init__(self, run: Location, code: Any, options: RunOptions) -> None:
        self.folder, self.options = Path(run), options
        self.model, self.info = load_run(self.folder, options.checkpoint, code)
        self.module, self.task = self.model.module.eval(), TASKS[self.info.task]
        self.placement = Placement.choose(options.device)
        self.layers = layers = self.task.trace(
            self.module, self.info.preprocessing, self.model.name
        )
        self.example = layers.images.to(self.placement.device)
        self.layout = place(self.module, self._call, self.example)
        self.predict = self.task.predictor(self.module, layers, bool(self.info.classes))

    def _call(self, images: Tensor) -> Any:
        return self.task.call(self.module, images)

    def stream(self, images: Images) -> FreshStream:
        device, preprocessing = self.placement.device, self.info.preprocessing
        batch_size = inference_batch_size(self.options, preprocessing.size, device)
        return images.stream(
            preprocessing, 0, batch_size=batch_size, device=device, layout=self.layout
        )

    def latency_ms(self) -> float:
        one = laid_out(self.example[:1].contiguous(memory_format=self.layout), self.layout)
        with evaluating(self.module):
            return self.placement.latency_ms(lambda: self._call(one))


def load_student(run: Location, model: Any = None, checkpoint: str = "last") -> nn.Module:
    """The run's model on the CPU in eval mode, with `classes` and `preprocessing` attributes.

    `model` names the factory again, for a run that was made from one.
    """
    options = RunOptions.parse({"checkpoint": checkpoint})
    loaded, info = load_run(Path(run), options.checkpoint, model)
    module: Any = loaded.module.eval()
    module.classes, module.preprocessing = list(info.classes), info.preprocessing
    if info.task == "detection":  # a detector resizes and normalises for itself
        module.transform.fixed_size = info.preprocessing.size[::-1]
        module.transform.image_mean = list(info.preprocessing.mean)
        module.transform.image_std = list(info.preprocessing.std)
    return loaded.module


def predict(
    run: Location, images: Location | Sequence[Location], *, model: Any = None, **options: Any
) -> dict[str, Any]:
    """The run's prediction for each image file. A folder stands for the images in it."""
    student = Student(run, model, RunOptions.parse(options))
    paths: list[str] = []
    for path in map(Path, [images] if isinstance(images, str | os.PathLike) else images):
        paths += [str(path / name) for name in find_images(path)] if path.is_dir() else [str(path)]
    source = ImageList(paths)
    samples = scan(source)
    described = []
    with torch.no_grad():
        for batch in student.stream(Images(source, samples, [])).batches(0):
            described += student.task.describe(student.predict(batch.images), student.info.classes)
    for row, size in zip(described, samples.sizes, strict=True):
        across, down = (size / student.info.preprocessing.size)[::-1].tolist()
        for found in row.get("objects", ()):  # from the model's input back to the image's pixels
            found["box"] = [v * s for v, s in zip(found["box"], (across, down) * 2, strict=True)]
    return {"predictions": [{"image": p} | row for p, row in zip(paths, described, strict=True)]}
