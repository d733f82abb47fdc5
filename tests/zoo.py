"""Small models and data sets that the tests name as factories."""

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation


class ColourNet(nn.Module):
    """Class i is the image whose channel i is brightest. Layers add what depends on the view."""

    def __init__(self, num_classes=3, order=(0, 1, 2), gain=1.0):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6))
        self.relu = nn.ReLU(inplace=True)
        self.body = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), nn.BatchNorm2d(8))
        self.unused = nn.Linear(1, 1)
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.drop = nn.Dropout(0.5)
        self.fc = nn.Linear(32, num_classes)
        self.order, self.gain = list(order), gain

    def forward(self, images):
        maps = self.relu(self.body(self.relu(self.stem(images))))
        logits = 4 * self.fc(self.drop(self.pool(maps).flatten(1)))
        colours = 20 * images.mean((2, 3))[:, self.order]
        return self.gain * (logits + nn.functional.pad(colours, (0, logits.shape[1] - 3)))


class Channels(nn.Module):
    """A perfect teacher of colours, with a logit for each channel that `order` names."""

    def __init__(self, order=(0, 1, 2), then=lambda logits: logits):
        super().__init__()
        self.head, self.then = nn.Linear(3, len(order)), then
        self.head.weight.data = 12 * (torch.eye(3)[list(order)] - 1 / 3)
        self.head.bias.data.zero_()

    def forward(self, images):
        return self.then(self.head(images.mean((2, 3))))


def teacher():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return ColourNet()


def student(num_classes):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8, num_classes),
    )


def with_batch_norm(num_classes):
    """It cannot train on one image."""
    return nn.Sequential(*student(8), nn.BatchNorm1d(8), nn.Linear(8, num_classes))


def backbone():
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Segmenter(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.classifier = nn.Conv2d(8, num_classes, 1)

    def forward(self, images):
        logits = self.classifier(self.backbone(images))
        return {"out": nn.functional.interpolate(logits, images.shape[2:], mode="bilinear")}


def _trunk():
    trunk = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 32, 3, 2, 1), nn.ReLU())
    trunk.out_channels = 32
    return trunk


def retinanet(num_classes, size=12):
    anchors = AnchorGenerator(((size,),), ((1.0,),))
    return RetinaNet(_trunk(), num_classes, anchor_generator=anchors, score_thresh=0.001)


def retinanet_of_boxes(num_classes):
    """Its anchors and its reach fit the tests' boxes, and its head starts learning."""
    trunk = nn.Sequential(*(Conv2dNormActivation(width, 16, 5, 2) for width in (3, 16)))
    trunk.out_channels = 16
    head = RetinaNetHead(16, 1, num_classes, norm_layer=nn.BatchNorm2d)
    return RetinaNet(
        trunk, num_classes, anchor_generator=AnchorGenerator(((18,),), ((1.0,),)), head=head
    )


def pixel_colours(order=(0, 1, 2)):
    """A perfect segmenter of black, green and blue."""
    segmenter = nn.Conv2d(3, 3, 1)
    segmenter.weight.data = (
        8 * torch.tensor([[0.0, -1, -1], [0, 1, 0], [0, 0, 1]])[list(order), :, None, None]
    )
    segmenter.bias.data = torch.tensor([4.0, -4, -4])[list(order)]
    return nn.Sequential(segmenter)


def other_anchors(num_classes):
    return retinanet(num_classes, size=20)


def fcos(num_classes):
    return FCOS(_trunk(), num_classes, anchor_generator=AnchorGenerator(((4,),), ((1.0,),)))


def ssd(num_classes):
    trunk = _trunk()
    trunk.out_channels = [32]
    return SSD(trunk, DefaultBoxGenerator([[2]]), (48, 32), num_classes)


def colour_image(rng, label, size=(20, 24)):
    pixels = rng.integers(0, 110, (*size, 3), dtype=np.uint8)
    pixels[..., label] += 140
    return pixels


def dataset(count=60):
    rng = np.random.default_rng(0)
    return [(colour_image(rng, i % 3), i % 3) for i in range(count)]


def absolute_error(student, teacher, scale=1.0):
    return scale * (student - teacher).abs().mean()


def not_a_number(student, teacher):
    return student.sum() * float("nan")
