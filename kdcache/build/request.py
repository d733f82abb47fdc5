"""What a build was asked for, together with what the cache already holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kdcache.build.panel import Named, named_teachers, with_stored_weights
from kdcache.config import BuildOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.scan import Samples, scan
from kdcache.inputs.source import Source
from kdcache.specs import UNLABELLED
from kdcache.store.arrays import Array
from kdcache.store.columns import recover_columns
from kdcache.store.commits import FOLDER
from kdcache.store.files import Files
from kdcache.store.manifest import Manifest, find_manifest
from kdcache.store.spec import TeacherSpec
from kdcache.store.table import SampleTable
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Task


@dataclass(frozen=True)
class Request:
    files: Files
    named: Sequence[Named]
    source: Source
    val: Any
    options: BuildOptions  # those that were left out have the cache's values
    task: Task
    previous: Manifest | None
    columns: dict[str, Array]
    table: SampleTable

    @staticmethod
    def of(files: Files, teacher: Any, data: Any, val: Any, given: BuildOptions) -> "Request":
        previous, columns = _stored(files)
        table = SampleTable.from_columns(columns) if columns else SampleTable()
        options = given.over(previous.spec.as_options) if previous else given
        task, named = get_task(options.task), named_teachers(teacher, given.chosen)
        if previous and (task.name, len(named)) != (
            previous.spec.task,
            len(previous.spec.teachers),
        ):
            raise mismatch(
                files,
                f"--task {previous.spec.task} with {len(previous.spec.teachers)} --teacher in the "
                f"cache, {task.name} with {len(named)} now",
            )
        task.input.check_options(options)
        source = task.input.cut_for_model(
            task.input.open(data, task.labels, options.reading),
            task.wanted(named[0].spec),
            named[0].options,
            previous.spec.preprocessing if previous else None,
        )
        if previous:
            stored = zip(named, previous.spec.teachers, strict=True)
            named = [with_stored_weights(one, before, files) for one, before in stored]
            if previous.spec.ignore_labels is None and "ignore_labels" not in given.chosen:
                had_folders = source.labels_are_in_keys and any("/" in key for key in table.keys)
                options = options.model_copy(update={"ignore_labels": had_folders})
        return Request(files, named, source, val, options, task, previous, columns, table)

    @property
    def head(self) -> Any:
        return self.options.head or "teacher"

    @property
    def classes(self) -> list[str]:
        """The data's."""
        return [] if self.options.ignore_labels else self.source.listing.classes

    def before(self, number: int) -> TeacherSpec | None:
        return self.previous.spec.teachers[number] if self.previous else None

    @cached_property
    def samples(self) -> Samples:
        known = {}
        if self.previous:
            channels, table = self.previous.spec.views.channels, self.table
            sizes = zip(table.hashes.tolist(), table.sizes.tolist(), strict=True)
            known = {hashed: (size[0], size[1], int(channels)) for hashed, size in sizes}
        samples = scan(self.source, self.options.skip_unreadable, known)
        if self.classes or (self.source.listing.has_targets and not self.options.ignore_labels):
            return samples
        return replace(
            samples, labels=np.full_like(samples.labels, UNLABELLED), classes=[], values=None
        )


def _stored(files: Files) -> tuple[Manifest | None, dict[str, Array]]:
    if (previous := find_manifest(files)) is None:
        return None, {}
    if (columns := recover_columns(files, previous.columns)) is not None:
        return previous, columns
    if previous.ready or FOLDER in files.top_level():
        raise KdcacheError(
            f"The sample table of {files} and its backup are both damaged, so its rows cannot be "
            "matched to samples. Build a new cache in another --out."
        )
    return None, {}  # killed before its first table was written


def mismatch(files: Files, changes: str) -> KdcacheError:
    return KdcacheError(
        f"{files} was built differently, and its rows must not be mixed with new ones. {changes}. "
        "Use the cache's own settings, or choose another --out."
    )
