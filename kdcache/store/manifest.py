"""The manifest: what a cache holds and what made it. docs/format.md specifies the fields."""

import json
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from kdcache.disk import is_scratch
from kdcache.errors import DamagedCacheError, KdcacheError, damaged
from kdcache.specs import MAX_VIEWS, Form, Layout, Place, Spec, Witness
from kdcache.store.files import Files, digest
from kdcache.store.spec import CacheSpec
from kdcache.upgrade import upgrade_manifest

FORMAT = 2
MANIFEST = "manifest.json"
BACKUP = "backup/"
MAX_JSON_BYTES = 64 << 20
MAX_ROW_BYTES = 256 << 20
MAX_BLOCK_SIZE = 8192
MAX_SAMPLES = 200_000_000
CHUNK_BYTES, MAX_CHUNK_ROWS, SHARD_BYTES = 1 << 20, 1024, 64 << 20

# The names of the arrays that are not features.
VIEWS, LOGITS = "views", "logits"

Dtype = Literal["uint8", "uint16", "int32", "int64", "float16", "float32"]
SafeName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=200)]
Shape = Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(max_length=6)]
Rows = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)]


def power_of_two_below(limit: float) -> int:
    return 1 << max(int(limit).bit_length() - 1, 0)


class Part(Spec):
    """One Zarr array of an encoded row, such as its values or its scales."""

    dtype: Dtype
    shape: Shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * int(re.sub(r"\D", "", self.dtype)) // 8


class ArraySpec(Spec):
    path: SafeName
    shape: Shape
    encoding: SafeName
    parts: dict[SafeName, Part] = Field(min_length=1)
    chunk_rows: Rows
    shard_rows: Rows
    per_view: bool = (
        True  # False for the samples themselves and their annotations, which all views share
    )
    layer: str | None = None
    form: Form | None = None
    depth: int = 0  # orders the layers as the teacher runs them
    layout: Layout = Field(default_factory=lambda: Layout(kind="vector"))

    @property
    def row_bytes(self) -> int:
        return sum(part.row_bytes for part in self.parts.values())

    @model_validator(mode="after")
    def _check(self) -> Self:
        decoded = math.prod(self.shape) * 4
        if max(self.row_bytes * self.chunk_rows, decoded) > MAX_ROW_BYTES:
            raise ValueError(f"a row of {self.path} is over the limit of {MAX_ROW_BYTES:,} bytes")
        if self.shard_rows % self.chunk_rows:
            raise ValueError(f"the chunks of {self.path} do not divide its shards")
        return self

    @staticmethod
    def plan(
        name: str, encoding: str, parts: dict[str, Part], block_size: int, /, **fields: Any
    ) -> "ArraySpec":
        """Choose the path and the chunking of a new array."""
        row_bytes = sum(part.row_bytes for part in parts.values())
        if max(row_bytes, math.prod(fields["shape"]) * 4) > MAX_ROW_BYTES:
            raise KdcacheError(
                f"One row of {name} is over the limit of {MAX_ROW_BYTES:,} bytes. Cache a reduced "
                "form or a later layer."
            )
        slug = name.replace(":", "-")
        if not re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,120}", slug):
            # The digest keeps apart names that differ only in case or in replaced characters.
            slug = f"{re.sub(r'[^a-z0-9]', '_', slug.lower())[:120]}-{digest(name.encode())[:8]}"
        return ArraySpec(
            path=f"{slug}.{encoding}",
            encoding=encoding,
            parts=parts,
            chunk_rows=min(power_of_two_below(CHUNK_BYTES / row_bytes), MAX_CHUNK_ROWS, block_size),
            shard_rows=min(power_of_two_below(SHARD_BYTES / row_bytes), block_size),
            **fields,
        )


class DataInfo(Place):
    kind: str
    classes: tuple[str, ...]
    samples: int
    labelled: int
    unreadable: tuple[str, ...] = ()
    truncated: int = 0


class Column(Spec):
    """A Zarr array of one chunk that is written once."""

    path: SafeName
    dtype: Dtype
    shape: tuple[Annotated[int, Field(ge=0)], ...]
    bytes: int
    digest: str


class Extent(Spec):
    views: int = Field(ge=1, le=MAX_VIEWS)
    blocks: int = Field(ge=1)
    arrays: dict[str, ArraySpec]


class Manifest(Spec):
    id: str
    spec: CacheSpec
    witnesses: tuple[Witness, ...] = Field((), max_length=16)
    data: DataInfo
    block_size: Rows
    columns: dict[str, Column]
    planned: Extent
    ready: Extent | None = None  # what readers may use: the plan of the last finished build
    statistics: dict[str, Any] = Field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return self.ready == self.planned

    @model_validator(mode="after")
    def _check(self) -> Self:
        for extent in filter(None, (self.planned, self.ready)):
            if extent.blocks * self.block_size > MAX_SAMPLES:
                raise ValueError(f"it is over the limit of {MAX_SAMPLES:,} samples")
            if any(self.block_size % array.shard_rows for array in extent.arrays.values()):
                raise ValueError("its shards do not divide its blocks")
        return self


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def seal(document: Spec) -> bytes:
    """JSON that carries the format version and a checksum of itself."""
    body = {"format": FORMAT, **document.model_dump(mode="json")}
    return json.dumps(body | {"checksum": digest(_canonical(body))}, separators=(",", ":")).encode()


def unseal[S: Spec](kind: type[S], content: bytes, where: str) -> S:
    try:
        body = json.loads(content)
        version = body["format"]
        if version > FORMAT:
            raise KdcacheError(
                f"{where} has format version {version}, and this kdcache reads up to {FORMAT}. "
                "Upgrade kdcache."
            )
        if body.pop("checksum") != digest(_canonical(body)):
            raise damaged(where, "does not match its checksum")
        del body["format"]
        if version == 1 and kind is Manifest:  # commit records have only gained fields
            body = upgrade_manifest(body)
        return kind.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise damaged(where, f"is not valid ({field}: {first['msg']})") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise damaged(where, "is not valid JSON of its kind") from None


def read_manifest(files: Files, prefix: str = "") -> Manifest:
    if files.size(MANIFEST) is None and files.size(BACKUP + MANIFEST) is None:
        raise KdcacheError(
            f"There is no cache at {files}: it has no {MANIFEST}. Check the path, or make the "
            "cache with build-cache."
        )
    name = prefix + MANIFEST
    return unseal(Manifest, files.read_whole(name, MAX_JSON_BYTES), f"{files}/{name}")


def find_manifest(files: Files) -> Manifest | None:
    """For a builder: the manifest or its backup, or None if `files` is free to use."""
    if files.size(MANIFEST) is None and files.size(BACKUP + MANIFEST) is None:
        if others := [name for name in files.top_level() if not is_scratch(name)]:
            raise KdcacheError(
                f"{files} is not a kdcache cache and is not empty (it holds {others[0]}). Choose "
                "another --out."
            )
        return None
    try:
        return read_manifest(files)
    except DamagedCacheError:
        try:
            return read_manifest(files, BACKUP)
        except DamagedCacheError:
            raise KdcacheError(
                f"{files} is not a kdcache cache, or its {MANIFEST} and the backup of it are both "
                "damaged. Choose another --out."
            ) from None


def write_manifest(files: Files, manifest: Manifest) -> None:
    content = seal(manifest)
    if len(content) > MAX_JSON_BYTES:
        raise KdcacheError(f"The manifest would pass {MAX_JSON_BYTES:,} bytes. Use fewer classes.")
    files.write(MANIFEST, content)
    files.write(BACKUP + MANIFEST, content)
