"""Images, as a kind of input."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kdcache.inputs.base import Input, Viewer
from kdcache.inputs.image import jpeg, pictures
from kdcache.inputs.image import preprocessing as choosing
from kdcache.inputs.image.sources.files import find_images
from kdcache.inputs.image.sources.folder import ImageList
from kdcache.inputs.image.sources.opening import open_held_out, open_source
from kdcache.inputs.image.viewer import ImageViewer
from kdcache.inputs.image.views.augment import parse_augment
from kdcache.inputs.image.views.draw import choose_canvas, plain_canvas
from kdcache.inputs.image.views.render import RENDERER_VERSION
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Source
from kdcache.models.placement import has_fast_bf16
from kdcache.reading import LabelKind, Reading
from kdcache.specs import Preprocessing, Views

_SMALL_IMAGE, _MANY_IMAGES, _IMAGES_TO_SEE = 64 * 64, 20_000, 300_000


class Images(Input[Preprocessing, Views]):
    name, noun = "image", "images"
    foreign_options = ("max_length", "student_layers", "text_column")
    teacher = staticmethod(choosing.for_teacher)
    fitted = staticmethod(choosing.fitted)
    open_held_out = staticmethod(open_held_out)
    whole = staticmethod(pictures.whole)
    student = staticmethod(choosing.for_student)
    learner = staticmethod(choosing.for_learner)
    specimen = staticmethod(choosing.for_specimen)
    customised = staticmethod(choosing.customised)

    def open(self, data: Any, labels: LabelKind, reading: Reading, run_code: bool = True) -> Source:
        return open_source(data, labels, reading, run_code)

    def given(self, items: Any, reading: Reading) -> Source:
        """A folder stands for the images in it, and a 4D array for its rows."""
        is_many = isinstance(items, list | tuple) or getattr(items, "ndim", 0) == 4
        found: list[Any] = []
        for item in items if is_many else [items]:
            if not isinstance(item, str | os.PathLike):
                found.append(item)
            elif (path := Path(item)).is_dir():
                found += [str(path / name) for name in find_images(path)]
            else:
                found.append(str(path))
        return ImageList(found, reading)

    def example(self, preprocessing: Preprocessing) -> Tensor:
        shape = (2, preprocessing.channels, *preprocessing.size)
        steps = torch.arange(math.prod(shape), dtype=torch.float64)
        return (steps * 0.37 + (steps * 0.011).sin() * 9).sin().float().view(shape)

    def extremes(self, example: Tensor) -> Tensor:
        return 20 * (example + example.new_tensor([1, -1]).view(2, 1, 1, 1))

    def other_batch(self, example: Tensor) -> Tensor:
        return torch.randn(3, *example.shape[1:], generator=torch.Generator().manual_seed(0))

    def to_named(self, inputs: Tensor) -> dict[str, Tensor]:
        return {"images": inputs}

    def from_named(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0]

    def default_epochs(self, samples: int) -> int:
        return min(max(_IMAGES_TO_SEE // samples, 20), 100)

    def check_augment(self, augment: str, labels: LabelKind) -> str:
        parsed = parse_augment(augment)
        parsed.check_followed_by(labels)
        return str(parsed)

    def views(self, augment: str, models: Sequence[Preprocessing], samples: Samples) -> Views:
        """The canvas has the first model's crop, and the detail that the largest one needs."""
        largest = max(models, key=lambda model: math.prod(model.size))
        widest = max(models, key=lambda model: model.channels)
        served = widest.model_copy(
            update={"size": largest.size, "crop_fraction": models[0].crop_fraction}
        )
        canvas = choose_canvas(parse_augment(augment), served, samples.largest_size)
        return Views(augment=augment, canvas=canvas, renderer=RENDERER_VERSION)

    def packed(self, views: Views, source: Source, samples: Samples) -> Views:
        if not jpeg.suits(source, samples.keys, views.canvas):
            return views
        return views.model_copy(update={"jpeg_bytes": jpeg.row_bytes(views.canvas)})

    def viewer(self, preprocessing: Preprocessing, views: Views | None = None) -> Viewer:
        plain = Views(augment="none", canvas=plain_canvas(preprocessing), renderer=RENDERER_VERSION)
        return ImageViewer(preprocessing, views or plain)

    def training_batch(self, preprocessing: Preprocessing, samples: int) -> int:
        is_small = math.prod(preprocessing.size) <= _SMALL_IMAGE
        return 128 if is_small and samples >= _MANY_IMAGES else 64

    def inference_batch(self, preprocessing: Preprocessing, device: torch.device) -> int:
        """A CPU is fastest while the activations stay in its caches; a GPU needs far more work."""
        pixels = 1 << 23
        if device.type == "cpu":
            pixels = 1 << 19 if has_fast_bf16(device) else 1 << 18
        return min(max(pixels // math.prod(preprocessing.size), 2), 1024)


IMAGES = Images()
