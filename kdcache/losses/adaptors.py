"""Modules that train with the student to make its features comparable. They are never exported."""

import torch.nn.functional as F
from torch import Tensor, nn


class FeatureAdaptor(nn.Module):
    """A 1x1 convolution and BatchNorm, for maps (N, C, H, W) or vectors (N, C)."""

    def __init__(self, student_channels: int, teacher_channels: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(student_channels, teacher_channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(teacher_channels)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.project(features[:, :, None, None] if features.dim() == 2 else features)
        norm = self.norm
        if maps[:, 0].numel() > 1:
            maps = norm(maps)
        else:  # one value a channel has no batch statistics
            maps = F.batch_norm(maps, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return maps.flatten(1) if features.dim() == 2 else maps  # type: ignore[no-any-return]


class BatchTransformer(nn.Module):
    """One Transformer layer whose tokens are the embeddings of a batch, with a residual path.

    It has no positions, so it does not depend on the batch's order. It starts as the identity.
    """

    def __init__(self, dimensions: int, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.into = nn.Linear(dimensions, width)
        self.layer = nn.TransformerEncoderLayer(
            width, heads, 2 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        self.out = nn.Linear(width, dimensions)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, embeddings: Tensor) -> Tensor:
        context: Tensor = self.out(self.layer(self.into(embeddings)[None])[0])
        return embeddings + context
