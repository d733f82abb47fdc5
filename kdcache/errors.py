"""Errors that a user can act on. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any


class KdcacheError(Exception):
    """Bad input or a failed check. The CLI prints it without a traceback."""


class DamagedCacheError(KdcacheError):
    """A file of a cache is not what was written."""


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
