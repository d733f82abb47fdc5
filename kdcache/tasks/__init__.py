"""Each file here is one task, with its instance in `TASK`. Listing them imports no torch."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

from kdcache.errors import unknown

if TYPE_CHECKING:
    from kdcache.tasks.common.base import Task

DEFAULT = "classification"


def task_names() -> list[str]:
    """The default comes first."""
    files = (module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
    return sorted((name.replace("_", "-") for name in files), key=lambda n: (n != DEFAULT, n))


def get_task(name: str | None) -> "Task":
    if (name := name or DEFAULT) not in task_names():
        raise unknown("task", name, task_names())
    task: Task = import_module(f"{__name__}.{name.replace('-', '_')}").TASK
    return task
