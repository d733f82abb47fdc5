"""Distillation losses as pure functions, `name(student, teacher, ...)`. See docs/losses.md."""

from kdcache.losses.adaptors import BatchTransformer, FeatureAdaptor
from kdcache.losses.features import at, attention_kl, cosine, feature_mse, fitnet, vector
from kdcache.losses.logits import binary_kd, ce, cwd, dist, dkd, kd, sigmoid_kd, soft_ce
from kdcache.losses.relations import pkdt, pkt, rkd, sp
from kdcache.losses.tokens import sparse_kd

__all__ = [
    "BatchTransformer",
    "FeatureAdaptor",
    "at",
    "attention_kl",
    "binary_kd",
    "ce",
    "cosine",
    "cwd",
    "dist",
    "dkd",
    "feature_mse",
    "fitnet",
    "kd",
    "pkdt",
    "pkt",
    "rkd",
    "sigmoid_kd",
    "soft_ce",
    "sp",
    "sparse_kd",
    "vector",
]
