"""One builder at a time on storage that has no lock that dies with its holder.

The holder rewrites a small file every few seconds. A newcomer that finds one watches it, so no two
clocks need to agree: if it changes, its holder is alive. Storage can create a file on condition
that it is absent, but cannot replace one safely, so a dead holder's successors compete to create
the next file of a numbered series.
"""

import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from kdcache.disk import LOCK, busy
from kdcache.errors import DamagedCacheError, KdcacheError
from kdcache.progress import say

SECONDS_BETWEEN_BEATS = 5.0
_BEATS_MISSED_BY_THE_DEAD = 8
_BEATS_TRUSTED = 3  # a holder that has missed more asks the storage before it writes
_NAME = re.compile(re.escape(LOCK) + r"(?:\.([1-9][0-9]*))?")

Marks = dict[int, bytes]  # the content of each lease file, by its number


class Storage(Protocol):
    def top_level(self) -> list[str]: ...
    def read_whole(self, name: str, limit: int) -> bytes: ...
    def create(self, name: str, content: bytes) -> None: ...
    def write(self, name: str, content: bytes) -> None: ...
    def remove(self, name: str) -> None: ...


def _name(number: int) -> str:
    return f"{LOCK}.{number}" if number else LOCK


def _marks(storage: Storage) -> Marks:
    marks = {}
    for name in storage.top_level():
        if match := _NAME.fullmatch(name):
            number = int(match[1] or 0)
            marks[number] = b""
            with suppress(DamagedCacheError):  # its writer died, or has just removed it
                marks[number] = storage.read_whole(name, 1 << 10)
    return marks


def _wait_out_the_dead(storage: Storage) -> Marks:
    if dead := _marks(storage):
        say(f"A builder left its mark on {storage}. Waiting to see whether it is still running.")
        for _ in range(_BEATS_MISSED_BY_THE_DEAD):
            time.sleep(SECONDS_BETWEEN_BEATS)
            if _marks(storage) != dead:
                raise busy(storage)
    return dead


class Lease:
    def __init__(self, storage: Storage, number: int) -> None:
        self._storage, self._number = storage, number
        self._holder = secrets.token_hex().encode()
        self._renewing = threading.Lock()
        self._lost = False
        # By the wall clock, because the monotonic one stops while a machine sleeps.
        self._renewed = time.time()

    def claim(self, dead: Marks) -> None:
        self._storage.create(_name(self._number), self._beat())
        marks = _marks(self._storage)
        won = self._is_mine(marks.pop(self._number, b""))
        # Any other change is a holder that has woken, or one that came and took another number.
        if not won or not marks.items() <= dead.items():
            raise busy(self._storage)
        for number in marks:
            self._storage.remove(_name(number))

    def renew(self) -> None:
        with self._renewing:
            started = time.time()
            if self._is_held():
                self._storage.write(_name(self._number), self._beat())
                if self._is_held():  # a late beat can cross with a takeover
                    self._renewed = started

    def check(self) -> None:
        """Raise unless no other builder can have taken over."""
        if abs(time.time() - self._renewed) > _BEATS_TRUSTED * SECONDS_BETWEEN_BEATS:
            self.renew()
        if self._lost:
            raise KdcacheError(
                f"This build was out of touch with {self._storage} for so long that another "
                "kdcache process took it over. When that one ends, run the same command again."
            )

    def release(self) -> None:
        if self._is_mine(_marks(self._storage).get(self._number, b"")):
            self._storage.remove(_name(self._number))

    def _is_held(self) -> bool:
        marks = _marks(self._storage)
        if not self._is_mine(marks.get(self._number, b"")) or max(marks) > self._number:
            self._lost = True
        return not self._lost

    def _beat(self) -> bytes:
        return self._holder + secrets.token_hex(8).encode()

    def _is_mine(self, mark: bytes) -> bool:
        return mark.startswith(self._holder)


@contextmanager
def leased(storage: Storage) -> Iterator[Lease]:
    dead = _wait_out_the_dead(storage)
    lease = Lease(storage, max(dead, default=-1) + 1)
    released = threading.Event()

    def keep_beating() -> None:
        while not released.wait(SECONDS_BETWEEN_BEATS):
            with suppress(KdcacheError):  # the build's own writes report an outage
                lease.renew()

    heart = threading.Thread(target=keep_beating, daemon=True, name="kdcache-lease")
    try:
        lease.claim(dead)
        heart.start()
        yield lease
    finally:
        released.set()
        if heart.is_alive():
            heart.join()
        with suppress(KdcacheError):
            lease.release()
