"""Weights on disk: loaded strictly and without running code, saved atomically with a checksum."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, reason, some
from kdcache.models.checkpoints import read_pickle
from kdcache.models.heads import auxiliary_names

_NOTES = "kdcache"


def fingerprint(tensors: Mapping[str, Any]) -> str:
    """A digest of names and values, whatever their device and memory layout."""
    hasher = xxhash.xxh3_64()
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
            hasher.update(name.encode())
            hasher.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _checksum(tensors: Mapping[str, Tensor], notes: str) -> str:
    return xxhash.xxh3_64_hexdigest((fingerprint(tensors) + notes).encode())


def save_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    notes: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
) -> None:
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps(notes)
    metadata = {**(metadata or {}), _NOTES: text, "kdcache_checksum": _checksum(plain, text)}
    write_atomically(path, safetensors.torch.save(plain, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A state dict, and the notes that `save_tensors` put with it."""
    if not path.is_file():
        raise KdcacheError(f"There is no weights file at {path}. Check the path.")
    try:
        if path.suffix != ".safetensors":
            return read_pickle(path), {}
        with safetensors.safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
    except Exception as error:  # each format has its own error types
        raise KdcacheError(
            f"Cannot load {path} ({type(error).__name__}). It must be a whole safetensors file, or "
            "a state dict from torch.save(model.state_dict()); pickled objects are not run."
        ) from error
    if _NOTES not in metadata:
        return tensors, {}
    if metadata.get("kdcache_checksum") != _checksum(tensors, metadata[_NOTES]):
        raise KdcacheError(f"{path} does not match its checksum. Restore it from a copy.")
    return tensors, json.loads(metadata[_NOTES])


def load_strictly(
    module: nn.Module, tensors: Mapping[str, Tensor], origin: object, skip: Collection[str] = ()
) -> None:
    """The names in `skip` keep the values that they have."""
    own = module.state_dict()
    given = {name: value for name, value in tensors.items() if name not in skip}
    # No prediction reads an auxiliary head or a count of batches, so they load only if they fit.
    counters = (name for name in own if name.endswith(".num_batches_tracked"))
    optional = {*auxiliary_names(module, [*own, *given]), *counters}
    reshaped = [
        name
        for name, value in own.items()
        if isinstance(given.get(name), Tensor) and given[name].shape != value.shape
    ]
    for name in optional:
        if name in reshaped or name not in own:
            given.pop(name, None)
    given = {name: own[name] for name in (*optional, *skip) if name in own} | given
    if problems := [
        f"{name} is {tuple(tensors[name].shape)}, not {tuple(own[name].shape)}"
        for name in reshaped
        if name not in optional
    ]:
        raise misfit(origin, some(problems, 3))
    if own.keys() <= given.keys():
        # `own` carries each layer's version. Without it, layers translate the names of old files.
        own.update(given)
        given = own
    try:
        module.load_state_dict(given)
    except (RuntimeError, ValueError) as error:
        raise misfit(origin, reason(error)) from None


def misfit(origin: object, problem: str) -> KdcacheError:
    return KdcacheError(
        f"The weights in {origin} do not fit the model ({problem}). Check the model's name, its "
        "number of classes and --image-size."
    )
