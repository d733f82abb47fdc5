"""Messages and progress on stderr: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

SECONDS_BETWEEN_LINES = 10.0


def is_lead_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_lead_process():
        print(message, file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def format_seconds(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(title: str, total: int, unit: str = "samples") -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of finished work."""
    started = last_shown = time.monotonic()
    done = 0
    bar = None
    if sys.stderr.isatty() and is_lead_process():
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        columns = (title, BarColumn(), "{task.description}")
        bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
        task = bar.add_task("", total=total)
        bar.start()

    def advance(amount: int) -> None:
        nonlocal done, last_shown
        done += amount
        now = time.monotonic()
        if done and now - last_shown >= (0.25 if bar else SECONDS_BETWEEN_LINES):
            last_shown = now
            rate = done / (now - started)
            left = format_seconds(max(total - done, 0) / rate)
            status = f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"
            if bar:
                bar.update(task, completed=done, description=status, refresh=True)
            else:
                say(f"{title}: {status}")

    try:
        yield advance
    finally:
        if bar:
            bar.stop()
