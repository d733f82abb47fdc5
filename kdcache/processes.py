"""Forked processes that fill arrays, for work that holds the GIL too long for many threads."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from typing import Any

from numpy.typing import NDArray

from kdcache.errors import reason
from kdcache.progress import say
from kdcache.sharing import SharedArray
from kdcache.threads import core_count, map_in

Arrays = Mapping[str, NDArray[Any]]

_FEWEST_CORES, _MOST_PROCESSES = 6, 32
_ROWS_A_TASK = 4

_job: tuple[Callable[[int], Arrays], Arrays]  # set in each forked process


def are_worth_forking() -> bool:
    """Only Linux forks safely, and a daemon, such as a DataLoader's worker, may not fork at all."""
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return may_fork and core_count() >= _FEWEST_CORES


class Crew:
    """The processes start when first needed, and end when this object or its process does."""

    def __init__(self, make_row: Callable[[int], Arrays]) -> None:
        self._make_row, self._count = make_row, min(max(core_count() - 1, 1), _MOST_PROCESSES)
        self._pool: ProcessPoolExecutor | None = None
        self._has_failed, self._lock = False, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Crew, (self._make_row,)

    def fill(self, arrays: Arrays, numbers: list[int]) -> bool:
        """Put a row in `arrays` for each number. False if the caller has to do that itself."""
        with self._lock:
            try:
                if not self._has_failed:
                    self._fill(arrays, numbers)
            except (BrokenProcessPool, OSError) as error:  # one was killed, or there is no room
                self._has_failed = True
                if self._pool:
                    self._dismissal[1].send(None)
                say(f"Going on in threads, because a helper process failed ({reason(error)}).")
            return not self._has_failed

    def _fill(self, arrays: Arrays, numbers: list[int]) -> None:
        trays = 2 * self._count  # a task has its own until its rows have been copied out
        if self._pool is None:
            self._trays = {
                name: SharedArray((trays, _ROWS_A_TASK, *values.shape[1:]), values.dtype).values
                for name, values in arrays.items()
            }
            context = multiprocessing.get_context("fork")
            self._dismissal = context.Pipe(duplex=False)
            job = self._make_row, self._trays, self._dismissal[0]
            self._pool = ProcessPoolExecutor(self._count, context, _settle_in, job)
        starts = range(0, len(numbers), _ROWS_A_TASK)
        tasks = [(n % trays, numbers[at : at + _ROWS_A_TASK]) for n, at in enumerate(starts)]
        for start, tray in zip(starts, map_in(self._pool, _fill_tray, tasks, trays), strict=True):
            for name, values in arrays.items():
                rows = values[start : start + _ROWS_A_TASK]
                rows[:] = self._trays[name][tray, : len(rows)]


def _settle_in(make_row: Callable[[int], Arrays], trays: Arrays, dismissal: Connection) -> None:
    global _job
    _job = make_row, trays
    gc.freeze()  # collecting one of the parent's CUDA tensors would abort this process
    sys.stdout = sys.stderr = None  # another thread may have held their locks at the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_when_unwanted, args=[dismissal], daemon=True).start()


def _end_when_unwanted(dismissal: Connection) -> None:
    """An orphan would keep the cache's lock, and a pool that half started would never stop."""
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel, dismissal])
    os._exit(0)


def _fill_tray(task: tuple[int, list[int]]) -> int:
    (tray, numbers), (make_row, trays) = task, _job
    for place, number in enumerate(numbers):
        for name, values in make_row(number).items():
            trays[name][tray, place] = values
    return tray
