"""Commit records. A shard exists for readers only once its block's record lists it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pydantic import Field

from kdcache.errors import DamagedCacheError, damaged
from kdcache.specs import Spec
from kdcache.store.files import Files
from kdcache.store.manifest import MAX_JSON_BYTES, ArraySpec, Manifest, seal, unseal

FOLDER = "commits"


class Shard(Spec):
    bytes: int
    index: str  # the digest of the shard's index
    chunks: list[str]  # the digest of each stored chunk


class Unit(Spec):
    """One array's rows for one block and one view."""

    rows: int
    shards: dict[str, list[Shard]]  # by part
    errors: dict[str, float] = Field(default_factory=dict)  # the encoding's, on a few rows
    holds: str | None = None  # for embedded samples: a digest of which, and of their annotations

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
    return f"{FOLDER}/{block}.json"


def read_commit(files: Files, manifest: Manifest, block: int, name: str | None = None) -> Commit:
    name = name or commit_name(block)
    where = f"{files}/{name}"
    commit = unseal(Commit, files.read_whole(name, MAX_JSON_BYTES), where)
    if (commit.cache, commit.block) != (manifest.id, block):
        raise damaged(where, "belongs to another block or another cache")
    return commit


def journals(files: Files) -> dict[int, list[str]]:
    """By block, the records of single views that a killed build did not merge."""
    found: dict[int, list[str]] = {}
    for name in files.names_in(FOLDER):
        if match := re.fullmatch(r"(\d+)\.\d+\.json", name):
            found.setdefault(int(match[1]), []).append(f"{FOLDER}/{name}")
    return found


def find_commit(files: Files, manifest: Manifest, block: int, journal: Sequence[str]) -> Commit:
    """Like `read_commit` with the journal, but a missing or damaged record commits nothing."""
    units: dict[str, Unit] = {}
    for name in (commit_name(block), *journal):
        with suppress(DamagedCacheError):
            units |= read_commit(files, manifest, block, name).units
    return Commit(cache=manifest.id, block=block, units=units)


def write_commit(files: Files, commit: Commit, merged: Sequence[str] = ()) -> None:
    files.write(commit_name(commit.block), seal(commit))
    for name in merged:
        files.remove(name)


class CommitLog:
    """Commits a block view by view. Rewriting its record each time would cost views squared."""

    def __init__(self, files: Files, commit: Commit) -> None:
        self._files, self._commit, self._units = files, commit, dict(commit.units)
        self._journal: list[str] | None = None

    def add(self, view: int, units: Mapping[str, Unit]) -> None:
        self._units |= units
        if self._journal is None:  # the first write also drops the units that were found damaged
            self._journal = []
            self._merge(self._journal)
        else:
            self._journal.append(f"{FOLDER}/{self._commit.block}.{view}.json")
            entry = self._commit.model_copy(update={"units": units})
            self._files.write(self._journal[-1], seal(entry))

    def close(self) -> None:
        if self._journal:
            self._merge(self._journal)

    def _merge(self, journal: list[str]) -> None:
        write_commit(self._files, self._commit.model_copy(update={"units": self._units}), journal)
