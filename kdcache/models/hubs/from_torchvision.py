"""`torchvision:NAME`."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn

from kdcache.errors import KdcacheError, unknown
from kdcache.models.classes import tidy_names
from kdcache.models.describing import describe
from kdcache.models.heads import auxiliary_heads, last_layer
from kdcache.models.model import Architecture, Model
from kdcache.specs import ModelKind, Preprocessing

# Their published weights, and so those tuned from them, need the model to rescale its input.
RESCALING = ("torchvision:googlenet", "torchvision:inception_v3")


def load(name: str, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    from torchvision import models

    if name not in models.list_models():
        raise unknown("torchvision model", name, models.list_models())
    weights = models.get_model_weights(name).DEFAULT
    categories = weights.meta["categories"]
    if pretrained and wanted.classes is None:
        module = models.get_model(name, weights=weights)
    else:
        module = _untrained(name, wanted, len(categories), pretrained)
        if pretrained:
            # Through the model, because some published files have the names of older versions.
            own, theirs = module.state_dict(), models.get_model(name, weights=weights).state_dict()
            own.update({k: v for k, v in theirs.items() if k in own and own[k].shape == v.shape})
            module.load_state_dict(own)
    model = describe(module, wanted)
    published = pretrained and wanted.classes in (None, len(categories))
    return replace(
        model,
        preprocessing=model.preprocessing or _preprocessing(weights.transforms()),
        class_names=tidy_names(categories) if published else None,
        headless=wanted.classes == 0,
        has_head=wanted.classes != 0,
        has_published_head=published,
        fixed_size=model.fixed_size or name.startswith(("vit_", "maxvit")),
    )


def _untrained(name: str, wanted: Architecture, own_classes: int, pretrained: bool) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {}
    if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None
        if wanted.classes == 0:
            raise KdcacheError(
                f"{wanted.name} cannot be built without classes. For an embedding, choose a "
                "classifier such as torchvision:resnet18."
            )
    if wanted.name in RESCALING:
        options |= {"init_weights": not pretrained, "transform_input": wanted.transform_input}
    if name.startswith("vit_") and wanted.size and not pretrained:
        options["image_size"] = wanted.size[0]
    module: nn.Module = models.get_model(name, num_classes=wanted.classes or own_classes, **options)
    # Removed afterwards, so that a seed gives the other layers the same weights either way.
    for head in [] if wanted.auxiliary_heads else auxiliary_heads(module):
        setattr(module, head, None)
    if hasattr(module, "aux_logits"):
        inception: Any = module
        inception.aux_logits = wanted.auxiliary_heads
    if wanted.classes == 0 and (classifier := last_layer(module)):
        module.set_submodule(classifier, nn.Identity())
    return module


def _preprocessing(preset: Any) -> Preprocessing:
    side = getattr(preset, "crop_size", preset.resize_size)[0]
    return Preprocessing(
        size=(side, side),
        mean=preset.mean,
        std=preset.std,
        crop_fraction=min(side / preset.resize_size[0], 1),
    )
