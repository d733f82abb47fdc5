"""Parquet files that hold the images themselves, as Hugging Face publishes them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kdcache.errors import KdcacheError, some
from kdcache.inputs import splits, tables
from kdcache.inputs.image.sources.base import ImageSource
from kdcache.inputs.image.sources.files import is_image
from kdcache.inputs.image.sources.lists import chosen_rows, settle_labels
from kdcache.inputs.source import Listing, Request, UnreadableError
from kdcache.inputs.table_labels import TableLabels
from kdcache.reading import Reading


class ParquetSource(ImageSource):
    """One file, or a folder of them. A key is FILE:ROW."""

    kind = "parquet"
    threaded = True

    def __init__(self, request: Request, root: Path, files: list[str]) -> None:
        super().__init__(request)
        self._root, self._all_files = root, files
        # train-00000-of-00002.parquet and train/0000.parquet belong to the split "train".
        words = {file: splits.parse_split(re.sub(r"\.\w+$", "", file)) for file in files}
        is_split = len(files) > 1 and all(words.values())
        self._split_of = {file: word[0] for file, word in words.items() if word and is_split}
        self._images: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_images": {}}

    @cached_property
    def _tables(self) -> dict[str, tables.Table]:
        files = self._all_files
        if self._split_of:
            chosen = splits.chosen_names(self.request, sorted(set(self._split_of.values())))
            files = [file for file in files if self._split_of[file] in chosen]
        return {file: tables.read_parquet(self._root / file) for file in files}

    @cached_property
    def _labels(self) -> TableLabels:
        first, *others = self._tables.values()
        for other in others:
            if other.header != first.header:
                raise KdcacheError(f"{first.path} and {other.path} differ in columns. Give one.")
        table = replace(first, rows=[row for part in self._tables.values() for row in part.rows])
        cells = table.rows[0].cells if table.rows else []
        inputs = [*table.binary, *(column for column, cell in enumerate(cells) if is_image(cell))]
        return TableLabels(table, inputs, self.request.labels, self.reading)

    @cached_property
    def _image_column(self) -> str:
        table, named = self._labels.table, self.reading.path_column
        columns = [table.find(named, "--path-column")] if named else table.binary
        if len(columns) != 1 or columns[0] not in table.binary:
            raise KdcacheError(
                f"{self} needs one column of image bytes, and has: "
                f"{some([table.title(c) for c in table.binary]) or 'none'}. Choose with "
                "--path-column, or give a file that lists paths by its own name."
            )
        return table.title(columns[0])

    def _list(self) -> Listing:
        keys = [f"{file}:{row.line}" for file, part in self._tables.items() for row in part.rows]
        rows: Sequence[int] = range(len(keys))
        if not self._split_of:
            rows = chosen_rows(self.request, self._labels.splits, len(keys))
        return self._labels.listing([keys[row] for row in rows], rows)

    def read(self, key: str) -> bytes:
        file, _, row = key.rpartition(":")
        if file not in self._all_files:
            raise UnreadableError("is missing")
        if file not in self._images:
            self._images[file] = tables.read_parquet_bytes(self._root / file, self._image_column)
        column = self._images[file]
        content: bytes | None = column[int(row) - 1].as_py() if int(row) <= len(column) else None
        if not content:
            raise UnreadableError("is missing")
        return content

    def settled(self) -> Reading:
        return settle_labels(super().settled(), self._labels)

    def held_out_locations(self) -> Sequence[str]:
        names = self._split_of.values() or self._labels.splits or ()
        return splits.held_out_locations(self.request, set(names))
