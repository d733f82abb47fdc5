"""From a text to its row of token ids. A text has one view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.errors import KdcacheError
from kdcache.inputs.base import Loader, Planes, Viewer
from kdcache.inputs.source import Array, Content, Source, UnreadableError
from kdcache.inputs.text.encoding import encode
from kdcache.padding import PAD
from kdcache.specs import Tokenizing, Witness

TOKENS, NEXT_TOKENS = "input_ids", "next_tokens"


@dataclass(frozen=True)
class TextViewer(Viewer[Tokenizing]):
    plane = TOKENS
    preprocessing: Tokenizing
    width, varies, mix_group = 1, False, 1

    @property
    def sample_bytes(self) -> int:
        return 8 * self.preprocessing.max_length

    input_bytes = sample_bytes

    def lengths(self, sizes: Array) -> Array:
        return sizes[:, 1]

    def can_render(self, other: Viewer[Tokenizing]) -> bool:
        return self.preprocessing.as_options == other.preprocessing.as_options

    def decode(self, source: Source, key: str, content: Content) -> dict[str, Array]:
        if isinstance(content, bytes):
            [(ids, _)] = encode([content.decode()], self.preprocessing)
            if not ids:
                raise UnreadableError("has no tokens")
            content = np.array([ids], np.int32)
        gap = self.preprocessing.max_length - content.shape[1]
        rows = np.pad(content, ((0, 0), (0, gap)), constant_values=PAD)
        return dict(zip((TOKENS, NEXT_TOKENS), rows, strict=False))

    def draw(self, rng: Any, sizes: Array, positions: Array | None = None) -> Array:
        return np.zeros((len(sizes), self.width), np.float32)

    def jitter(self, parameters: Array, rng: Any) -> Array:
        raise KdcacheError("--jitter shifts images, not text. Drop it.")

    def mixing(self, parameters: Array) -> tuple[Array, Array]:
        return np.zeros(len(parameters), np.int64), np.zeros(len(parameters), np.float32)

    def render(self, planes: Planes, parameters: Array, layout: torch.memory_format) -> Tensor:
        return planes[TOKENS].long()

    def annotations(
        self, planes: Planes, parameters: Array, label_map: Sequence[int]
    ) -> dict[str, Tensor]:
        return {NEXT_TOKENS: planes[NEXT_TOKENS].long()} if NEXT_TOKENS in planes else {}

    def make_witnesses(self, samples: Array, sizes: Array, load: Loader) -> list[Witness]:
        """None are needed, since the cache holds the ids themselves."""
        return []

    def check_witnesses(
        self, witnesses: Sequence[Witness], keys: Sequence[str], load: Loader
    ) -> None:
        pass
