"""From an image file to a canvas, and from a canvas to a model's input with its masks and boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.inputs.base import PACKED, Loader, Planes, Viewer
from kdcache.inputs.image import jpeg, witness
from kdcache.inputs.image.decoding import to_canvas
from kdcache.inputs.image.views import draw
from kdcache.inputs.image.views.augment import Augment, parse_augment
from kdcache.inputs.image.views.geometry import cut_boxes, cut_masks
from kdcache.inputs.image.views.parameters import MIX_GROUP
from kdcache.inputs.image.views.render import lines_shown, render
from kdcache.inputs.image.views.tensors import send
from kdcache.inputs.source import Array, Content, Source
from kdcache.specs import (
    BOXES,
    IGNORED_BOXES,
    IGNORED_PIXEL,
    MASKS,
    PIXELS,
    UNLABELLED,
    Preprocessing,
    Views,
    Witness,
)
from kdcache.threads import share_out
from kdcache.transfer import bound_for, to_device


@dataclass(frozen=True)
class ImageViewer(Viewer[Preprocessing]):
    plane = PIXELS
    preprocessing: Preprocessing
    views: Views

    @cached_property
    def augment(self) -> Augment:
        return parse_augment(self.views.augment)

    @property
    def width(self) -> int:
        return self.augment.width

    @property
    def varies(self) -> bool:
        return self.augment.varies

    @property
    def mix_group(self) -> int:
        return MIX_GROUP if self.augment.mixes else 1

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.views.canvas.shape) + (self.views.jpeg_bytes or 0)

    @property
    def input_bytes(self) -> int:
        return 4 * self.preprocessing.channels * math.prod(self.preprocessing.size)

    @property
    def packing(self) -> str | None:
        return "jpeg" if self.views.jpeg_bytes else None

    def unpack(self, rows: Array, device: torch.device, parameters: Array | None = None) -> Tensor:
        if not self.packing:
            return super().unpack(rows, device)
        canvas = self.views.canvas
        unpacked = bound_for(device, (len(rows), *canvas.shape), rows.dtype)
        pixels, lines = unpacked.numpy(), [canvas.size[0]] * len(rows)
        if parameters is not None:
            lines = lines_shown(parameters, *canvas.size).tolist()
        share_out(lambda at: jpeg.unpack(rows[at], pixels[at], lines[at]), len(rows))
        return to_device(unpacked, device)

    def decode(self, source: Source, key: str, content: Content) -> dict[str, Array]:
        canvas = self.views.canvas
        pixels = to_canvas(content, canvas, source.reading.pixel_range)
        planes = {PIXELS: pixels, **source.annotations(key, canvas.size)}
        if length := self.views.jpeg_bytes:  # the teacher sees what will be stored
            planes[PACKED] = jpeg.pack(pixels, length)
            planes[PIXELS] = jpeg.unpack(planes[PACKED], np.empty(canvas.shape, np.uint8))
        return planes

    def draw(self, rng: Any, sizes: Array, positions: Array | None = None) -> Array:
        height, width = self.preprocessing.size
        aspects = sizes[:, 1] / sizes[:, 0] * height / width
        return draw.draw(self.augment, rng, self.views.canvas, aspects, positions)

    def jitter(self, parameters: Array, rng: Any) -> Array:
        return draw.jitter(parameters, rng, self.views.canvas)

    def mixing(self, parameters: Array) -> tuple[Array, Array]:
        offsets = draw.partner_offsets(parameters)
        if not self.augment.mixes:
            return offsets, np.zeros(len(parameters), np.float32)
        return offsets, draw.partner_shares(parameters)

    def render(self, planes: Planes, parameters: Array, layout: torch.memory_format) -> Tensor:
        return render(planes[PIXELS], parameters, self.preprocessing, layout)

    def annotations(
        self, planes: Planes, parameters: Array, label_map: Sequence[int]
    ) -> dict[str, Tensor]:
        fields, size = {}, self.preprocessing.size
        if MASKS in planes:
            masks = cut_masks(planes[MASKS], parameters, size)
            classes = np.full(IGNORED_PIXEL + 1, IGNORED_PIXEL)
            classes[: len(label_map)] = label_map
            classes[classes == UNLABELLED] = IGNORED_PIXEL
            fields["masks"] = send(classes, masks).index_select(0, masks.flatten()).view_as(masks)
        for name in planes.keys() & {BOXES, IGNORED_BOXES}:
            boxes = cut_boxes(planes[name], parameters, size)
            boxes[..., 4] = send(np.array([*label_map, UNLABELLED]), boxes)[boxes[..., 4].long()]
            fields[name] = boxes
        return fields

    def make_witnesses(self, samples: Array, sizes: Array, load: Loader) -> list[Witness]:
        rows = self.draw(np.random.default_rng(0), sizes)
        return witness.make_witnesses(self.views, self.preprocessing.size, samples, rows, load)

    def check_witnesses(
        self, witnesses: Sequence[Witness], keys: Sequence[str], load: Loader
    ) -> None:
        witness.check_witnesses(self.views, self.preprocessing.size, witnesses, keys, load)
