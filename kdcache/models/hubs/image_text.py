"""CLIP and SigLIP: the image tower is the model, and the text tower makes a head from prompts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdcache.errors import KdcacheError, import_extra, reason

MODEL_TYPES = ("clip", "siglip")
TEXT_PARTS = ("text_model", "text_projection", "logit_scale", "logit_bias")
_PROMPTS_AT_ONCE = 64


class ImageTower(nn.Module):
    def __init__(self, both: Any) -> None:
        super().__init__()
        self.vision_model = both.vision_model
        self.visual_projection = getattr(both, "visual_projection", nn.Identity())

    def forward(self, images: Tensor) -> Tensor:
        embedding: Tensor = self.visual_projection(self.vision_model(images).pooler_output)
        return embedding


@torch.no_grad()
def zero_shot(name: str, both: Any, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
    tokenizer, project = _tokenizer(name), getattr(both, "text_projection", nn.Identity())
    embeddings = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        # SigLIP reads the last position, so it needs the padding that it was trained with.
        tokens = tokenizer(
            list(prompts[start : start + _PROMPTS_AT_ONCE]),
            padding="max_length",
            truncation=True,
            max_length=both.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        text = both.text_model(tokens["input_ids"], attention_mask=tokens.get("attention_mask"))
        embeddings.append(project(text.pooler_output))
    weight = F.normalize(torch.cat(embeddings)).T * both.logit_scale.exp()
    return weight, torch.zeros(len(prompts)) + getattr(both, "logit_bias", 0.0)


def _tokenizer(name: str) -> Any:
    transformers = import_extra("transformers", "hf")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # With no files to read, transformers makes one that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("its vocabulary is empty")
    except ImportError as error:  # SigLIP's needs sentencepiece
        raise KdcacheError(
            f"The tokenizer of hf:{name} needs another package ({reason(error)}). In the kdcache "
            "source folder, run: pip install '.[hf]'"
        ) from error
    except Exception as error:  # each kind of tokenizer has its own error types
        raise KdcacheError(
            f"Cannot load the tokenizer of hf:{name} ({reason(error)}), which reads the prompts. "
            "Save it beside the model with processor.save_pretrained, or use --head probe."
        ) from error
    return tokenizer
