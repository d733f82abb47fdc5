"""Arrays that a process shares with its children."""

import ctypes
import math
import mmap
import os
import sys
import weakref
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CLOSE_ON_EXEC = 1


class SharedArray:
    """Zeros that take memory only when touched, and no /dev/shm.

    A forked child shares them, and on Linux so does one that is spawned or comes from a fork
    server. Any other copy starts as zeros again.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], inherited: Any = None) -> None:
        count = math.prod(shape)
        size = max(count * dtype.itemsize, 1)
        self._file = inherited.detach() if inherited else _file_in_memory(size)
        if self._file >= 0:
            weakref.finalize(self, os.close, self._file)
        memory = mmap.mmap(self._file, size)
        self.values: NDArray[Any] = np.frombuffer(memory, dtype, count).reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        is_inherited = self._file >= 0 and get_spawning_popen() is not None
        file = reduction.DupFd(self._file) if is_inherited else None
        return SharedArray, (self.values.shape, self.values.dtype, file)


def _file_in_memory(size: int) -> int:
    """Or -1, which mmap takes for memory without a file. conda's Python lacks `os.memfd_create`."""
    if sys.platform != "linux":
        return -1
    file: int = ctypes.CDLL(None).memfd_create(b"kdcache", _CLOSE_ON_EXEC)
    if file >= 0:
        try:
            os.ftruncate(file, size)
        except OSError:  # `ulimit -f` holds for files in memory too
            os.close(file)
            return -1
    return file
