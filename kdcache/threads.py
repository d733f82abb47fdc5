"""Background work that forwards its errors and stops when its consumer does."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait


def core_count() -> int:
    """This process's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], threaded: bool = True, threads: int = 0
) -> Iterator[R]:
    """Like `map`, in order, with a bounded number of results waiting."""
    threads = threads or core_count()
    if not threaded or threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from map_in(pool, function, items, 2 * threads)


def map_in[T, R](
    pool: Executor, function: Callable[[T], R], items: Iterable[T], most: int
) -> Iterator[R]:
    """An item starts after the result `most` places before it is used. None outlasts the call."""
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) >= most:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)


def share_out(work: Callable[[int], object], count: int, threaded: bool = True) -> None:
    """Call `work` with each number below `count`. A thread takes a whole share of them at once."""
    shares = min(core_count(), count)

    def run(share: int) -> None:
        for number in range(count * share // shares, count * (share + 1) // shares):
            work(number)

    for _ in map_in_threads(run, range(shares), threaded and shares > 1):
        pass


def prefetch[T](items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Iterate in a background thread, with at most `depth` items made or being made ahead."""
    ready: queue.SimpleQueue[tuple[T] | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    stopped = threading.Event()

    def produce() -> None:
        try:
            iterator = iter(items)
            while room.acquire() and not stopped.is_set():
                ready.put((next(iterator),))
        except StopIteration:
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, daemon=True, name="kdcache-prefetch")
    thread.start()
    try:
        while (message := ready.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            room.release()
            yield message[0]
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():  # the collector can run on any thread
            thread.join()


def drain[T](items: Iterable[T], consume: Callable[[T], None], depth: int) -> None:
    """Iterate on this thread and consume on another, in order. The first error stops both."""
    failed = threading.Event()

    def guarded(item: T) -> None:
        if not failed.is_set():
            try:
                consume(item)
            except BaseException:
                failed.set()
                raise

    with ThreadPoolExecutor(1) as pool:
        waiting: deque[Future[None]] = deque()
        for item in items:
            waiting.append(pool.submit(guarded, item))
            while waiting and (len(waiting) > depth or waiting[0].done()):
                waiting.popleft().result()
        for future in waiting:
            future.result()
