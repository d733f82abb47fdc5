"""Process-wide settings. They belong to the command line, never to `import kdcache`."""

import ctypes
import gc
import platform
import sys
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and faults it in again later."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # other threads' arenas cannot hold large blocks without mmap


def tune_process() -> None:
    """Call after the workflow has been imported."""
    warnings.filterwarnings("ignore", module="PIL")  # what matters in an image becomes an error
    if torch := sys.modules.get("torch"):
        keep_freed_memory()
        gc.freeze()  # the collector need not walk torch's objects again and again
        torch.backends.cudnn.benchmark = True
