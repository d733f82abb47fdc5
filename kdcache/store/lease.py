"""One builder at a time on storage that has no lock that dies with its holder.

The holder rewrites a small file every few seconds. A newcomer that finds the file watches it, so no
two clocks need to agree: if it changes, its holder is alive.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from kdcache.disk import LOCK, busy
from kdcache.errors import DamagedCacheError, KdcacheError
from kdcache.progress import say

if TYPE_CHECKING:
    from kdcache.store.files import Files

SECONDS_BETWEEN_BEATS = 5.0
_BEATS_MISSED_BY_THE_DEAD = 8


def _beat(files: "Files") -> bytes | None:
    try:
        return files.read_whole(LOCK, 1 << 10)
    except DamagedCacheError:
        return None


def _wait_out_the_dead(files: "Files") -> None:
    if (found := _beat(files)) is None:
        return
    say(f"A builder left its mark on {files}. Waiting to see whether it is still running.")
    for _ in range(_BEATS_MISSED_BY_THE_DEAD):
        time.sleep(SECONDS_BETWEEN_BEATS)
        if _beat(files) != found:
            raise busy(files)


@contextmanager
def leased(files: "Files") -> Iterator[None]:
    _wait_out_the_dead(files)
    released = threading.Event()

    def beat() -> None:
        files.write(LOCK, secrets.token_hex().encode())

    def keep_beating() -> None:
        while not released.wait(SECONDS_BETWEEN_BEATS):
            with suppress(KdcacheError):  # the build's own writes report an outage
                beat()

    beat()
    heart = threading.Thread(target=keep_beating, daemon=True, name="kdcache-lease")
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        with suppress(KdcacheError):
            files.remove(LOCK)
