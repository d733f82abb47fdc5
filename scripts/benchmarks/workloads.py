"""The data, models and caches of the benchmark."""

import struct
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from benchmarks.commands import command
from PIL import Image
from torch import nn

import kdcache
from kdcache.models import loading
from kdcache.models.classes import imagenet_names
from kdcache.tasks import get_task

# What every contestant trains with. Left open, kdcache would choose other work than its peers do.
RATE, TEMPERATURE, LOSSES = 1e-3, 4.0, ("ce=0.5", "kd=0.5")


@dataclass(frozen=True)
class Workload:
    home: Path
    data: str
    teacher: str
    student: str
    batch_size: int
    shape: tuple[int, int, int]
    classes: int
    build_options: dict[str, Any]
    losses: tuple[str, ...] = LOSSES  # each with its weight
    device: str = "cpu"
    code: Path | None = None  # a checkout of another release, whose commands do the work

    @property
    def task(self) -> Any:
        return self.build_options.get("task", "classification")

    @property
    def cache(self) -> Path:
        return self.home / "cache"

    def model(self, name: str) -> nn.Module:
        """With random weights, which take as long as any."""
        shape = (self.shape[0], self.shape[1:])
        kind, classes = get_task(self.task).model_kind, list(map(str, range(self.classes)))
        return loading.load_student(name, kind, classes, lambda: shape).module.to(self.device)

    def images(self, count: int) -> torch.Tensor:
        return torch.randn(count, *self.shape, device=self.device).to(
            memory_format=torch.channels_last
        )

    def options(self) -> dict[str, Any]:
        self.home.mkdir(exist_ok=True)
        options = {
            "allow_low_accuracy": True,
            "device": self.device,
            "views": 1,
            "recipe": "classification",  # logits, and no layer but those that are named
        } | self.build_options
        if not options.pop("pretrained", False):
            options |= {
                "weights": self.home / "teacher.pt",
                "image_size": "x".join(map(str, self.shape[1:])),
            }
            if not options["weights"].exists():
                torch.save(self.model(self.teacher).state_dict(), options["weights"])
            if self.classes == 1000:
                options["teacher_classes"] = self.home / "classes.txt"
                options["teacher_classes"].write_text("\n".join(imagenet_names()))
        return {name: value for name, value in options.items() if value is not None}

    def distill_options(self) -> dict[str, Any]:
        return {
            "loss": list(self.losses),
            "temperature": TEMPERATURE,
            "optimizer": "adamw",
            "lr": RATE,
            "batch_size": self.batch_size,
            "device": self.device,
        }

    def built(self) -> "Workload":
        if not self.cache.exists():
            given = {"teacher": self.teacher, "data": self.data, "out": self.cache}
            command("build-cache", code=self.code, **given, **self.options())
        return self


def written_out_loss(
    logits: torch.Tensor, teacher: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """`LOSSES`, in plain PyTorch."""
    ours, theirs = (logits / TEMPERATURE).log_softmax(1), (teacher / TEMPERATURE).softmax(1)
    soft = TEMPERATURE**2 * F.kl_div(ours, theirs, reduction="batchmean")
    return (soft + F.cross_entropy(logits, labels)) / 2


def repeated_maps(source: Path, name: str, cache: Path, rows: int) -> Path:
    """A large cache of a small cache's real maps, without running its teacher again."""
    if not cache.exists():
        maps = next(iter(kdcache.CachedDataset(source, 256, images=False))).features[name]

        class Lookup(nn.Module):
            def forward(self, images: torch.Tensor) -> torch.Tensor:
                return maps[(images[:, 0, 0, 0] * 255).long() % len(maps)]

        pixels = torch.randint(256, (rows, 1, 4, 4), dtype=torch.uint8)
        options = {"image_size": 4, "normalize": "none", "augment": "none", "batch_size": 32}
        kdcache.build_cache(
            Lookup(),
            pixels,
            cache,
            feature="output",
            logits="none",
            recipe="classification",
            **options,
        )
    return cache


def mnist_slice(source: Path | None, folder: Path, count: int) -> str:
    raw = folder / "MNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    pixels, labels = rng.bytes(count * 784), rng.integers(0, 10, count, np.uint8).tobytes()
    if source:
        pixels = (source / "MNIST/raw/train-images-idx3-ubyte").read_bytes()[16:]
        labels = (source / "MNIST/raw/train-labels-idx1-ubyte").read_bytes()[8:]
    for split, size in (("train", count), ("t10k", 128)):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, size, 28, 28) + pixels[: size * 784]
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, size) + labels[:size]
        )
    return f"mnist:{folder}"


def smooth_image(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """It compresses about as well as a photo."""
    coarse = rng.integers(0, 256, (size[0] // 6, size[1] // 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)


def generated_folder(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    if not folder.exists():
        rng, names = np.random.default_rng(0), imagenet_names()
        for number in range(count):
            path = folder / names[number % 10].split()[0] / f"{number}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            smooth_image(rng, size).save(path, quality=90)
    return folder


def photo_folder(given: Path | None, work: Path) -> Path:
    return given or generated_folder(work / "jpegs", 192, (375, 500), ".jpg")


def repeated_folder(source: Path, folder: Path, count: int) -> Path:
    """Links to the images of class folders, over and over. Each is decoded as if it were new."""
    if not folder.exists():
        for number, path in zip(range(count), cycle(sorted(source.glob("*/*")))):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            (folder / path.parent.name / f"{number}{path.suffix}").symlink_to(path)
    return folder


def generated_scenes(folder: Path, count: int) -> Path:
    """One folder that is both segmentation data (11 classes) and Pascal VOC (3, and background)."""
    if not folder.exists():
        rng = np.random.default_rng(0)
        for name in ("images", "masks", "Annotations"):
            (folder / name).mkdir(parents=True)
        (folder / "JPEGImages").symlink_to("images")
        for number in range(count):
            image = smooth_image(rng, (180, 240))
            image.save(folder / "images" / f"{number}.jpg")
            Image.fromarray(np.asarray(image)[..., 0] // 24).save(
                folder / "masks" / f"{number}.png"
            )
            objects = "".join(
                f"<object><name>{i % 3}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
                f"<xmax>{x + 40}</xmax><ymax>{y + 40}</ymax></bndbox></object>"
                for i, (x, y) in enumerate(rng.integers(0, 140, (12, 2)))
            )
            (folder / "Annotations" / f"{number}.xml").write_text(
                f"<annotation>{objects}</annotation>"
            )
    return folder
