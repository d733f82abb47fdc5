"""Commit records. A shard exists for readers only once its block's record lists it."""

from pydantic import Field

from kdcache.errors import DamagedCacheError, damaged
from kdcache.specs import Spec
from kdcache.store.files import Files
from kdcache.store.manifest import MAX_JSON_BYTES, ArraySpec, Manifest, seal, unseal


class Shard(Spec):
    bytes: int
    index: str  # the digest of the shard's index
    chunks: list[str]  # the digest of each stored chunk


class Unit(Spec):
    """One array's rows for one block and one view."""

    rows: int
    shards: dict[str, list[Shard]]  # by part
    errors: dict[str, float] = Field(default_factory=dict)  # the encoding's, on a few rows

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shards in self.shards.values() for shard in shards)


class Commit(Spec):
    cache: str
    block: int
    units: dict[str, Unit] = Field(default_factory=dict)


def unit_key(array: ArraySpec, view: int) -> str:
    return f"{array.path}/{view if array.per_view else 0}"


def commit_name(block: int) -> str:
    return f"commits/{block}.json"


def read_commit(files: Files, manifest: Manifest, block: int) -> Commit:
    where = f"{files}/{commit_name(block)}"
    commit = unseal(Commit, files.read_whole(commit_name(block), MAX_JSON_BYTES), where)
    if (commit.cache, commit.block) != (manifest.id, block):
        raise damaged(where, "belongs to another block or another cache")
    return commit


def find_commit(files: Files, manifest: Manifest, block: int) -> Commit:
    """Like `read_commit`, but a missing or damaged record commits nothing."""
    try:
        return read_commit(files, manifest, block)
    except DamagedCacheError:
        return Commit(cache=manifest.id, block=block)


def write_commit(files: Files, commit: Commit) -> None:
    files.write(commit_name(commit.block), seal(commit))
