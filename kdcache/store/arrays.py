"""The Zarr v3 layout of arrays: their metadata, and the bytes of their chunks and shards.

zarr encodes every file. Reading goes around it, because it fills missing data with zeros, follows
whatever codecs a stranger's metadata names, and costs milliseconds a call.
"""

import json
from typing import Any

import numpy as np
from numcodecs import Zstd
from numpy.typing import NDArray

from kdcache.errors import damaged
from kdcache.store.files import Files
from kdcache.store.manifest import ArraySpec

METADATA = "zarr.json"
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
CRC_BYTES = 4
ZSTD = Zstd(level=1)

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_CODECS = [_BYTES, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}, _CRC]

Array = NDArray[Any]
Json = dict[str, Any]


def plain_metadata(dtype: str, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Json:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": _CODECS,
        "attributes": {},
    }


def part_metadata(array: ArraySpec, part: str, views: int, slots: int) -> Json:
    dtype, row = array.parts[part].dtype, array.parts[part].shape
    views = views if array.per_view else 1
    sharding = {
        "chunk_shape": [1, array.chunk_rows, *row],
        "codecs": _CODECS,
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    return plain_metadata(dtype, (views, slots, *row), (1, array.shard_rows, *row)) | {
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        # The extent grows, so the manifest cannot vouch for it. A second copy exposes damage.
        "attributes": {"part": f"{array.path}.{part}", "views": views, "slots": slots},
    }


def chunk_key(*position: int, dimensions: int) -> str:
    return ".".join(["c", *map(str, position), *"0" * (dimensions - len(position))])


def shard_name(array: ArraySpec, part: str, view: int, slot: int) -> str:
    position = (view if array.per_view else 0, slot // array.shard_rows)
    key = chunk_key(*position, dimensions=2 + len(array.parts[part].shape))
    return f"{array.path}.{part}/{key}"


def encode(metadata: Json, values: Array) -> bytes:
    """The one chunk, or the one shard, of an array that `values` fills."""
    import zarr  # slow to import, and readers do not need it
    from zarr.buffer.cpu import Buffer
    from zarr.storage import MemoryStore

    stored: dict[str, Any] = {METADATA: Buffer.from_bytes(json.dumps(metadata).encode())}
    array = zarr.open_array(MemoryStore(stored), mode="r+", zarr_format=3)
    array.with_config({"write_empty_chunks": True})[...] = values
    return bytes(stored[chunk_key(dimensions=values.ndim)].to_bytes())


def decode_into(chunk: bytes, out: Array, where: str) -> None:
    """Decompress a chunk whose digest has been checked."""
    try:
        ZSTD.decode(memoryview(chunk)[:-CRC_BYTES], out)
    except (RuntimeError, ValueError):
        raise damaged(where, "holds a chunk of the wrong size") from None


def index_bytes(array: ArraySpec) -> int:
    return 16 * (array.shard_rows // array.chunk_rows) + CRC_BYTES


def chunk_ranges(index: bytes) -> list[tuple[int, int]]:
    """The start and stop of each chunk in a shard."""
    pairs = np.frombuffer(index[:-CRC_BYTES], "<u8").reshape(-1, 2).tolist()
    return [(start, start + length) for start, length in pairs]


def read_metadata(files: Files, name: str) -> Any:
    try:
        return json.loads(files.read_whole(name, 1 << 16))
    except (ValueError, RecursionError):
        raise damaged(f"{files}/{name}", "is not valid JSON") from None


def check_metadata(files: Files, name: str, expected: Json) -> None:
    if read_metadata(files, name) != expected:
        raise damaged(f"{files}/{name}", "does not match the manifest")


def check_part_metadata(files: Files, array: ArraySpec, part: str) -> None:
    name = f"{array.path}.{part}/{METADATA}"
    found = read_metadata(files, name)
    try:
        expected = part_metadata(array, part, *(found["attributes"][k] for k in ("views", "slots")))
    except (KeyError, TypeError):
        expected = None
    if found != expected:
        raise damaged(f"{files}/{name}", "does not match the manifest")
