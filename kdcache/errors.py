"""Errors that a user can act on. Each message names the cause and the fix."""

import difflib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any


class KdcacheError(Exception):
    """Bad input or a failed check. The CLI prints it without a traceback."""


class CollapsedError(KdcacheError):
    """A trained student cannot tell samples apart."""


class DamagedCacheError(KdcacheError):
    """A file of a cache is not what was written."""


def public[**P, R](call: Callable[P, R]) -> Callable[P, R]:
    """A file that the system refuses is bad input too, wherever a public call meets it."""

    @functools.wraps(call)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            where = f" {error.filename}" if error.filename else " a file"
            raise KdcacheError(
                f"Cannot use{where}: {error.strerror or error}. Check the path and its permissions."
            ) from error

    return guarded


def as_path(location: Any, what: str) -> str:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise KdcacheError(f"{what} must be a path, not {location!r:.60}.")
    return str(os.fspath(location))


def damaged(where: object, problem: str) -> DamagedCacheError:
    return DamagedCacheError(
        f"The cache is damaged: {where} {problem}. Run the same build-cache command again to "
        "repair it."
    )


def unknown(kind: str, name: str, valid: Iterable[str], hint: str = "") -> KdcacheError:
    """The error for a mistyped name, with the nearest valid ones."""
    names = list(valid)
    if len(names) <= 16:
        choices = f"Choose from: {', '.join(names)}."
    else:
        choices = f"Nearest: {', '.join(difflib.get_close_matches(name, names, 5, cutoff=0))}."
    return KdcacheError(f"Unknown {kind} '{name}'. {choices} {hint}".strip())


def some(names: Sequence[object], limit: int = 5) -> str:
    """The first few of many names."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more


def reason(error: BaseException) -> str:
    """Another library's error, cut to one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise KdcacheError(
            f"This needs the '{module}' package. In the kdcache source folder, run: "
            f"pip install '.[{extra}]'"
        ) from error
