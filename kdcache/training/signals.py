"""Stopping a run at a point of its own choosing."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first SIGTERM or Ctrl-C sets the event. A second acts as usual."""
    requested = threading.Event()

    def request(number: int, frame: object) -> None:
        requested.set()
        signal.signal(number, previous[signal.Signals(number)])

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
