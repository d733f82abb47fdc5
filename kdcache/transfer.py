"""Copies from the host to a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

HOST = torch.device("cpu")


def staging(device: torch.device) -> torch.device:
    """Where a background thread may put data for `device`. MPS aborts if two threads use it."""
    return device if device.type == "cuda" else HOST


def bound_for(device: torch.device, shape: tuple[int, ...], dtype: DTypeLike) -> torch.Tensor:
    """Empty memory on the host, which `to_device` sends without copying it first."""
    if device.type != "cuda":
        return torch.from_numpy(np.empty(shape, dtype))
    with torch.cuda.device(device):
        return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True)


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory on CUDA, so that the host does not wait for the device."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda" and values.is_cpu:
        # A background thread starts on GPU 0, where pinning would give every rank a context.
        with torch.cuda.device(device):
            return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)
