"""Weights on disk: loaded strictly and without running code, saved atomically with a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, reason, some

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
            return _state_dict(torch.load(path, map_location="cpu", weights_only=True)), {}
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


def _state_dict(checkpoint: Any) -> dict[str, Tensor]:
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(checkpoint.get(key), Mapping):
            return dict(checkpoint[key])
    return dict(checkpoint)


def assign(module: nn.Module, tensors: Mapping[str, Tensor], origin: object) -> None:
    expected = module.state_dict()
    for prefix in ("module.", "_orig_mod.", "model."):  # left by DDP, torch.compile and Lightning
        if not expected.keys() & tensors.keys():
            tensors = {name.removeprefix(prefix): value for name, value in tensors.items()}
    reshaped = [
        f"{name} is {tuple(tensors[name].shape)}, not {tuple(value.shape)}"
        for name, value in expected.items()
        if isinstance(tensors.get(name), Tensor) and tensors[name].shape != value.shape
    ]
    try:
        if reshaped:
            raise RuntimeError(some(reshaped, 3))
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise KdcacheError(
            f"The weights in {origin} do not fit the model ({reason(error)}). Check the model's "
            "name, its number of classes and the image size."
        ) from None
