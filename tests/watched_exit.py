"""The command line, which then says how many of gloo's threads outlive its clean-up."""

import atexit
import sys
from pathlib import Path

from kdcache.cli import main


def report():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    sys.stderr.write(f"gloo threads at exit: {sum('gloo' in name for name in names)}\n")


if __name__ == "__main__":
    atexit.register(report)  # the first to be registered is the last to run
    main()
