"""Models by name from timm, torchvision and Hugging Face."""

import json
from collections.abc import Callable
from typing import Any

from torch import nn

from kdcache.errors import KdcacheError, import_extra, reason, unknown
from kdcache.models.classes import imagenet_names, tidy_names
from kdcache.models.model import Architecture, Model
from kdcache.specs import ModelKind, Preprocessing


def load(wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    hub, _, name = wanted.name.partition(":")
    try:
        return HUBS[hub](name, wanted, kind, pretrained)
    except KdcacheError:
        raise
    except Exception as error:  # downloads and constructors raise many types
        raise KdcacheError(
            f"Cannot load {wanted.name} ({reason(error)}). Check the name and the connection, or "
            "give a local file with --weights."
        ) from error


def describe(module: nn.Module, architecture: Architecture) -> Model:
    """What a module says about itself, whoever built it."""
    model = Model(module, architecture)
    anything: Any = module
    if config := getattr(module, "pretrained_cfg", None):  # timm
        fixed = getattr(getattr(module, "patch_embed", None), "img_size", None)
        model.preprocessing = Preprocessing(
            size=fixed or config["input_size"][1:],
            mean=config["mean"],
            std=config["std"],
            crop_fraction=None
            if config.get("crop_mode") == "squash"
            else min(config.get("crop_pct", 0.875), 1),
        )
        model.fixed_size = bool(config.get("fixed_input_size"))
        model.headless = anything.num_classes == 0
    elif hasattr(transform := getattr(module, "transform", None), "image_mean"):  # a detector
        detector: Any = transform
        model.preprocessing = Preprocessing(
            size=(detector.fixed_size or [detector.min_size[-1]] * 2)[::-1],
            mean=detector.image_mean,
            std=detector.image_std,
        )
        model.fixed_size = detector.fixed_size is not None
    elif labels := getattr(getattr(module, "config", None), "id2label", None):  # Hugging Face
        model.class_names = tidy_names([labels[index] for index in sorted(labels)])
    return model


def _timm(name: str, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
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
    if pretrained and wanted.classes is None and not model.headless:
        subset = timm.data.infer_imagenet_subset(module)
        model.class_names = module.pretrained_cfg.get("label_names")
        model.class_names = model.class_names or (imagenet_names(subset) if subset else None)
    return model


def _torchvision(name: str, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    from torchvision import models

    if name not in models.list_models():
        raise unknown("torchvision model", name, models.list_models())
    weights = models.get_model_weights(name).DEFAULT
    dense = kind in ("segmenter", "detector")
    options: dict[str, Any] = {"weights_backbone": None} if dense else {}
    if name in ("googlenet", "inception_v3") and not pretrained:
        options["init_weights"] = True
    categories = weights.meta["categories"]
    if pretrained and wanted.classes is None:
        module = models.get_model(name, weights=weights)
    else:
        classes = len(categories) if wanted.classes is None else wanted.classes
        module = models.get_model(name, num_classes=classes, **options)
        if pretrained:  # everything but the head, whose shape has changed
            own, published = module.state_dict(), weights.get_state_dict(check_hash=True)
            same = {k: v for k, v in published.items() if k in own and own[k].shape == v.shape}
            module.load_state_dict(same, strict=False)
    model = describe(module, wanted)
    model.headless = wanted.classes == 0
    if pretrained and wanted.classes is None:
        model.class_names = tidy_names(categories)
    if model.preprocessing is None:
        preset = weights.transforms()
        side = getattr(preset, "crop_size", preset.resize_size)[0]
        model.preprocessing = Preprocessing(
            size=(side, side),
            mean=preset.mean,
            std=preset.std,
            crop_fraction=min(side / preset.resize_size[0], 1),
        )
        model.fixed_size = name.startswith(("vit_", "maxvit"))
    return model


def _hugging_face(name: str, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    transformers = import_extra("transformers", "hf")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if wanted.hub_config:  # from a run: build the architecture it names, and fetch nothing
        config = transformers.AutoConfig.for_model(**_plain_settings(wanted.hub_config))
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    has_head = any("For" in kind for kind in config.architectures or ())
    if wanted.classes:
        config.num_labels = wanted.classes
    headless = wanted.classes == 0 or (wanted.classes is None and not has_head)
    auto = transformers.AutoModel if headless else transformers.AutoModelForImageClassification
    if kind == "segmenter":
        auto = transformers.AutoModelForSemanticSegmentation
    if pretrained:
        module, report = auto.from_pretrained(
            name,
            config=config,
            trust_remote_code=False,
            ignore_mismatched_sizes=wanted.classes is not None,
            output_loading_info=True,
        )
        if report["missing_keys"] and wanted.classes is None:
            raise KdcacheError(
                f"hf:{name} lacks weights for {sorted(report['missing_keys'])[0]}, which would be "
                f"random. Choose a model that was trained for {kind}."
            )
    else:
        module = auto.from_config(config, trust_remote_code=False)
    saved = wanted.model_copy(update={"hub_config": json.loads(config.to_json_string())})
    model = describe(module.float(), saved)
    model.headless = headless
    model.fixed_size = hasattr(config, "patch_size") and config.model_type != "dinov2"
    if not wanted.hub_config:
        model.preprocessing = _processor_settings(transformers, name)
    if headless or wanted.classes is not None:
        model.class_names = None
    return model


def _plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys by which a configuration can name code or another repository."""
    naming_code = ("auto_map", "backbone", "quantization_config", "custom_pipelines")
    return {
        key: _plain_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key not in naming_code and "implementation" not in key
    }


def _processor_settings(transformers: Any, name: str) -> Preprocessing | None:
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None  # the user is then asked for --image-size and --normalize
    settings = processor.to_dict()
    resized = settings["size"]
    edge = resized.get("shortest_edge")
    size = (edge, edge) if edge else (resized["height"], resized["width"])
    fraction = None
    if settings.get("do_center_crop") and (crop := settings.get("crop_size")):
        size, fraction = (crop["height"], crop["width"]), min(crop["height"] / size[0], 1)
    elif edge:
        fraction = settings.get("crop_pct") or 1.0
    normalises = settings.get("do_normalize", True)
    # Some processors leave pixels in [0, 255].
    scale = 255 * (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    return Preprocessing(
        size=size,
        mean=[round(m / scale, 9) for m in (settings["image_mean"] if normalises else [0] * 3)],
        std=[round(s / scale, 9) for s in (settings["image_std"] if normalises else [1] * 3)],
        crop_fraction=fraction,
    )


HUBS: dict[str, Callable[[str, Architecture, ModelKind, bool], Model]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": _hugging_face,
}
