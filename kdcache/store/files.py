"""The files of one cache, in a local folder or behind an fsspec URL."""

import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xxhash

from kdcache.disk import locked, write_atomically
from kdcache.errors import KdcacheError, damaged, import_extra, reason
from kdcache.specs import Location
from kdcache.store.lease import Lease, leased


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
    def names_in(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`, sorted; none if it is missing."""

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]: ...

    def top_level(self) -> list[str]:
        return self.names_in("")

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

    @contextmanager
    def _access(self, verb: str, name: str) -> Iterator[Path]:
        path = self.root / name
        try:
            yield path
        except OSError as error:
            raise KdcacheError(
                f"Cannot {verb} {path}: {error.strerror}. Fix that and run the same command again."
            ) from error

    def size(self, name: str) -> int | None:
        with self._access("read", name) as path:
            return path.stat().st_size if path.is_file() else None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._access("read", name) as path:
            try:
                with path.open("rb") as file:
                    file.seek(start)
                    return file.read(stop - start)
            except FileNotFoundError:
                raise damaged(path, "is missing") from None

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self._inside(name), content)

    def remove(self, name: str) -> None:
        with self._access("remove", name):
            path = self._inside(name)
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def names_in(self, folder: str) -> list[str]:
        with self._access("read", folder) as path:
            return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else []

    def top_level(self) -> list[str]:
        with self._access("read", "") as root:
            return [root.name] if root.is_file() else super().top_level()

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
        self._lease: Lease | None = None  # while `lock` is held

    def __getstate__(self) -> dict[str, Any]:
        return {"location": self.location, "_connections": {}, "_lease": None}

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

    @contextmanager
    def _change(self, name: str) -> Iterator[tuple[Any, str]]:
        if self._lease:
            self._lease.check()
        with self._open(name) as opened:
            yield opened

    def write(self, name: str, content: bytes) -> None:
        with self._change(name) as (filesystem, path):
            _put(filesystem, path, content)

    def create(self, name: str, content: bytes) -> None:
        """Write a file unless it exists. Reading it back tells whose write won."""
        with self._change(name) as (filesystem, path):
            try:
                _put(filesystem, path, content, mode="create")
            except OSError as error:
                # Servers word a lost race in several ways, and only some give FileExistsError.
                if isinstance(error, FileExistsError) or filesystem.exists(path):
                    return
                if error.errno != errno.ENOSYS:
                    raise
                _put(filesystem, path, content)  # this server has no conditional writes

    def remove(self, name: str) -> None:
        with self._change(name) as (filesystem, path):
            if filesystem.exists(path):
                filesystem.rm(path, recursive=True)

    def names_in(self, folder: str) -> list[str]:
        with self._open(folder) as (filesystem, path):
            try:
                entries = {entry.rstrip("/") for entry in filesystem.ls(path, detail=False)}
            except FileNotFoundError:
                return []
            # A file lists itself, and so does the marker that some clients make for a folder.
            return sorted(entry.rpartition("/")[2] for entry in entries - {path})

    def top_level(self) -> list[str]:
        with self._open("") as (filesystem, root):
            if names := super().top_level():
                return names
            return [root.rpartition("/")[2]] if filesystem.isfile(root) else []

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def lock(self) -> Iterator[None]:
        # The lease has its own connection, so that its beats do not queue behind uploads.
        with leased(RemoteFiles(self.location)) as self._lease:
            try:
                yield
            finally:
                self._lease = None


def _put(filesystem: Any, path: str, content: bytes, **options: str) -> None:
    if not filesystem.async_impl:  # object stores have no folders to make
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    filesystem.pipe_file(path, content, **options)


def open_files(location: Location) -> Files:
    text = os.fspath(location).removeprefix("file://")
    return RemoteFiles(text) if "://" in text else LocalFiles(Path(text))
