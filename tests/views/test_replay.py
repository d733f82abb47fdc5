"""Random lists of operations, through a cache and back."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

import kdcache

# Colours change mildly, so that white stays lighter than erased grey, and black darker.
VALUES = {
    "crop": ["", "=0.3:0.7"],
    "shift": ["", "=0.2"],
    "flip": ["", "=1"],
    "vflip": [""],
    "rot90": [""],
    "rotate": ["", "=180"],
    "shear": [""],
    "colour": ["=0.05"],
    "greyscale": ["=0.5"],
    "solarise": ["=0.05"],
    "blur": ["=0.6"],
    "erase": ["=0.5"],
    "mixup": ["", "=0.5"],
    "cutmix": ["", "=0.5"],
}
MIXING = ("mixup", "cutmix")
SIZES = st.sampled_from([(32, 32), (32, 48), (41, 32)])
RANDOM = settings(max_examples=6, deadline=None, derandomize=True, database=None)


def lists(without=()):
    terms = {name: st.sampled_from(VALUES[name]) for name in VALUES if name not in without}
    chosen = st.fixed_dictionaries({}, optional=terms).filter(bool)
    return chosen.map(lambda values: ",".join(map("".join, values.items())))


def everything(without=()):
    return ",".join(name + VALUES[name][0] for name in VALUES if name not in without)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """A white box on black, with its mask and its COCO record; and noise with no labels."""
    root, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "box"}]}
    for number in range(12):
        name, (left, top) = f"{number}.png", rng.integers(8, 22, 2).tolist()
        mask = np.zeros((48, 56), np.uint8)
        mask[top : top + 16, left : left + 24] = 1
        pixels = np.dstack([mask * 255] * 3)
        noise = rng.integers(0, 256, pixels.shape, dtype=np.uint8)
        files = {"masks/images": pixels, "masks/masks": mask, "boxes/images": pixels}
        for folder, values in (files | {"noise": noise}).items():
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / folder / name)
        coco["images"].append({"id": number, "file_name": name, "width": 56, "height": 48})
        box = {"id": number, "image_id": number, "bbox": [left, top, 24, 16], "category_id": 1}
        coco["annotations"].append(box)
    (root / "boxes/coco.json").write_text(json.dumps(coco))
    return root


def replayed(teacher, data, temporary, augment, size, **options):
    cache = temporary.mktemp("replay") / "cache"
    options |= {"image_size": size, "normalize": "none", "logits": "fp32", "device": "cpu"}
    kdcache.build_cache(teacher.eval(), data, cache, augment=augment, views=1, **options)
    batches = list(kdcache.CachedDataset(cache, 5))
    assert sum(map(len, batches)) == 12
    return batches


@RANDOM
@given(lists(), SIZES)
@example(everything() + ",randaugment", (32, 48))
def test_cached_logits_are_the_live_teachers(scenes, tmp_path_factory, augment, size):
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Conv2d(3, 8, size), nn.Flatten())  # sees every pixel
    for batch in replayed(teacher, scenes / "noise", tmp_path_factory, augment, size):
        torch.testing.assert_close(batch.logits, teacher(batch.images), atol=1e-4, rtol=0)


@RANDOM
@given(lists(MIXING), SIZES)
@example(everything(MIXING), (41, 32))
def test_masks_lie_on_their_pixels(scenes, tmp_path_factory, augment, size):
    teacher = nn.Conv2d(3, 2, 1)
    signs = torch.tensor([-2.0, 2.0])
    teacher.load_state_dict({"weight": signs.view(2, 1, 1, 1).repeat(1, 3, 1, 1), "bias": -signs})
    data = scenes / "masks"
    for batch in replayed(teacher, data, tmp_path_factory, augment, size, task="segmentation"):
        torch.testing.assert_close(batch.logits, teacher(batch.images), atol=1e-4, rtol=0)
        light = batch.images.mean(1)
        for label, shown in ((0, light < 0.3), (1, light > 0.7)):
            inside = F.max_pool2d((batch.masks != label).float(), 5, 1, 2) == 0
            assert inside.any() and shown[inside].float().mean() > 0.995
        assert (batch.masks[light > 0.8] == 1).float().mean() > 0.99


@RANDOM
@given(lists(("rotate", "shear", *MIXING)), SIZES)
@example("crop,shift,flip,vflip,rot90", (41, 32))
@example("vflip,rot90", (32, 48))
def test_boxes_lie_on_their_pixels(scenes, tmp_path_factory, augment, size):
    trunk = nn.Conv2d(3, 4, 8, 8)
    trunk.out_channels = 4
    teacher = RetinaNet(trunk, 2, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)))
    data, seen = scenes / "boxes/coco.json", 0
    for batch in replayed(teacher, data, tmp_path_factory, augment, size, task="detection"):
        for image, box in zip(batch.images, batch.boxes[:, 0], strict=True):
            if box[4] >= 0:
                ys, xs = torch.where(image.mean(0) > 0.6)
                white = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                slack = (white - box[:4]) * torch.tensor([1, 1, -1, -1])
                assert slack.min() > -1.5 and ("erase" in augment or slack.max() < 1.5)
                seen += 1
    assert seen >= 6
