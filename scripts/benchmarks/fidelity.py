"""How well the teacher does on a cache's views, against the same crops cut from the files."""

from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as vision

import kdcache
from kdcache.inputs.image.views import parameters
from kdcache.store.manifest import VIEWS
from kdcache.stream.cache import Cache

COLUMNS = ("crops", "top-1", "from the files", "difference", "its standard error", "same answer, %")


@cache
def _teacher(name: str) -> torch.nn.Module:
    model = timm.create_model(name.removeprefix("timm:"), pretrained=True)
    return model.eval().to(memory_format=torch.channels_last)


@cache
def _from_files(name: str, folder: Path, size: tuple[int, int], crops: tuple) -> list[int]:
    """Each crop is a file and its row of parameters. torchvision cuts and resizes it."""
    model, images = _teacher(name), []
    for key, row in crops:
        image = ImageOps.exif_transpose(Image.open(folder / key)).convert("RGB")
        box = parameters.pixel_boxes(np.array([row]), image.height, image.width)[0].tolist()
        image = vision.to_image(vision.resized_crop(image, *box, list(size))) / 255
        image = image.flip(2) if row[parameters.ORIENTATION] else image
        images.append(vision.normalize(image, *(model.pretrained_cfg[k] for k in ("mean", "std"))))
    with torch.no_grad():
        return model(torch.stack(images)).argmax(1).tolist()


def compare(location: Path, teacher: str, folder: Path) -> list[str]:
    """For views that only crop and flip."""
    opened, found = Cache.open(location), []
    dataset, size = (
        kdcache.CachedDataset(location, 4, shuffle=False, images=False),
        opened.spec.preprocessing.size,
    )
    for view in range(opened.views):
        blocks = (
            opened.reader.read(opened.arrays[VIEWS], view, *block) for block in opened.blocks()
        )
        rows = iter(np.concatenate([block["values"] for block in blocks]).tolist())
        for batch in dataset:
            crops = tuple((dataset.keys[i], tuple(next(rows))) for i in batch.sample_ids.tolist())
            direct = _from_files(teacher, folder, size, crops)
            found += zip(
                batch.labels.tolist(), batch.logits.argmax(1).tolist(), direct, strict=True
            )
    labels, cached, direct = np.array(found).T
    ours, theirs = 100.0 * (cached == labels), 100.0 * (direct == labels)
    gaps = ours - theirs
    figures = (ours.mean(), theirs.mean(), gaps.mean(), gaps.std() / len(gaps) ** 0.5)
    return [f"{len(gaps):,}", *(f"{x:.1f}" for x in (*figures, 100 * (cached == direct).mean()))]
