"""Checking rows, writing them and committing each unit, on a thread beside the teacher."""

import math
from collections.abc import Iterable

import numpy as np

from kdcache.build.plan import Plan
from kdcache.build.rows import Rows
from kdcache.errors import KdcacheError
from kdcache.inputs.source import Source
from kdcache.store.commits import Commit, CommitLog, unit_key
from kdcache.store.files import Files
from kdcache.store.manifest import LOGITS, Manifest
from kdcache.store.writer import UnitWriter
from kdcache.threads import drain

_BATCHES_WAITING, _MOST_BATCHES_WAITING = 8, 64
_FLOAT_COPIES = 4  # of an output, between the teacher's layer and its encoding


def bytes_in_flight(manifest: Manifest) -> int:
    """The memory that each row of the teacher's batch takes on its way to the disk."""
    return sum(
        _FLOAT_COPIES * 4 * math.prod(array.shape) + (_BATCHES_WAITING + 2) * array.row_bytes
        for array in manifest.planned.arrays.values()
    )


def batches_waiting(manifest: Manifest, batch_size: int, room: int) -> int:
    """How many may wait for the disk, given `room` bytes beyond those in flight."""
    batch_bytes = batch_size * sum(array.row_bytes for array in manifest.planned.arrays.values())
    return min(_BATCHES_WAITING + room // batch_bytes, _MOST_BATCHES_WAITING)


def check_values(rows: Rows, plan: Plan, source: Source) -> None:
    """Refuse what would otherwise be stored as NaN or infinity."""
    for name, sums in rows.on_host().sums.items():
        if len(bad := np.flatnonzero(~np.isfinite(sums.numpy()))):
            sample = source.name_of(plan.table.keys[rows.samples[bad[0]]])
            raise KdcacheError(
                f"The teacher gave a non-finite value (NaN or infinity) in {name} for {sample}. "
                "Check its weights and --normalize, and --teacher-gives logits if its output is "
                "not always between 0 and 1. On a GPU, try --precision fp32."
            )
        halves = [part.numpy() for part in rows.arrays[name].values() if part.element_size() == 2]
        # An overflowed float16 has all its exponent bits set; testing that is faster than isinf.
        if any(
            a.dtype == np.float16 and (a.view(np.uint16) & 0x7FFF).max() >= 0x7C00 for a in halves
        ):
            option = "--logits" if name == LOGITS else "--feature-encoding"
            raise KdcacheError(
                f"{name} has values beyond 65,504, the range of fp16. Use {option} fp32."
            )


class Sink:
    def __init__(self, files: Files, plan: Plan, source: Source, commits: Iterable[Commit]) -> None:
        self._files, self._plan, self._source = files, plan, source
        self._commits = {commit.block: commit for commit in commits}
        self._logs: dict[int, CommitLog] = {}  # of the one block that is being written
        self._computed = 0
        self._counts = plan.table.rows_by_block(plan.manifest.block_size)
        self._writers: dict[str, UnitWriter] = {}
        self._errors: dict[str, dict[str, float]] = {}

    def write(self, rows: Iterable[Rows], waiting: int = _BATCHES_WAITING) -> int:
        """Returns how many of them the teacher ran on."""
        drain(rows, self._take, waiting)
        self._close_log()
        return self._computed

    def _close_log(self) -> None:
        if self._logs:
            self._logs.popitem()[1].close()

    def _take(self, rows: Rows) -> None:
        check_values(rows, self._plan, self._source)
        self._computed += rows.computed
        manifest = self._plan.manifest
        arrays = manifest.planned.arrays
        for name, parts in rows.arrays.items():
            if name not in self._writers:
                start = rows.block * manifest.block_size
                self._writers[name] = UnitWriter(self._files, arrays[name], rows.view, start)
            self._writers[name].put(rows.positions, {k: v.numpy() for k, v in parts.items()})
        for name, errors in rows.errors.items():
            self._errors[name] = {key: float(value) for key, value in errors.items()}
        if rows.ends_unit:
            if rows.block not in self._logs:
                self._close_log()
                self._logs[rows.block] = CommitLog(self._files, self._commits[rows.block])
            count, holds = int(self._counts[rows.block]), self._plan.work[rows.block].holds
            units = {
                unit_key(arrays[name], rows.view): writer.finish(
                    count, self._errors.get(name, {}), None if arrays[name].per_view else holds
                )
                for name, writer in self._writers.items()
            }
            self._logs[rows.block].add(rows.view, units)
            self._writers, self._errors = {}, {}
