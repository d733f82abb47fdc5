"""`hf:REPO`, and folders that `save_pretrained` wrote."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError
from kdcache.models.describing import describe
from kdcache.models.hubs import image_text
from kdcache.models.hubs.processors import read_processor
from kdcache.models.model import Architecture, Model
from kdcache.models.text import building as text
from kdcache.models.text.sentences import SentenceEncoder
from kdcache.models.text.tokenizers import library
from kdcache.specs import ModelKind

_WRAPPERS = (image_text.ImageTower, SentenceEncoder)
# The parts in which a backbone, a classifier and an image-text model of one family differ.
_POOLER = "pooler"
_ENDS = {_POOLER, "classifier", "visual_projection", *image_text.TEXT_PARTS}


def load(name: str, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    transformers = library()
    if wanted.hub_config:  # from a run: build the architecture it names, and fetch nothing
        config = transformers.AutoConfig.for_model(**_plain_settings(wanted.hub_config))
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if kind in text.KINDS:
        return text.build(name, config, wanted, kind, pretrained)
    has_head = any("For" in architecture for architecture in config.architectures or ())
    same_count = wanted.classes in (None, config.num_labels)
    if wanted.classes:
        config.num_labels = wanted.classes
    if wanted.size and not pretrained and config.model_type in ("vit", "deit"):
        config.image_size = wanted.size[0] if len(set(wanted.size)) == 1 else list(wanted.size)
    headless = wanted.classes == 0 or (wanted.classes is None and not has_head)
    auto = transformers.AutoModel if headless else transformers.AutoModelForImageClassification
    if kind == "segmenter":
        auto = transformers.AutoModelForSemanticSegmentation
    missing = []
    if pretrained:
        module, report = auto.from_pretrained(
            name,
            config=config,
            trust_remote_code=False,
            ignore_mismatched_sizes=wanted.classes is not None,
            output_loading_info=True,
        )
        if (missing := sorted(report["missing_keys"])) and wanted.classes is None:
            raise KdcacheError(
                f"hf:{name} lacks weights for {missing[0]}, which would be random. Choose a model "
                f"that was trained as a {kind}."
            )
    else:
        module = auto.from_config(config, trust_remote_code=False)

    saved = wanted.model_copy(update={"hub_config": json.loads(config.to_json_string())})
    model = describe(module.float(), saved)
    published = pretrained and has_head and same_count and not missing
    vision = getattr(config, "vision_config", config)
    model = replace(
        model,
        class_names=model.class_names if published else None,
        trained_on=model.trained_on if same_count and not headless else None,
        headless=headless,
        has_head=not headless,
        has_published_head=published,
        fixed_size=hasattr(vision, "patch_size") and config.model_type != "dinov2",
    )
    if headless and config.model_type in image_text.MODEL_TYPES:
        zero_shot = partial(image_text.zero_shot, name, module) if pretrained else None
        model = replace(model, module=image_text.ImageTower(module), zero_shot=zero_shot)
    if wanted.hub_config:
        return model
    processor = read_processor(name, getattr(vision, "num_channels", 3))
    return replace(
        model,
        preprocessing=processor.preprocessing,
        unknown_preprocessing=processor.problem,
        reduces_labels=processor.reduces_labels and kind == "segmenter",
    )


def _plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys by which a configuration can name code or another repository."""
    naming_code = ("auto_map", "backbone", "quantization_config", "custom_pipelines")
    return {
        key: _plain_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key not in naming_code and "implementation" not in key
    }


def translate(module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` under the module's own names.

    `save_pretrained` writes other names than a module has, and so does a backbone than its
    classifier. Only `from_pretrained` knows how they correspond.
    """
    own, found = module.state_dict(), dict(tensors)
    if not own.keys() <= found.keys() and not isinstance(module, _WRAPPERS):
        family: Any = type(module)
        with torch.random.fork_rng(devices=[]):
            loaded, report = family.from_pretrained(
                None,
                config=copy.deepcopy(module.config),
                state_dict=dict(tensors),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        missing = report["missing_keys"]
        found = {name: value for name, value in loaded.state_dict().items() if name not in missing}
        # What does not fit is put back, for the strict load to report.
        for name, shape, _ in report["mismatched_keys"]:
            found[name] = tensors.get(name, torch.empty(shape))
        found |= {name: torch.empty(1) for name in report["unexpected_keys"]}
    return {k: v for k, v in found.items() if k in own or _ENDS.isdisjoint(k.split("."))}


def added_to_backbones(module: nn.Module) -> set[str]:
    """The tensors that a backbone has and a classifier's weights may lack."""
    return {name for name in module.state_dict() if _POOLER in name.split(".")}
