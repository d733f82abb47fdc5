"""Classifiers, sentence encoders and language models, from the hub or a run's configuration."""

import copy
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kdcache.errors import KdcacheError
from kdcache.models.describing import describe
from kdcache.models.model import Architecture, Model
from kdcache.models.text import sentences, tokenizers
from kdcache.models.text.sentences import SentenceEncoder
from kdcache.specs import Dense, ModelKind, Pooling, Tokenizing

KINDS = ("text classifier", "text encoder", "language model")


def tokenizing_of(name: str, kind: ModelKind) -> Tokenizing:
    config = tokenizers.library().AutoConfig.from_pretrained(name, trust_remote_code=False)
    found = tokenizers.fetch(name, max(getattr(config, "max_position_embeddings", None) or 0, 0))
    published = sentences.read_longest(name) if kind == "text encoder" else None
    return found.model_copy(update={"max_length": min(published or found.limit, found.limit)})


def build(name: str, config: Any, wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    transformers = tokenizers.library()
    if config.is_encoder_decoder:
        raise KdcacheError(f"hf:{name} has an encoder and a decoder. Choose a model with just one.")
    has_head = any(x.endswith("SequenceClassification") for x in config.architectures or ())
    same_count = wanted.classes in (None, config.num_labels)
    if kind == "text classifier" and wanted.classes:
        config.num_labels = wanted.classes
    is_classifier = kind == "text classifier" and bool(
        has_head if wanted.classes is None else wanted.classes
    )
    if is_classifier and wanted.classes:
        config.problem_type = None
    is_encoder = kind != "language model" and not is_classifier
    auto = transformers.AutoModelForCausalLM if kind == "language model" else transformers.AutoModel
    auto = transformers.AutoModelForSequenceClassification if is_classifier else auto
    config.use_cache = False
    if is_classifier and getattr(config, "pad_token_id", None) is None:
        # A decoder reads its answer at the last token that is not this one.
        config.pad_token_id = np.ravel(config.eos_token_id or 0).tolist()[0]
    missing = []
    if pretrained:
        if Path(name).is_dir() and not any(Path(name).glob("*model*.[sb]*")):
            raise KdcacheError(f"{name} has no weights. As a student, drop --pretrained.")
        module, report = auto.from_pretrained(
            name,
            config=config,
            trust_remote_code=False,
            ignore_mismatched_sizes=is_classifier and bool(wanted.classes),
            output_loading_info=True,
        )
        missing = sorted(x for x in report["missing_keys"] if not (is_encoder and "pooler." in x))
        if missing and not (is_classifier and wanted.classes):
            raise KdcacheError(
                f"hf:{name} lacks weights for {missing[0]}, which would be random. Choose a model "
                f"that was trained as a {kind}."
            )
    else:
        module = auto.from_config(config, trust_remote_code=False)
    described, pooling = describe(module.float(), wanted), wanted.pooling
    if is_encoder:
        pooling, weights = (
            (pooling, {}) if pooling else sentences.read_pooling(name, config, pretrained)
        )
        module = SentenceEncoder(module, pooling)
        module.dense.load_state_dict(weights, strict=bool(weights))
    published = pretrained and is_classifier and has_head and same_count and not missing
    return Model(
        module,
        wanted.model_copy(update={"hub_config": _as_data(config), "pooling": pooling}),
        class_names=described.class_names if published else None,
        trained_on=described.trained_on if is_classifier and same_count else None,
        headless=is_encoder,
        has_head=is_classifier,
        has_published_head=published,
    )


def _as_data(config: Any) -> Any:
    return json.loads(config.to_json_string(use_diff=False))


def body_of(module: nn.Module) -> Any:
    """The Hugging Face model itself."""
    return module.body if isinstance(module, SentenceEncoder) else module


def pooled_like(model: Model, teacher: Pooling, seed: int) -> Model:
    """An encoder whose vectors can stand in for the teacher's."""
    own, body = model.architecture.pooling, body_of(model.module)
    if own and own.model_copy(update={"dense": teacher.dense}) == teacher:
        return model
    widens = body.config.hidden_size != teacher.width
    pooling = teacher.model_copy(update={"dense": (Dense(width=teacher.width),) * widens})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = SentenceEncoder(body, pooling)
    architecture = model.architecture.model_copy(update={"pooling": pooling})
    return replace(model, module=module, architecture=architecture)


def with_layers(model: Model, count: int) -> Model:
    """With `count` of its layers, evenly spread from the first to the last."""
    body = body_of(model.module)
    config, total = copy.deepcopy(body.config), body.config.num_hidden_layers
    if count > total:
        raise KdcacheError(f"{model.name} has only {total} layers. Lower --student-layers.")
    kept = np.linspace(0, total - 1, count).round().astype(int).tolist()
    for key, value in config.to_dict().items():
        if "layer" in key and isinstance(value, list) and len(value) == total:
            setattr(config, key, [value[layer] for layer in kept])
    config.num_hidden_layers = count
    with torch.random.fork_rng(devices=[]):
        thin = type(body)(config)
    stacks = [
        path
        for path, part in body.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) == total
    ]
    numbered = re.compile(rf"^({re.escape(stacks[0]) if stacks else '$'})\.(\d+)")
    weights = body.state_dict()
    thin.load_state_dict(
        {
            name: weights[numbered.sub(lambda found: f"{found[1]}.{kept[int(found[2])]}", name)]
            for name in thin.state_dict()
        }
    )
    if isinstance(model.module, SentenceEncoder):
        thin = SentenceEncoder(thin, model.module.pooling)
        thin.dense.load_state_dict(model.module.dense.state_dict())
    architecture = model.architecture.model_copy(update={"hub_config": _as_data(config)})
    return replace(model, module=thin, architecture=architecture)


def save(model: Model, tokenizing: Tokenizing, folder: Path) -> None:
    """As a folder that transformers opens, and for an encoder sentence-transformers too."""
    body = body_of(model.module)
    if names := model.class_names:
        body.config.id2label = dict(enumerate(names))
        body.config.label2id = {name: number for number, name in enumerate(names)}
    body.config.use_cache = True
    body.save_pretrained(folder)
    tokenizers.write_files(tokenizing.files, folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_bytes())
    if isinstance(model.module, SentenceEncoder):
        sentences.write_modules(model.module, tokenizing.max_length, folder)
    if model.has_head or model.architecture.pooling:  # so that long texts are cut as in training
        settings["model_max_length"] = tokenizing.max_length
        pad = tokenizers.restore(tokenizing).convert_ids_to_tokens(pad_id(body))
        path.write_text(json.dumps(settings | {"pad_token": settings.get("pad_token") or pad}))


def pad_id(module: Any) -> int:
    return getattr(module.config, "pad_token_id", None) or 0
