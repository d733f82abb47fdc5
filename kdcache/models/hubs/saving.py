"""An image model as a folder that its own library opens, with its classes and preprocessing."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from kdcache.errors import KdcacheError
from kdcache.models.model import Model
from kdcache.models.text.tokenizers import library
from kdcache.reading import LabelKind
from kdcache.specs import Preprocessing

_BICUBIC = 3  # in Pillow's numbering
_PROBLEM_TYPES = {"classes": "multi_label_classification", "numbers": "regression"}


def save_folder(model: Model, taken: Preprocessing, labels: LabelKind, folder: Path) -> nn.Module:
    """Returns the model as that library reads it back."""
    is_timm = hasattr(model.module, "pretrained_cfg")
    if not is_timm and not hasattr(model.module, "save_pretrained"):
        raise KdcacheError(
            f"--format hf is for models of timm and transformers, and {model.name} is neither. Use "
            "onnx or safetensors."
        )
    is_oblong = taken.crop_fraction is not None and taken.size[0] != taken.size[1]
    if taken.bgr or (is_oblong and not is_timm):
        raise KdcacheError(
            f"A stock image processor cannot prepare the input of {model.name}. Use --format onnx."
        )
    if is_timm:
        return _for_timm(model, taken, folder)
    return _for_transformers(model, taken, labels, folder)


def _for_timm(model: Model, taken: Preprocessing, folder: Path) -> nn.Module:
    import timm
    from safetensors.torch import save_model

    module: Any = model.module
    own = module.pretrained_cfg
    settings = {
        "input_size": (taken.channels, *taken.size),
        "mean": taken.mean,
        "std": taken.std,
        "interpolation": "bicubic",
        "crop_pct": taken.crop_fraction or 1.0,
        "crop_mode": "center" if taken.crop_fraction else "squash",
        "num_classes": module.num_classes,
    }
    kept = ("fixed_input_size", "first_conv", "classifier")
    config = {
        "architecture": own["architecture"],
        "num_classes": module.num_classes,
        "label_names": model.class_names or [],
        "model_args": {"img_size": taken.size} if own.get("fixed_input_size") else {},
        "pretrained_cfg": {key: own[key] for key in kept if key in own} | settings,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_model(module, str(folder / "model.safetensors"))
    again: nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return again


def _for_transformers(
    model: Model, taken: Preprocessing, labels: LabelKind, folder: Path
) -> nn.Module:
    module: Any = model.module
    if names := model.class_names:
        module.config.id2label = dict(enumerate(names))
        module.config.label2id = {name: number for number, name in enumerate(names)}
        module.config.problem_type = _PROBLEM_TYPES.get(labels)
    module.save_pretrained(folder)
    sides = {"height": taken.size[0], "width": taken.size[1]}
    fraction = taken.crop_fraction
    # This processor does just what its settings say. Other families add steps of their own.
    library().BitImageProcessor(
        size={"shortest_edge": round(taken.size[0] / fraction)} if fraction else sides,
        do_center_crop=fraction is not None,
        crop_size=sides,
        resample=_BICUBIC,
        image_mean=list(taken.mean),
        image_std=list(taken.std),
        do_convert_rgb=taken.channels == 3,
    ).save_pretrained(folder)
    again: nn.Module = type(module).from_pretrained(folder)
    return again
