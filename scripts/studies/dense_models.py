"""Small segmentation and detection models: a pretrained ResNet-18 trunk, and a tiny one."""

from functools import partial

import timm
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import Conv2dNormActivation


def _resnet_stages(pretrained: bool) -> tuple[list[nn.Module], list[int]]:
    net = timm.create_model("resnet18.a1_in1k", pretrained=pretrained)
    first = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1)
    return [first, net.layer2, net.layer3], [64, 128, 256]


def _tiny_stages() -> tuple[list[nn.Module], list[int]]:
    def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            Conv2dNormActivation(inputs, outputs, stride=2),
            Conv2dNormActivation(outputs, outputs, stride=stride),
        )

    return [stage(3, 16, 2), stage(16, 32), stage(32, 48)], [16, 32, 48]


class Trunk(nn.Module):
    """Stages at strides 4, 8 and 16, summed into one map at the stride of stage `level`."""

    def __init__(self, stages: list[nn.Module], widths: list[int], level: int, width: int) -> None:
        super().__init__()
        self.body, self.level, self.out_channels = nn.ModuleList(stages), level, width
        self.laterals = nn.ModuleList(Conv2dNormActivation(w, width, 1) for w in widths[level:])

    def forward(self, images: Tensor) -> Tensor:
        maps = [images]
        for stage in self.body:
            maps.append(stage(maps[-1]))
        finest, *others = (f(x) for f, x in zip(self.laterals, maps[1 + self.level :], strict=True))
        return finest + sum(interpolate(x, finest.shape[2:], mode="bilinear") for x in others)


class Segmenter(nn.Module):
    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__()
        width = trunk.out_channels
        self.backbone = trunk
        self.head = nn.Sequential(Conv2dNormActivation(width, width), nn.Conv2d(width, classes, 1))

    def forward(self, images: Tensor) -> Tensor:
        return interpolate(self.head(self.backbone(images)), images.shape[2:], mode="bilinear")


def segmentation_teacher(num_classes: int, pretrained: bool = True) -> nn.Module:
    return Segmenter(Trunk(*_resnet_stages(pretrained), level=0, width=64), num_classes)


def segmentation_student(num_classes: int) -> nn.Module:
    return Segmenter(Trunk(*_tiny_stages(), level=0, width=16), num_classes)


def _detector(trunk: Trunk, classes: int) -> nn.Module:
    anchors = AnchorGenerator(((12, 20, 32, 48, 64),), ((1.0,),))
    # Without normalisation, as in the default head, so short a schedule barely starts to learn.
    head = RetinaNetHead(trunk.out_channels, 5, classes, norm_layer=nn.BatchNorm2d)
    return RetinaNet(trunk, classes, anchor_generator=anchors, head=head)


def detection_teacher(num_classes: int, pretrained: bool = True) -> nn.Module:
    return _detector(Trunk(*_resnet_stages(pretrained), level=1, width=48), num_classes)


def detection_student(num_classes: int) -> nn.Module:
    return _detector(Trunk(*_tiny_stages(), level=1, width=16), num_classes)


# For timing, where the weights do not matter and nothing should be downloaded.
segmentation_untrained = partial(segmentation_teacher, pretrained=False)
detection_untrained = partial(detection_teacher, pretrained=False)
