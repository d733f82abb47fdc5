"""Whole texts: the rows of tables, the lines of plain files, or strings."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from kdcache.errors import KdcacheError
from kdcache.inputs import splits
from kdcache.inputs.source import Content, Listing, Request, Source, UnreadableError
from kdcache.inputs.table_labels import TableLabels
from kdcache.inputs.tables import Row, Table
from kdcache.inputs.text import files
from kdcache.inputs.text.encoding import encode
from kdcache.progress import say
from kdcache.specs import Tokenizing

MAX_CHARACTERS = 100_000


class TextSource(Source):
    kind, unit, default_augment = "text", "texts", "none"

    def __init__(self, request: Request, paths: Sequence[Path]) -> None:
        super().__init__(request)
        self.paths = paths

    @property
    def is_always_embedded(self) -> bool:
        return True

    @abstractmethod
    def cut_for(self, tokenizing: Tokenizing) -> "TextSource":
        """The samples that a model with this tokenizer is given."""

    def name_of(self, key: str) -> str:
        return str(self.paths[0].parent / key) if self.paths else repr(key)

    def say_truncated(self, total: int, tokenizing: Tokenizing) -> None:
        if self.truncated:
            say(
                f"{self.truncated:,} of {total:,} texts of {self} are cut to "
                f"{tokenizing.max_length} tokens."
            )

    def rows_of(self, table: Table, labels: TableLabels) -> Sequence[int]:
        """Those of the split that was asked for."""
        if labels.splits is None:
            splits.refuse_split(self.request)
            return range(len(table.rows))
        chosen = splits.chosen_names(self.request, list(dict.fromkeys(labels.splits)))
        return [row for row, split in enumerate(labels.splits) if split in chosen]


@dataclass(frozen=True)
class _Read:
    labels: TableLabels
    names: list[str]  # of each row's file


class WholeTexts(TextSource):
    @cached_property
    def _read(self) -> _Read:
        found = [files.read_table(path, self.reading) for path in self.paths]
        table = found[0]
        if len(found) > 1:
            if odd := [x for x in found if (x.header, x.width) != (table.header, table.width)]:
                raise KdcacheError(f"{odd[0].path} has other columns than {table.path}. Give one.")
            rows: list[Row] = [row for one in found for row in one.rows]
            table = Table(Path(self.request.place), table.header, rows, (), table.class_names)
        if not table.rows:
            raise KdcacheError(f"There are no texts in {self}. Check the path.")
        is_pairs = self.request.labels == "pairs"
        columns = files.text_columns(table, self.reading, 1 + is_pairs)
        labels = TableLabels(table, columns, "numbers" if is_pairs else "class", self.reading)
        return _Read(labels, [one.path.name for one in found for _ in one.rows])

    @cached_property
    def _keyed(self) -> dict[str, tuple[int, int]]:
        """The row and the column of each text."""
        labels, table = self._read.labels, self._read.labels.table
        return {
            f"{self._read.names[row]}, line {table.rows[row].line}"
            + f", column {column + 1}" * (len(labels.inputs) > 1): (row, column)
            for row in self.rows_of(table, labels)
            for column in labels.inputs
        }

    @property
    def numbers_are_meant(self) -> bool:  # type: ignore[override]
        return self._read.labels.are_whole_numbers

    def _list(self) -> Listing:
        labels, keys = self._read.labels, list(self._keyed)
        rows = [row for row, _ in self._keyed.values()]
        if self.request.labels != "pairs":
            return labels.listing(keys, rows)
        if len(labels.inputs) == 1 or not (scored := labels.listing(keys, rows)).classes:
            return Listing.unlabelled(keys, "pairs")
        if len(scored.classes) > 1:
            raise KdcacheError(f"Which column of {self} holds the score? Say with --label-column.")
        assert scored.values is not None
        values = np.column_stack([rows, scored.values]).astype(np.float32)
        return Listing(keys, scored.labels, [], values)

    def held_out_locations(self) -> Sequence[str]:
        return splits.held_out_locations(self.request, set(self._read.labels.splits or ()))

    def text(self, key: str) -> str:
        if key not in self._keyed:
            raise UnreadableError("is missing")
        row, column = self._keyed[key]
        return self._read.labels.table.rows[row].cells[column]

    def read(self, key: str) -> Content:
        try:
            return self.text(key).encode()
        except UnicodeError:
            raise UnreadableError("holds half of a surrogate pair, which is no character") from None

    def measure(self, content: Content) -> tuple[int, int, int]:
        assert isinstance(content, bytes)
        if not (length := len(content.decode().strip())):
            raise UnreadableError("is empty")
        if length > MAX_CHARACTERS:
            raise UnreadableError(f"is over the limit of {MAX_CHARACTERS:,} characters")
        return 1, length, 1

    def cut_for(self, tokenizing: Tokenizing) -> Self:
        # A token has at least one byte, so most texts need no look.
        texts = (self.text(key).encode(errors="replace") for key in self.listing.keys)
        long = [
            x.decode() for x in texts if tokenizing.max_length - 8 < len(x) <= 4 * MAX_CHARACTERS
        ]
        self.truncated = sum(was_cut for _, was_cut in encode(long, tokenizing))
        self.say_truncated(len(self.listing.keys), tokenizing)
        return self


class GivenTexts(WholeTexts):
    """Each is its own key."""

    def __init__(self, request: Request, texts: Sequence[str]) -> None:
        super().__init__(request, ())
        self._texts = list(texts)

    numbers_are_meant = False

    def _list(self) -> Listing:
        return Listing.unlabelled(self._texts, "class")

    def text(self, key: str) -> str:
        return key
