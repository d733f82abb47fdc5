"""The first batches of a build. They give its size, its time and the teacher's sanity, and nothing
is written until they pass."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kdcache.build.plan import Plan
from kdcache.build.rows import Rows
from kdcache.build.sink import check_values
from kdcache.build.work import is_fitted
from kdcache.inputs.source import Source
from kdcache.store import arrays
from kdcache.store.columns import encode_column
from kdcache.store.manifest import ArraySpec, seal
from kdcache.tasks.common.evidence import Evidence

_ROWS_TO_SIZE, _MOST_ROWS = 32, 2048
_SECONDS_TO_SIZE = 1.0
_MOST_BYTES = 128 << 20
# What the metadata of one array, and a commit record's entries for a shard and a chunk, take.
_METADATA_BYTES, _SHARD_ENTRY_BYTES, _CHUNK_ENTRY_BYTES = 750, 130, 19


class Trial:
    def __init__(self, rows: Iterator[Rows], plan: Plan, source: Source) -> None:
        self._rows, self._plan, self._source = rows, plan, source
        self.taken: list[Rows] = []
        self._arrivals: list[tuple[float, int]] = []  # when, and how many rows had been computed
        self._started = time.perf_counter()
        self._computed = self._bytes = 0

    def _take(self) -> bool:
        if self._bytes > _MOST_BYTES or self._computed >= _MOST_ROWS:
            return False
        if (rows := next(self._rows, None)) is None:
            return False
        check_values(rows, self._plan, self._source)
        self.taken.append(rows)
        self._bytes += sum(part.nbytes for parts in rows.arrays.values() for part in parts.values())
        if rows.sums:
            self._computed += len(rows.positions)
            self._arrivals.append((time.perf_counter(), self._computed))
        return True

    def measure(self) -> None:
        while self._take():
            is_long_enough = time.perf_counter() - self._started > _SECONDS_TO_SIZE
            if self._computed >= _ROWS_TO_SIZE and len(self._arrivals) > 2 and is_long_enough:
                return

    def rows_per_second(self) -> float | None:
        if not self._arrivals:
            return None
        # The first batch also pays for warming up.
        start, before = self._arrivals[0] if len(self._arrivals) > 1 else (self._started, 0)
        return (self._computed - before) / (self._arrivals[-1][0] - start)

    def evidence(self, is_judging: Callable[[], bool]) -> list[Evidence]:
        """Goes on for as long as more is wanted, and the rows can wait in memory."""
        while is_judging() and self._take():
            pass
        return [rows.evidence for rows in self.taken if rows.evidence]

    def emptied(self) -> Iterator[Rows]:
        """The rows that were taken, letting go of each."""
        while self.taken:
            yield self.taken.pop(0)

    def expected_bytes(self) -> tuple[dict[str, int], int, int]:
        """The finished cache's bytes by array, its bytes in all, and those still to be written."""
        manifest, work = self._plan.manifest, self._plan.work
        counts = self._plan.table.rows_by_block(manifest.block_size)
        by_array, to_write = {}, 0
        for name, array in manifest.planned.arrays.items():
            units = [
                u
                for item in work
                for k, u in item.commit.units.items()
                if k.startswith(f"{array.path}/")
            ]
            views = manifest.planned.views if array.per_view else 1
            missing = [
                counts[item.block]
                for item in work
                for view in range(views)
                if name in item.missing.get(view, ()) or (is_fitted(manifest, name) and not units)
            ]
            row_bytes = self._row_bytes(name, array)
            new = sum(rows * row_bytes + _framing(array, rows) for rows in missing)
            by_array[name] = int(new + sum(unit.bytes for unit in units))
            to_write += int(new)
        columns = [encode_column(*item)[0].bytes for item in self._plan.table.to_columns().items()]
        parts = sum(len(array.parts) for array in manifest.planned.arrays.values())
        fixed = (
            2 * (len(seal(manifest)) + sum(columns)) + (parts + 2 * len(columns)) * _METADATA_BYTES
        )
        return by_array, sum(by_array.values()) + fixed, to_write

    def _row_bytes(self, name: str, array: ArraySpec) -> float:
        seen: list[Any] = [rows.arrays[name] for rows in self.taken if rows.arrays.get(name)]
        if not seen:
            return array.row_bytes
        total = 0.0
        for part in array.parts:
            values = np.ascontiguousarray(np.concatenate([parts[part].numpy() for parts in seen]))
            chunks = np.split(values, range(array.chunk_rows, len(values), array.chunk_rows))
            total += sum(len(arrays.ZSTD.encode(chunk)) for chunk in chunks) / len(values)
        return total


def _framing(array: ArraySpec, rows: int) -> int:
    chunks = array.shard_rows // array.chunk_rows
    shard = (
        arrays.index_bytes(array)
        + _SHARD_ENTRY_BYTES
        + chunks * (_CHUNK_ENTRY_BYTES + arrays.CRC_BYTES)
    )
    return int(-(-rows // array.shard_rows) * len(array.parts) * shard)
