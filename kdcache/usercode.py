"""Imports of code that the user named: `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kdcache.errors import KdcacheError, reason, unknown


def names_code(spec: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_]\w*", spec))


def load_function(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except Exception as error:  # the user's code can raise anything
        raise KdcacheError(f"Cannot import {where} ({reason(error)}).") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise unknown(f"function in {where}", name, names)
    return function


def call(function: Callable[..., Any], name: str, **arguments: Any) -> Any:
    try:
        return function(**arguments)
    except Exception as error:
        raise KdcacheError(f"Calling {name} failed ({reason(error)}).") from error


def _import_module(name: str) -> ModuleType:
    _search(Path.cwd())  # as `python -m` does; a console script does not
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve(strict=True)
    _search(path.parent)  # the file may import its neighbours
    name = "kdcache_user_" + re.sub(r"\W", "_", str(path))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
