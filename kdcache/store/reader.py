"""Strict reads of committed rows: the bytes that were written, or an error."""

import time
from collections.abc import Iterable

import numpy as np

from kdcache.errors import DamagedCacheError, KdcacheError, damaged
from kdcache.specs import Location
from kdcache.store import arrays
from kdcache.store.arrays import Array
from kdcache.store.columns import read_column
from kdcache.store.commits import Commit, Shard, commit_name, read_commit, unit_key
from kdcache.store.files import Files, RemoteFiles, digest, open_files
from kdcache.store.local_copy import LocalCopy
from kdcache.store.manifest import ArraySpec, Manifest, read_manifest
from kdcache.store.table import COLUMNS, SampleTable


class Reader:
    """Safe to share between threads, and to copy into worker processes."""

    def __init__(
        self, files: Files, manifest: Manifest, local_copy: int = 0, commits: Iterable[Commit] = ()
    ) -> None:
        """`commits` stand in for those blocks' records on disk."""
        self.files = files
        self.manifest = manifest
        self._commits: dict[int, Commit] = {commit.block: commit for commit in commits}
        self._ranges: dict[str, list[tuple[int, int]]] = {}
        keeps_copy = local_copy and isinstance(files, RemoteFiles)
        self._copy = LocalCopy(local_copy, job=time.time_ns()) if keeps_copy else None

    @staticmethod
    def open(location: Location, local_copy: int = 0) -> "tuple[Reader, SampleTable]":
        """A cache as its last finished build left it."""
        files = open_files(location)
        while True:
            manifest = read_manifest(files)
            if manifest.ready is None:
                raise KdcacheError(
                    f"The build of {files} is unfinished. Run the same build-cache command again "
                    "to finish it."
                )
            reader = Reader(files, manifest, local_copy)
            try:
                return reader, reader.table()
            except DamagedCacheError:
                if read_manifest(files) == manifest:  # else a builder has just replaced the table
                    raise

    def table(self) -> SampleTable:
        table = SampleTable.from_columns(
            {name: self.column(name) for name in COLUMNS if name in self.manifest.columns}
        )
        if table.blocks(self.manifest.block_size) != self.manifest.planned.blocks:
            raise damaged(self.files, "has a sample table that does not match its manifest")
        return table

    def column(self, name: str) -> Array:
        return read_column(self.files, self.manifest.columns[name])

    def commit(self, block: int) -> Commit:
        if block not in self._commits:
            self._commits[block] = read_commit(self.files, self.manifest, block)
        return self._commits[block]

    def read(self, array: ArraySpec, view: int, start: int, count: int) -> dict[str, Array]:
        """The encoded rows of `count` slots of one block."""
        rows = empty_rows(array, count)
        self.read_into(array, view, start, rows)
        return rows

    def read_into(self, array: ArraySpec, view: int, start: int, out: dict[str, Array]) -> None:
        step = array.chunk_rows
        for part, rows in out.items():
            stop = start + len(rows)
            for first in range(start - start % step, stop, step):
                name, chunk = self._chunk(array, part, view, first)
                low, high = max(first, start), min(first + step, stop)
                target = rows[low - start : high - start]
                whole = (
                    target
                    if len(target) == step
                    else np.zeros_like(rows, shape=(step, *rows.shape[1:]))
                )
                arrays.decode_into(chunk, whole, f"{self.files}/{name}")
                if whole is not target:
                    target[:] = whole[low - first : high - first]

    def check(self, array: ArraySpec, view: int, block: int) -> None:
        """Compare every byte of a unit's shards with their commit record."""
        for part in array.parts:
            for number, shard in enumerate(self._shards(array, part, view, block)):
                slot = block * self.manifest.block_size + number * array.shard_rows
                name = arrays.shard_name(array, part, view, slot)
                ranges = self._index(name, array, shard)
                content = memoryview(self.files.read(name, 0, shard.bytes))
                if [digest(content[start:stop]) for start, stop in ranges] != shard.chunks:
                    raise damaged(f"{self.files}/{name}", "does not match its checksum")

    def is_whole(self, array: ArraySpec, view: int, block: int) -> bool:
        try:
            self.check(array, view, block)
        except DamagedCacheError:
            return False
        return True

    def _shards(self, array: ArraySpec, part: str, view: int, block: int) -> list[Shard]:
        unit = self.commit(block).units.get(unit_key(array, view))
        if unit is None:
            raise damaged(f"{self.files}/{commit_name(block)}", f"lacks {unit_key(array, view)}")
        return unit.shards[part]

    def _index(self, name: str, array: ArraySpec, shard: Shard) -> list[tuple[int, int]]:
        size = self.files.size(name)
        if size != shard.bytes:
            problem = "is missing" if size is None else f"has {size:,} bytes, not {shard.bytes:,}"
            raise damaged(f"{self.files}/{name}", problem)
        index = self.files.read(name, size - arrays.index_bytes(array), size)
        if digest(index) != shard.index:
            raise damaged(f"{self.files}/{name}", "does not match its checksum")
        return arrays.chunk_ranges(index)

    def _chunk(self, array: ArraySpec, part: str, view: int, slot: int) -> tuple[str, bytes]:
        block, row = divmod(slot, self.manifest.block_size)
        shard = self._shards(array, part, view, block)[row // array.shard_rows]
        number = row % array.shard_rows // array.chunk_rows
        name = arrays.shard_name(array, part, view, slot)
        if self._copy and (chunk := self._copy.get(shard.chunks[number])):
            return name, chunk
        if name not in self._ranges:
            self._ranges[name] = self._index(name, array, shard)
        chunk = self.files.read(name, *self._ranges[name][number])
        if digest(chunk) != shard.chunks[number]:
            raise damaged(f"{self.files}/{name}", "does not match its checksum")
        if self._copy:
            self._copy.put(chunk)
        return name, chunk


def empty_rows(array: ArraySpec, count: int) -> dict[str, Array]:
    return {name: np.zeros((count, *part.shape), part.dtype) for name, part in array.parts.items()}
