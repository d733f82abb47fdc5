"""Each contestant has a process of its own, and they take turns."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.commands import MB_OF_MAXRSS

# Each item that it yields is one round's rate, in items a second.
Contestant = Callable[[], Iterator[float]]
_running: list[Iterator[float]] = []


@dataclass(frozen=True)
class Heat:
    title: str
    contestants: dict[str, Contestant]  # the first is compared with each of the others
    shows_memory: bool = True  # a peak includes the lane's own process, which has imported torch


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: dict[str, list[str]]

    def print(self) -> None:
        print(f"\n| {' | '.join([self.title, *self.columns])} |\n|---{'|--:' * len(self.columns)}|")
        for name, cells in self.rows.items():
            print(f"| {' | '.join([name, *cells[: len(self.columns)]])} |", flush=True)


def rates(work: Callable[[], int], at_least: float = 1.5) -> Iterator[float]:
    """`work` returns how many items it did."""
    while True:
        started, done = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < at_least or not done:
            done += work()
        yield done / seconds


def _next_round(contestant: Contestant) -> tuple[float, float]:
    if not _running:
        multiprocessing.set_start_method("fork", force=True)  # a DataLoader's quickest start
        _running.append(contestant())
    rate = next(_running[0])
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return rate, peak * MB_OF_MAXRSS


def race(heat: Heat, rounds: int) -> Table:
    context = multiprocessing.get_context("forkserver")
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in heat.contestants}
    with ExitStack() as stack:
        lanes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in results}
        for _ in range(rounds):
            for name, contestant in heat.contestants.items():
                results[name].append(lanes[name].submit(_next_round, contestant).result())
    medians = {
        name: statistics.median(rate for rate, _ in found) for name, found in results.items()
    }
    first = next(iter(medians.values()))
    rows = {}
    for name, found in results.items():
        digits = 0 if medians[name] > 1000 else 1 if medians[name] > 10 else 2
        median, low, high = (
            f"{x:,.{digits}f}" for x in (medians[name], min(found)[0], max(found)[0])
        )
        ratio, peak = f"{first / medians[name]:.2f}", f"{found[-1][1]:,.0f}"
        rows[name] = [median, f"{low} to {high}", ratio, peak]
    columns = ["median a second", "range", "first row / this", *["peak MB"] * heat.shows_memory]
    return Table(heat.title, columns, rows)
