"""Process-wide settings. They belong to the command line, never to `import kdcache`."""

import gc
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from kdcache.memory import keep_freed_memory


def tune_process() -> None:
    """Call after the workflow has been imported."""
    warnings.filterwarnings("ignore", module="PIL")  # what matters in an image becomes an error
    if torch := sys.modules.get("torch"):
        keep_freed_memory()
        gc.freeze()  # the collector need not walk torch's objects again and again
        torch.backends.cudnn.benchmark = True


@contextmanager
def stdout_kept_clear() -> Iterator[None]:
    """stdout is the result's, whatever a model or a compiled library such as gloo prints."""
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(own, 1)
        os.close(own)
