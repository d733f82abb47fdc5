"""`timm:NAME`."""

from dataclasses import replace
from typing import Any

from kdcache.errors import unknown
from kdcache.models.classes import imagenet_names
from kdcache.models.describing import describe
from kdcache.models.model import Architecture, Model
from kdcache.specs import ModelKind


def load(name: str, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    import timm

    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    options: dict[str, Any] = {} if wanted.classes is None else {"num_classes": wanted.classes}
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise unknown("timm model", name, known) from None
    if wanted.size and config and config.fixed_input_size:
        options["img_size"] = wanted.size
    module = timm.create_model(name, pretrained=pretrained, **options)
    model = describe(module, wanted)
    same_count = wanted.classes in (None, module.pretrained_cfg.get("num_classes"))
    published = pretrained and same_count and not model.headless
    names = module.pretrained_cfg.get("label_names") if published else None
    if published and not names and (subset := timm.data.infer_imagenet_subset(module)):
        names = imagenet_names(subset)
    return replace(
        model, class_names=names, has_head=not model.headless, has_published_head=published
    )
