"""Factories of data and teachers that cost almost nothing, so that kdcache's own work shows."""

import os

import numpy as np
from torch import nn


class Noise:
    """8x8 grey images, sorted by class. The environment gives their number and their classes."""

    def __init__(self) -> None:
        count, classes = (int(os.environ[f"SYNTHETIC_{name}"]) for name in ("IMAGES", "CLASSES"))
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8), np.uint8)
        self.labels = np.arange(count) * classes // count
        self.classes = [str(number) for number in range(classes)]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.pixels[index], self.labels[index]


def linear(num_classes: int = 1000) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Linear(16, num_classes))


def wide_maps(num_classes: int) -> nn.Module:
    """Layer 0 gives 1024x8x8 values that do not compress."""
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, num_classes))
    return nn.Sequential(nn.Conv2d(1, 1024, 3, padding=1), *head)
