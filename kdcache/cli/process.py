"""Process-wide settings. They belong to the command line, never to `import kdcache`."""

import gc
import sys
import warnings

from kdcache.memory import keep_freed_memory


def tune_process() -> None:
    """Call after the workflow has been imported."""
    warnings.filterwarnings("ignore", module="PIL")  # what matters in an image becomes an error
    if torch := sys.modules.get("torch"):
        keep_freed_memory()
        gc.freeze()  # the collector need not walk torch's objects again and again
        torch.backends.cudnn.benchmark = True
