"""Small arrays that are read whole. They cannot be recomputed, so each has a backup."""

import json
import math
from collections.abc import Mapping

import numpy as np

from kdcache.errors import DamagedCacheError, damaged
from kdcache.store import arrays
from kdcache.store.arrays import METADATA, Array, Json
from kdcache.store.files import Files, digest
from kdcache.store.manifest import BACKUP, Column

MAX_COLUMN_BYTES = 16 << 30
MAX_COMPRESSION = 100_000  # zstd cannot reach it, so a larger claim is not believed


def _metadata(dtype: str, shape: tuple[int, ...]) -> Json:
    return arrays.plain_metadata(dtype, shape, shape)


def _chunk_name(column: Column) -> str:
    return f"{column.path}/{arrays.chunk_key(dimensions=len(column.shape))}"


def encode_column(name: str, values: Array) -> tuple[Column, bytes]:
    """The path holds the digest, so a new version never overwrites the one in use."""
    chunk = arrays.encode(_metadata(values.dtype.name, values.shape), values)
    column = Column(
        path=f"{name}-{digest(chunk)}",
        dtype=values.dtype.name,
        shape=values.shape,
        bytes=len(chunk),
        digest=digest(chunk),
    )
    return column, chunk


def write_column(files: Files, column: Column, chunk: bytes) -> None:
    metadata = json.dumps(_metadata(column.dtype, column.shape)).encode()
    for prefix in ("", BACKUP):
        files.write(prefix + _chunk_name(column), chunk)
        files.write(f"{prefix}{column.path}/{METADATA}", metadata)


def read_column(files: Files, column: Column, prefix: str = "") -> Array:
    name = prefix + _chunk_name(column)
    expected = _metadata(column.dtype, column.shape)
    arrays.check_metadata(files, f"{prefix}{column.path}/{METADATA}", expected)
    chunk = files.read_whole(name, column.bytes)
    if digest(chunk) != column.digest:
        raise damaged(f"{files}/{name}", "does not match its checksum")
    size = math.prod(column.shape) * np.dtype(column.dtype).itemsize
    if size > min(MAX_COLUMN_BYTES, len(chunk) * MAX_COMPRESSION):
        raise damaged(f"{files}/{name}", f"claims {size:,} bytes, which is over the limit")
    values = np.zeros(column.shape, column.dtype)
    arrays.decode_into(chunk, values, f"{files}/{name}")
    return values


def recover_columns(files: Files, columns: Mapping[str, Column]) -> dict[str, Array] | None:
    """Each column from whichever copy is whole. None if one has no whole copy."""
    found = {}
    for name, column in columns.items():
        for prefix in ("", BACKUP):
            try:
                found[name] = read_column(files, column, prefix)
                break
            except DamagedCacheError:
                continue
    return found if len(found) == len(columns) else None
