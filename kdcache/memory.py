"""An allocator setting. The command line makes it; a Python program may ask for it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Stop glibc returning each large tensor to the system, only to fault it in again next step.

    It speeds up work on the CPU. The process then stays at its peak size until it ends.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # other threads' arenas cannot hold large blocks without mmap
