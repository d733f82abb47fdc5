"""Models by name from timm, torchvision and Hugging Face."""

from collections.abc import Callable

from kdcache.errors import KdcacheError, reason
from kdcache.models.hubs import from_timm, from_torchvision, from_transformers
from kdcache.models.model import Architecture, Model
from kdcache.specs import ModelKind

_HUBS: dict[str, Callable[[str, Architecture, ModelKind, bool], Model]] = {
    "timm": from_timm.load,
    "torchvision": from_torchvision.load,
    "hf": from_transformers.load,
}


def is_hub_name(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in _HUBS


def load(wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    hub, _, name = wanted.name.partition(":")
    try:
        return _HUBS[hub](name, wanted, kind, pretrained)
    except KdcacheError:
        raise
    except Exception as error:  # downloads and constructors raise many types
        raise KdcacheError(
            f"Cannot load {wanted.name} ({reason(error)}). Check the name and the connection, or "
            "give a local file with --weights."
        ) from error
