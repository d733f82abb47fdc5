"""Offline teacher-cache distillation. Names load on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kdcache.errors import DamagedCacheError as DamagedCacheError
from kdcache.errors import KdcacheError as KdcacheError

if TYPE_CHECKING:
    from kdcache import losses as losses
    from kdcache.inputs.batch import Batch as Batch
    from kdcache.memory import keep_freed_memory as keep_freed_memory
    from kdcache.stream.dataset import CachedDataset as CachedDataset
    from kdcache.training.layer_loss import LayerLoss as LayerLoss
    from kdcache.workflows.build import build_cache as build_cache
    from kdcache.workflows.demo import demo as demo
    from kdcache.workflows.distill import distill as distill
    from kdcache.workflows.evaluate import evaluate as evaluate
    from kdcache.workflows.export import export as export
    from kdcache.workflows.inspect import inspect as inspect
    from kdcache.workflows.layers import layers as layers
    from kdcache.workflows.predict import predict as predict
    from kdcache.workflows.student import load_student as load_student
    from kdcache.workflows.sweep import sweep as sweep
    from kdcache.workflows.train import train as train
    from kdcache.workflows.verify import verify as verify

_MODULES = {
    "Batch": "inputs.batch",
    "CachedDataset": "stream.dataset",
    "LayerLoss": "training.layer_loss",
    "build_cache": "workflows.build",
    "demo": "workflows.demo",
    "distill": "workflows.distill",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "inspect": "workflows.inspect",
    "keep_freed_memory": "memory",
    "layers": "workflows.layers",
    "load_student": "workflows.student",
    "predict": "workflows.predict",
    "sweep": "workflows.sweep",
    "train": "workflows.train",
    "verify": "workflows.verify",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("kdcache.losses")
    if name in _MODULES:
        return getattr(import_module(f"kdcache.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'kdcache' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_MODULES, "DamagedCacheError", "KdcacheError", "losses"]
