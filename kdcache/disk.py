"""Local writes that survive a crash, and locks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kdcache.errors import KdcacheError

PARTIAL = ".partial"
LOCK = ".kdcache.lock"


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash at any point, `path` holds either its old content or all of the new."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # never write through a link left under this name
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise KdcacheError(
            f"Cannot write {path}: {error.strerror}. Fix that and run the same command again; "
            "finished work is kept."
        ) from error


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_scratch(name: str) -> bool:
    """Whether a file name is one that a killed process or a file browser leaves behind."""
    return name in (".DS_Store", "Thumbs.db") or name.startswith(LOCK) or name.endswith(PARTIAL)


def busy(what: object) -> KdcacheError:
    return KdcacheError(
        f"Another kdcache process is writing to {what}. Wait for it, or choose another --out."
    )


@contextmanager
def locked(folder: Path, what: object) -> Iterator[None]:
    """Be the only writer of `folder`. The system frees the lock when its process dies."""
    import filelock  # slow to import, and readers do not need it

    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise busy(what) from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):  # succeeds only if nothing was written
                folder.rmdir()
