"""Where and how a model runs: device, precision and memory layout."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype = torch.float32

    @staticmethod
    def choose(device: str | None, precision: str = "fp32", training: bool = False) -> "Placement":
        chosen = choose_device(device)
        if precision == "auto" and chosen.type == "cuda":
            # Training needs bfloat16's range. Targets need float16's three extra bits.
            precision = "bf16" if training and has_fast_bf16(chosen) else "fp16"
        return Placement(chosen, _DTYPES.get(precision, torch.float32))

    def autocast(self) -> AbstractContextManager[Any]:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def latency_ms(self, call: Callable[[], object]) -> float:
        """The median of a few calls, after one to warm up."""
        seconds: list[float] = []
        while len(seconds) < 2 or (sum(seconds) < 0.25 and len(seconds) < 20):
            started = time.perf_counter()
            call()
            self.synchronize()
            seconds.append(time.perf_counter() - started)
        return 1000 * statistics.median(seconds[1:])


def choose_device(name: str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name in (None, "auto"):
        name = next(kind for kind, there in present.items() if there)
    kind, _, index = str(name).partition(":")
    if not present.get(kind) or not (index or "0").isdecimal():
        kinds = ", ".join(kind for kind, there in present.items() if there)
        raise KdcacheError(f"The device '{name}' is not available. Use --device with: {kinds}.")
    if kind != "cuda":
        return torch.device(kind)
    # Settled here, since a background thread would take a bare "cuda" for GPU 0.
    index = index or str(torch.cuda.current_device() or os.environ.get("LOCAL_RANK", "0"))
    if int(index) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise KdcacheError(f"There is no cuda:{index}: this machine has {count} GPUs.")
    return torch.device("cuda", int(index))


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also says yes on a CPU with plain AVX-512, where it emulates.
    is_native = torch.cpu._is_avx512_bf16_supported() or platform.machine() == "aarch64"
    return is_native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_out_of_memory(error: BaseException) -> bool:
    """MPS and the CPU raise a plain RuntimeError."""
    marks = ("out of memory", "can't allocate memory")
    is_plain = isinstance(error, RuntimeError) and any(mark in str(error) for mark in marks)
    return is_plain or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """`eval()` without gradients, and afterwards each submodule's mode as it was."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        try:
            module.eval()
        except NotImplementedError:  # an exported program keeps the mode it was exported in
            modes = []
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Hand a module back on the device, in the layout and in the precision that it came in."""
    originals = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        with evaluating(module):
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def widen(module: nn.Module) -> None:
    """To float32, whatever precision the weights came in. Autocast narrows them where that pays."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.float()


def move(module: nn.Module, device: torch.device, layout: torch.memory_format) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        form = layout if tensor.dim() == 4 else torch.preserve_format
        tensor.data = tensor.data.to(device, memory_format=form)


def place(
    module: nn.Module, call: Callable[[Tensor], object], inputs: Tensor
) -> torch.memory_format:
    """Move a module to the device of `inputs`, channels-last unless its code cannot take that."""
    if inputs.device.type != "mps":
        move(module, inputs.device, torch.channels_last)
        try:
            with evaluating(module):
                call(laid_out(inputs, torch.channels_last))
            return torch.channels_last
        except RuntimeError:  # such as a .view() that needs contiguous maps
            pass
    move(module, inputs.device, torch.contiguous_format)
    return torch.contiguous_format


def laid_out(inputs: Tensor, layout: torch.memory_format) -> Tensor:
    # Not .contiguous(): with one channel it keeps strides that convolutions read as channels-last.
    if layout == torch.contiguous_format:
        return inputs.contiguous().flatten().view(inputs.shape)
    return inputs.contiguous(memory_format=layout) if inputs.dim() == 4 else inputs
