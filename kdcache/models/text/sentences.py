"""Models that give one vector for a text, and sentence-transformers' files about them."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdcache.errors import KdcacheError
from kdcache.models.text.tokenizers import library
from kdcache.specs import Dense, Pooling

_MODES = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}
_ACTIVATIONS = {False: "torch.nn.modules.linear.Identity", True: "torch.nn.modules.activation.Tanh"}
_WEIGHTS = "model.safetensors"


class SentenceEncoder(nn.Module):
    def __init__(self, body: Any, pooling: Pooling) -> None:
        super().__init__()
        self.body, self.pooling = body, pooling
        widths = [body.config.hidden_size, *(layer.width for layer in pooling.dense)]
        self.dense = nn.ModuleList(
            nn.Linear(before, layer.width, layer.bias)
            for before, layer in zip(widths, pooling.dense, strict=False)
        )

    @property
    def config(self) -> Any:
        return self.body.config

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Padding is on the right."""
        tokens: Tensor = self.body(input_ids=input_ids, attention_mask=attention_mask)[0]
        padding, counts = attention_mask[..., None] == 0, attention_mask.sum(1, keepdim=True)
        match self.pooling.mode:
            case "mean":
                vectors = tokens.masked_fill(padding, 0).sum(1) / counts
            case "max":
                vectors = tokens.masked_fill(padding, -torch.inf).amax(1)
            case "cls":
                vectors = tokens[:, 0]
            case "lasttoken":
                vectors = tokens.take_along_dim(counts[..., None] - 1, 1)[:, 0]
        for linear, layer in zip(self.dense, self.pooling.dense, strict=True):
            vectors = linear(vectors).tanh() if layer.tanh else linear(vectors)
        return F.normalize(vectors, dim=1) if self.pooling.normalize else vectors


def _find(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found = library().utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _settings(name: str, file: str) -> Any:
    return json.loads(path.read_bytes()) if (path := _find(name, file)) else {}


def read_longest(name: str) -> int | None:
    """The number of tokens that the model was published for."""
    longest: int | None = _settings(name, "sentence_bert_config.json").get("max_seq_length")
    return longest


def read_pooling(name: str, config: Any, with_weights: bool) -> tuple[Pooling, dict[str, Tensor]]:
    """And the weights of its dense layers. With no files, as sentence-transformers would pool."""
    is_causal = any(x.endswith(("CausalLM", "LMHeadModel")) for x in config.architectures or ())
    modes, normalize = ["lasttoken" if is_causal else "mean"], False
    dense, weights = list[Dense](), dict[str, Tensor]()
    for part in _settings(name, "modules.json"):
        kind, folder = part["type"].rpartition(".")[2], part["path"]
        own = _settings(name, f"{folder}/config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            short = {f"pooling_mode_{long}": short for short, long in _MODES.items()}
            flagged = [short.get(k, k) for k in own if k.startswith("pooling_mode_") and own[k]]
            modes = flagged or [own.get("pooling_mode")]
        elif kind == "Normalize":
            normalize = True
        elif (
            kind == "Dense"
            and not normalize
            and own["activation_function"] in _ACTIVATIONS.values()
        ):
            if with_weights:
                if not (file := _find(name, f"{folder}/{_WEIGHTS}")):
                    raise KdcacheError(f"hf:{name} has no {folder}/{_WEIGHTS}. Save it again.")
                found = safetensors.torch.load_file(file)
                weights |= {k.replace("linear", str(len(dense))): v for k, v in found.items()}
            tanh = own["activation_function"] == _ACTIVATIONS[True]
            dense.append(Dense(width=own["out_features"], bias=own["bias"], tanh=tanh))
        elif kind != "Transformer":
            raise KdcacheError(f"hf:{name} has a {kind} module that kdcache cannot follow.")
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        raise KdcacheError(
            f"hf:{name} pools by {modes}. kdcache follows one of: {', '.join(_MODES)}."
        )
    if prompt := _settings(name, "config_sentence_transformers.json").get("default_prompt_name"):
        raise KdcacheError(
            f"hf:{name} puts its prompt '{prompt}' before every text. Write that into the texts, "
            "and save a copy of the model without default_prompt_name."
        )
    width = dense[-1].width if dense else config.hidden_size
    return Pooling(mode=modes[0], normalize=normalize, dense=dense, width=width), weights


def write_modules(encoder: SentenceEncoder, longest: int, folder: Path) -> None:
    """The files beside the body's, by which sentence-transformers opens it."""

    def write(file: str, settings: Any) -> None:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(settings, indent=2))

    pooling, kinds = encoder.pooling, ["Transformer", "Pooling"]
    flags = {f"pooling_mode_{long}": short == pooling.mode for short, long in _MODES.items()}
    write("1_Pooling/config.json", {"word_embedding_dimension": encoder.config.hidden_size} | flags)
    for linear, layer in zip(encoder.dense, pooling.dense, strict=True):
        place = f"{len(kinds)}_Dense"
        sizes = {"in_features": linear.in_features, "out_features": layer.width, "bias": layer.bias}
        write(f"{place}/config.json", sizes | {"activation_function": _ACTIVATIONS[layer.tanh]})
        safetensors.torch.save_file(linear.state_dict(prefix="linear."), folder / place / _WEIGHTS)
        kinds.append("Dense")
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds + ["Normalize"] * pooling.normalize)
    ]
    write("modules.json", modules)
    write("sentence_bert_config.json", {"max_seq_length": longest, "do_lower_case": False})
