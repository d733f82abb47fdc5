"""Running a command in a process of its own, with its time and its peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MB_OF_MAXRSS = 1e-6 if sys.platform == "darwin" else 1024e-6


@dataclass(frozen=True)
class Finished:
    result: Any  # its stdout, as JSON
    seconds: float
    peak_mb: float


def run_python(*arguments: object, code: Path | None = None) -> Finished:
    """`code` is a checkout whose kdcache to use."""
    started, environment = time.perf_counter(), dict(os.environ, PYTHONSAFEPATH="1")
    if code:
        environment["PYTHONPATH"] = str(code)
    with tempfile.TemporaryFile("w+") as messages:
        line = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=messages, env=environment
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            messages.seek(0)
            raise RuntimeError(messages.read())
    seconds = time.perf_counter() - started
    return Finished(json.loads(output), seconds, usage.ru_maxrss * MB_OF_MAXRSS)


def command(*arguments: object, code: Path | None = None, **options: Any) -> Finished:
    line = ["-m", "kdcache", *arguments, "--json"]
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            line += [f"--{name.replace('_', '-')}", *([] if item is True else [item])]
    return run_python(*line, code=code)
