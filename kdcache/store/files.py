"""The files of one cache, in a local folder or behind an fsspec URL."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xxhash

from kdcache.config import Location
from kdcache.disk import locked, write_atomically
from kdcache.errors import KdcacheError, damaged, import_extra, reason
from kdcache.store.lease import leased


def digest(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)


class Files(ABC):
    """Names are relative and use '/'. Reading a missing file raises DamagedCacheError."""

    location: str

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all, and durable once this returns."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""

    @abstractmethod
    def top_level(self) -> list[str]: ...

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]: ...

    def read_whole(self, name: str, limit: int) -> bytes:
        size = self.size(name)
        if not size:
            raise damaged(f"{self}/{name}", "is missing or empty")
        if size > limit:
            raise damaged(f"{self}/{name}", f"has {size:,} bytes, over the limit of {limit:,}")
        return self.read(name, 0, size)


class LocalFiles(Files):
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.location = str(self.root)

    def size(self, name: str) -> int | None:
        path = self.root / name
        return path.stat().st_size if path.is_file() else None

    def read(self, name: str, start: int, stop: int) -> bytes:
        try:
            with (self.root / name).open("rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except FileNotFoundError:
            raise damaged(self.root / name, "is missing") from None

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self._inside(name), content)

    def remove(self, name: str) -> None:
        path = self._inside(name)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def top_level(self) -> list[str]:
        if self.root.is_file():
            return [self.root.name]
        return [path.name for path in self.root.iterdir()] if self.root.exists() else []

    def free_bytes(self) -> int:
        return shutil.disk_usage(
            next(p for p in (self.root, *self.root.parents) if p.exists())
        ).free

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.root, self)

    def _inside(self, name: str) -> Path:
        path = self.root / name
        if not path.parent.resolve().is_relative_to(self.root):
            raise KdcacheError(f"{path.parent} links to outside the cache. Replace it with a copy.")
        return path


class RemoteFiles(Files):
    """Credentials, time-outs and retries are those of the fsspec back end."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.password or parts.query:
            raise KdcacheError(
                "The cache URL holds a password or a query, which would reach logs and runs. Pass "
                "credentials through the environment or the storage library's configuration."
            )
        if parts.scheme in ("s3", "s3a"):
            import_extra("s3fs", "s3")
        self.location = url.rstrip("/")
        self._connections: dict[int, tuple[Any, str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"location": self.location, "_connections": {}}

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            # A connection does not survive a fork, so each process makes its own.
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = fsspec.url_to_fs(
                    self.location, use_listings_cache=False, skip_instance_cache=True
                )
            filesystem, root = self._connections[os.getpid()]
            yield filesystem, f"{root}/{name}".rstrip("/")
        except KdcacheError:
            raise
        except Exception as error:  # each back end has its own error types
            raise KdcacheError(
                f"Cannot reach {self}/{name} ({reason(error)}). Check the URL, the connection and "
                "the credentials, then run the same command again."
            ) from error

    def size(self, name: str) -> int | None:
        with self._open(name) as (filesystem, path):
            try:
                return int(filesystem.size(path))
            except FileNotFoundError:
                return None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._open(name) as (filesystem, path):
            try:
                return bytes(filesystem.cat_file(path, start=start, end=stop))
            except FileNotFoundError:
                raise damaged(f"{self}/{name}", "is missing") from None

    def write(self, name: str, content: bytes) -> None:
        with self._open(name) as (filesystem, path):
            if not filesystem.async_impl:  # object stores have no folders to make
                filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(path, content)

    def remove(self, name: str) -> None:
        with self._open(name) as (filesystem, path):
            if filesystem.exists(path):
                filesystem.rm(path, recursive=True)

    def top_level(self) -> list[str]:
        with self._open("") as (filesystem, path):
            entries = filesystem.ls(path, detail=False) if filesystem.exists(path) else []
            return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def free_bytes(self) -> None:
        return None

    def lock(self) -> AbstractContextManager[None]:
        return leased(self)


def open_files(location: Location) -> Files:
    text = os.fspath(location).removeprefix("file://")
    return RemoteFiles(text) if "://" in text else LocalFiles(Path(text))
