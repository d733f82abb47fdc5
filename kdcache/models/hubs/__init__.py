"""Models by name from timm, torchvision and Hugging Face."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kdcache.errors import KdcacheError, reason
from kdcache.models.hubs import from_timm, from_torchvision, from_transformers
from kdcache.models.model import Architecture, Model
from kdcache.models.text import building as text
from kdcache.specs import ModelKind, Tokenizing

_HUBS: dict[str, Callable[[str, Architecture, ModelKind, bool], Model]] = {
    "timm": from_timm.load,
    "torchvision": from_torchvision.load,
    "hf": from_transformers.load,
}


def is_hub_name(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in _HUBS


def load(wanted: Architecture, kind: ModelKind, pretrained: bool) -> Model:
    hub, _, name = wanted.name.partition(":")
    with _explained(wanted.name):
        return _HUBS[hub](name, wanted, kind, pretrained)


def load_tokenizing(name: str, kind: ModelKind) -> Tokenizing:
    with _explained(name):
        return text.tokenizing_of(name.removeprefix("hf:"), kind)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except KdcacheError:
        raise
    except Exception as error:  # downloads and constructors raise many types
        raise KdcacheError(
            f"Cannot load {name} ({reason(error)}). Check the name and the connection, or give a "
            "local file with --weights."
        ) from error
