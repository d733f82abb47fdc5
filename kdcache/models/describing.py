"""What a module says about itself, whoever built it."""

from typing import Any

from torch import nn

from kdcache.models.classes import tidy_names
from kdcache.models.model import Architecture, Model
from kdcache.reading import LabelKind
from kdcache.specs import Preprocessing

_PROBLEM_TYPES: dict[str | None, LabelKind] = {
    "single_label_classification": "class",
    "multi_label_classification": "classes",
    "regression": "numbers",
}


def describe(module: nn.Module, architecture: Architecture) -> Model:
    anything: Any = module
    if settings := getattr(module, "pretrained_cfg", None):  # timm
        fixed = getattr(getattr(module, "patch_embed", None), "img_size", None)
        stretches = settings.get("crop_mode") == "squash"
        preprocessing = Preprocessing(
            size=fixed or settings["input_size"][1:],
            mean=settings["mean"],
            std=settings["std"],
            crop_fraction=None if stretches else min(settings.get("crop_pct", 0.875), 1),
        )
        return Model(
            module,
            architecture,
            preprocessing,
            headless=anything.num_classes == 0,
            fixed_size=bool(settings.get("fixed_input_size")),
        )
    if hasattr(getattr(module, "transform", None), "image_mean"):  # a torchvision detector
        transform = anything.transform
        preprocessing = Preprocessing(
            size=(transform.fixed_size or [transform.min_size[-1]] * 2)[::-1],
            mean=transform.image_mean,
            std=transform.image_std,
        )
        return Model(module, architecture, preprocessing, fixed_size=bool(transform.fixed_size))
    if labels := getattr(getattr(module, "config", None), "id2label", None):  # Hugging Face
        return Model(
            module,
            architecture,
            class_names=tidy_names([labels[index] for index in sorted(labels)]),
            trained_on=_PROBLEM_TYPES.get(getattr(anything.config, "problem_type", None)),
        )
    return Model(module, architecture)
