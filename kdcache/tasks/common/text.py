"""What the tasks on text share."""

from typing import Any

from torch import Tensor, nn

from kdcache.inputs.text.kind import TEXT
from kdcache.models.text.building import pad_id
from kdcache.padding import PAD
from kdcache.tasks.common.base import Task


def keywords(module: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """As a Hugging Face model takes them."""
    is_padding = inputs == PAD
    return {
        "input_ids": inputs.masked_fill(is_padding, pad_id(module)),
        "attention_mask": (~is_padding).long(),
    }


class TextTask(Task):
    input = TEXT

    def call(self, module: nn.Module, inputs: Tensor) -> Any:
        return module(**keywords(module, inputs))
