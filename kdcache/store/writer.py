"""Writes: shards first, then the commit record, and the manifest last."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from kdcache.disk import PARTIAL
from kdcache.errors import DamagedCacheError
from kdcache.store import arrays
from kdcache.store.arrays import GROUP, METADATA, Array
from kdcache.store.columns import encode_column, write_column
from kdcache.store.commits import FOLDER, Shard, Unit, read_commit, write_commit
from kdcache.store.files import Files, digest
from kdcache.store.manifest import (
    BACKUP,
    MANIFEST,
    ArraySpec,
    Extent,
    Manifest,
    seal,
    write_manifest,
)
from kdcache.store.reader import empty_rows

_COLUMN = re.compile(r"(samples|keys|values|probe|validation|moments)[\w.-]*-[0-9a-f]{16}")


class UnitWriter:
    """Collects one array's rows of one block and view, and writes each shard whole as it fills."""

    def __init__(self, files: Files, array: ArraySpec, view: int, first_slot: int) -> None:
        self._files, self._array, self._view, self._first_slot = files, array, view, first_slot
        self._shards: dict[str, list[Shard]] = {part: [] for part in array.parts}
        self._buffer = empty_rows(array, array.shard_rows)
        self._buffer_start = 0

    def put(self, positions: Array, rows: Mapping[str, Array]) -> None:
        """`positions` count from the block's start, and rise. Rows never put stay zero."""
        done = 0
        while done < len(positions):
            stop = int(positions.searchsorted(self._buffer_start + self._array.shard_rows))
            for part, values in rows.items():
                self._buffer[part][positions[done:stop] - self._buffer_start] = values[done:stop]
            done = stop
            if done < len(positions):
                self._flush()

    def finish(self, rows: int, errors: dict[str, float], holds: str | None) -> Unit:
        while self._buffer_start < rows:
            self._flush()
        return Unit(rows=rows, shards=self._shards, errors=errors, holds=holds)

    def _flush(self) -> None:
        array, slot = self._array, self._first_slot + self._buffer_start
        for part, values in self._buffer.items():
            metadata = arrays.part_metadata(array, part, 1, array.shard_rows)
            content = arrays.encode(metadata, values[None])
            self._files.write(arrays.shard_name(array, part, self._view, slot), content)
            index = content[-arrays.index_bytes(array) :]
            chunks = [digest(memoryview(content)[a:b]) for a, b in arrays.chunk_ranges(index)]
            self._shards[part].append(Shard(bytes=len(content), index=digest(index), chunks=chunks))
        self._buffer = empty_rows(array, array.shard_rows)
        self._buffer_start += array.shard_rows


def publish(
    files: Files, manifest: Manifest, columns: Mapping[str, Array], previous: Manifest | None
) -> Manifest:
    """Switch the cache to `manifest` and `columns` in one step, then remove what that outdates."""
    encoded = {name: encode_column(name, values) for name, values in columns.items()}
    manifest = manifest.model_copy(update={"columns": {n: c for n, (c, _) in encoded.items()}})
    if previous is None:
        files.write(MANIFEST, seal(manifest))  # marks the folder as a cache before all else
    for column, chunk in encoded.values():
        write_column(files, column, chunk)
    files.write(METADATA, json.dumps(GROUP).encode())
    plan = manifest.planned
    for array in plan.arrays.values():
        for part in array.parts:
            slots = plan.blocks * manifest.block_size
            metadata = arrays.part_metadata(array, part, plan.views, slots)
            files.write(f"{array.path}.{part}/{METADATA}", json.dumps(metadata).encode())
    write_manifest(files, manifest)
    for column in previous.columns.values() if previous else ():
        if column not in manifest.columns.values():
            files.remove(column.path)
            files.remove(BACKUP + column.path)
    return manifest


def remove_unused(files: Files, manifest: Manifest, last_ready: Extent | None) -> None:
    """Remove what was begun and given up, or replaced before the last build.

    The arrays of `last_ready` stay for one more build, since a reader may still have them open.
    """
    used = [array for e in (manifest.planned, last_ready) if e for array in e.arrays.values()]
    parts = {f"{array.path}.{part}" for array in used for part in array.parts}
    columns = {column.path for column in manifest.columns.values()}
    for prefix, names in (("", files.top_level()), (BACKUP, files.names_in(BACKUP.rstrip("/")))):
        for name in set(names) - parts - columns:
            if name.endswith(PARTIAL) or _COLUMN.fullmatch(name) or _is_part(files, name):
                files.remove(prefix + name)
    for folder in (*parts, FOLDER):
        for name in files.names_in(folder):
            if name.endswith(PARTIAL):
                files.remove(f"{folder}/{name}")
    paths = {array.path for array in used}
    for block in range(manifest.planned.blocks):
        commit = read_commit(files, manifest, block)
        units = {k: unit for k, unit in commit.units.items() if k.partition("/")[0] in paths}
        if len(units) < len(commit.units):
            write_commit(files, commit.model_copy(update={"units": units}))


def _is_part(files: Files, name: str) -> bool:
    """Whether kdcache wrote this folder: anything else in a cache is the user's."""
    with suppress(DamagedCacheError, KeyError, TypeError):
        return bool(arrays.read_metadata(files, f"{name}/{METADATA}")["attributes"]["part"] == name)
    return False
