"""A size-capped copy of a remote cache's chunks on the local disk."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from kdcache.store.files import digest


class LocalCopy:
    """Chunks are named by their digest, so a stale or damaged copy is simply a miss.

    When the folder is full, chunks that an earlier job fetched make way, oldest first. This job's
    own stay: epochs read in cycles, so evicting them would evict each just before its next use.
    """

    def __init__(self, limit: int, job: int) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(os.environ.get("KDCACHE_LOCAL_COPY") or home / "kdcache")
        self.limit = limit
        self.job = job

    def get(self, expected: str) -> bytes | None:
        with suppress(OSError):
            if (
                expected.isalnum()
                and digest(chunk := self._path(expected).read_bytes()) == expected
            ):
                return chunk
        return None

    def put(self, chunk: bytes) -> None:
        # The copy only saves time: if its disk is full or busy, the reader downloads again.
        with suppress(OSError, sqlite3.OperationalError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.folder / "ledger.sqlite", timeout=30)) as ledger:
                ledger.executescript(
                    "PRAGMA synchronous = OFF;"
                    "CREATE TABLE IF NOT EXISTS chunks (name TEXT PRIMARY KEY, bytes INT, job INT);"
                    "BEGIN IMMEDIATE;"
                )
                if self._make_room(ledger, len(chunk)):
                    row = (digest(chunk), len(chunk), self.job)
                    ledger.execute("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?)", row)
                    self._path(digest(chunk)).write_bytes(chunk)
                ledger.commit()

    def _make_room(self, ledger: sqlite3.Connection, size: int) -> bool:
        excess = ledger.execute("SELECT TOTAL(bytes) FROM chunks").fetchone()[0] + size - self.limit
        while excess > 0:
            query = "SELECT name, bytes FROM chunks WHERE job != ? ORDER BY rowid LIMIT 1"
            if (oldest := ledger.execute(query, (self.job,)).fetchone()) is None:
                return False
            self._path(oldest[0]).unlink(missing_ok=True)
            ledger.execute("DELETE FROM chunks WHERE name = ?", (oldest[0],))
            excess -= oldest[1]
        return True

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.chunk"
