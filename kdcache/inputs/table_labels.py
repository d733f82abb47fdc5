"""The labels and the splits of a table's rows, whatever kind of sample the rows name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kdcache.errors import KdcacheError, some
from kdcache.inputs import spelling
from kdcache.inputs.source import Array, Listing, sort_classes, tidy
from kdcache.inputs.splits import HELD_OUT, TRAINING, parse_split
from kdcache.inputs.tables import JOINER, Table, heading_key
from kdcache.reading import NO_COLUMN, LabelKind, Reading

_LABEL_HEADING = re.compile(r"(label|class|classes|category|target)(name|id|s)?\d*")
_IDLE_HEADING = re.compile(r"|id|index|idx|unnamed\d*|(image|img|file)id|caption|text|prompt")
_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_FEW_CLASSES = 10


def is_label_heading(heading: str) -> bool:
    return bool(_LABEL_HEADING.fullmatch(heading_key(heading)))


def _whole(cell: str) -> str:
    """Spreadsheets and pandas write 3 as 3.0 in a column that has blanks."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _are_flags(cells: Sequence[str]) -> bool:
    return all(_whole(c).casefold() in _FLAGS or spelling.is_blank(c) for c in set(cells))


@dataclass(frozen=True)
class TableLabels:
    table: Table
    inputs: Sequence[int]  # the columns that name or hold the samples
    kind: LabelKind
    reading: Reading

    @cached_property
    def splits(self) -> list[str] | None:
        """Each row's split, if the table gives them."""
        if (column := self._split_column) is None:
            return None
        splits = [tidy(cell).lower() for cell in self.table.column(column)]
        if heading_key(self.table.title(column)) == "isvalid" and _are_flags(splits):
            splits = [s and ("val" if _FLAGS.get(_whole(s)) else "train") for s in splits]
        for split in dict.fromkeys(splits):
            if not parse_split(split):
                raise self.table.error(
                    self.table.rows[splits.index(split)].line,
                    f"the split '{split}' is not train, val or test. Correct it, or pass "
                    "--split-column none to use every row",
                )
        return splits

    @cached_property
    def _split_column(self) -> int | None:
        table, named = self.table, self.reading.split_column
        if named:
            return None if named == NO_COLUMN else table.find(named, "--split-column")
        for column in range(table.width):
            heading = table.title(column)
            if heading_key(heading) in ("split", "isvalid"):
                return column
            words = {cell.lower() for cell in table.column(column)} - {""}
            if words and words <= {*TRAINING, *HELD_OUT} and not is_label_heading(heading):
                return column
        return None

    @cached_property
    def _columns(self) -> list[int]:
        table, named = self.table, self.reading.label_column
        if named:
            return [table.find(name, "--label-column") for name in named if name != NO_COLUMN]
        free = [c for c in range(table.width) if c not in (*self.inputs, self._split_column)]
        headed = [column for column in free if is_label_heading(table.title(column))]
        headed = [c for c in headed if heading_key(table.title(c)) == "label"] or headed
        if len(headed) == 1:
            return headed
        if table.header and not self.reading.format_1:
            idle = [c for c in free if _IDLE_HEADING.fullmatch(heading_key(table.title(c)))]
            free = [c for c in free if c not in idle and heading_key(table.title(c)) != "split"]
        return [column for column in free if any(table.column(column))]

    @cached_property
    def are_whole_numbers(self) -> bool:
        is_single = self.kind == "class" and len(self._columns) == 1
        return is_single and all(name.isdecimal() for name in self._names if name)

    def listing(self, keys: list[str], rows: Sequence[int]) -> Listing:
        """`keys` name the samples of the table's `rows`."""
        if not self._columns:
            return Listing.unlabelled(keys, self.kind)
        if self.kind == "class":
            names = [self._names[row] for row in rows]
            self._check_repeats(keys, rows, names)
            if declared := self.table.class_names.get(self._columns[0]):
                position = {name: number for number, name in enumerate(declared)}
                labels = np.array([position.get(name or "", -1) for name in names], np.int64)
                return Listing(keys, labels, declared)
            return Listing.from_names(keys, names, numbered=True)
        if self.kind == "classes" and not self._has_a_column_a_class():
            return self._joined_classes(keys, rows)
        values = (self._numbers() if self.kind == "numbers" else self._flags())[list(rows)]
        self._check_repeats(keys, rows, [" ".join(map(str, row)) for row in values.tolist()])
        return Listing.from_values(keys, values, self._titles())

    def _titles(self) -> list[str]:
        numbered = len(self._columns) > 1
        return [
            tidy(self.table.title(column)) or ("value" + f" {number}" * numbered)
            for number, column in enumerate(self._columns, 1)
        ]

    def _where(self, row: int) -> str:
        return self.table.where(self.table.rows[row].line)

    def _cells(self) -> list[str]:
        cells = [_whole(cell) for cell in self.table.column(self._columns[0])]
        for row, cell in zip(self.table.rows, cells, strict=True):
            if "\n" in cell:
                raise self.table.error(row.line, "a cell runs over several lines. Close its quote")
        return cells

    @cached_property
    def _names(self) -> list[str | None]:
        """The one class of each row."""
        if len(self._columns) > 1:
            return self._one_hot_names()
        cells = self._cells()
        if declared := self.table.class_names.get(self._columns[0]):
            by_number = {str(number): name for number, name in enumerate(declared)}
            return [by_number.get(cell) for cell in cells]
        if not self.reading.labels_as:
            self._check_they_are_classes(cells)
        return spelling.class_names(cells, self.reading, self._where)

    def _check_they_are_classes(self, cells: list[str]) -> None:
        def stop(cell: str, looks: str, task: str) -> Exception:
            return self.table.error(
                self.table.rows[cells.index(cell)].line,
                f"the label '{cell}' looks like {looks}. Pass --task {task}, or --labels-as "
                "tidied if each different label is one class",
            )

        distinct = [c for c in dict.fromkeys(cells) if not spelling.is_blank(c) and c != "-1"]
        if joined := next((cell for cell in distinct if JOINER in cell), None):
            raise stop(joined, "several classes", "multi-label")
        if not all(map(spelling.is_number, distinct)):
            return
        if fraction := next((c for c in distinct if not c.lstrip("+-\u2212").isdecimal()), None):
            raise stop(fraction, "a measurement", "regression")
        if len(distinct) > _FEW_CLASSES:
            values = [int(cell.replace("\u2212", "-")) for cell in distinct]
            count_up = min(values) in (0, 1) and max(values) <= len(values)
            heading = self.table.title(self._columns[0])
            names_classes = not heading or is_label_heading(heading) or heading[-2:].lower() == "id"
            if not count_up and (not names_classes or 4 * len(values) > len(cells)):
                raise stop(distinct[0], "a measurement, as the others do", "regression")

    def _one_hot_names(self) -> list[str | None]:
        flags, titles = self._flags() == 1, self._titles()
        if len(several := np.flatnonzero(flags.sum(axis=1) > 1)):
            raise self.table.error(
                self.table.rows[several[0]].line,
                "several classes are marked. Pass --task multi-label, or name the one column of "
                "labels with --label-column",
            )
        return [titles[row.argmax()] if row.any() else None for row in flags]

    def _has_a_column_a_class(self) -> bool:
        first = self._columns[0]
        is_named = bool(self.table.header) and not is_label_heading(self.table.title(first))
        return len(self._columns) > 1 or (is_named and _are_flags(self.table.column(first)))

    def _flags(self) -> Array:
        columns = [self.table.column(column) for column in self._columns]
        for column, cells in zip(self._columns, columns, strict=True):
            if not self.table.header or not _are_flags(cells):
                odd = next((row for row, cell in enumerate(cells) if not _are_flags([cell])), 0)
                names = [self.table.title(c) or str(c + 1) for c in self._columns]
                raise self.table.error(
                    self.table.rows[odd].line,
                    f"several columns could be the label ({some(names)}), and they are not each a "
                    f"heading above 0s and 1s (column {column + 1} has '{cells[odd]}'). Choose "
                    "with --label-column, or pass --task regression if they are measurements",
                )
        flags = [[_FLAGS.get(_whole(c).casefold(), np.nan) for c in cells] for cells in columns]
        values = np.array(flags, np.float32).T
        if not (values == 0).any():  # a sheet of ticks, where a blank beside a tick means no
            ticked = (values == 1).any(axis=1)
            values[ticked] = np.nan_to_num(values[ticked])
        return values

    def _numbers(self) -> Array:
        for title in () if self.reading.label_column else self._titles():
            if re.search(r"(?i:(^|[_ ])(id|k?fold))$|[a-z]I[dD]$", title):
                raise KdcacheError(
                    f"The column '{title}' of {self.table.path} does not look like a measurement. "
                    "Name each column to learn with --label-column."
                )
        return np.array(
            [spelling.numbers(self.table.column(c), self._where) for c in self._columns]
        ).T

    def _joined_classes(self, keys: list[str], rows: Sequence[int]) -> Listing:
        """A sample that has several rows has the classes of them all."""
        parts = [(r, p.strip()) for r, cell in enumerate(self._cells()) for p in cell.split(JOINER)]
        names = spelling.class_names(
            [part for _, part in parts], self.reading, lambda at: self._where(parts[at][0])
        )
        found = {name for name in names if name}
        of_row: dict[int, list[str]] = {}
        for (row, _), name in zip(parts, names, strict=True):
            if name:
                of_row.setdefault(row, []).append(name)
                if not self.reading.labels_as and _is_joined_otherwise(name, found):
                    raise self.table.error(
                        self.table.rows[row].line,
                        f"'{name}' looks like several classes. Join them with {JOINER}, or pass "
                        "--labels-as tidied if it is one",
                    )
        if found <= {"0", "1"}:
            for row, held in of_row.items():
                if len(set(held)) < len(held):
                    problem = "a vector in one cell. List the class names, or use a column a class"
                    raise self.table.error(self.table.rows[row].line, problem)
        classes = sort_classes(found, numbered=True)
        column_of = {name: number for number, name in enumerate(classes)}
        position = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        values = np.zeros((len(position), len(classes)), np.float32)
        for key, row in zip(keys, rows, strict=True):
            values[position[key], [column_of[name] for name in of_row.get(row, ())]] = 1
        values[~values.any(axis=1)] = np.nan
        return Listing.from_values(list(position), values, classes)

    def _check_repeats(
        self, keys: list[str], rows: Sequence[int], labels: Sequence[str | None]
    ) -> None:
        seen: dict[str, tuple[int, str | None]] = {}
        for key, row, label in zip(keys, rows, labels, strict=True):
            line = self.table.rows[row].line
            earlier, other = seen.setdefault(key, (line, label))
            if other != label:
                advice = ", or pass --task multi-label" if self.kind == "class" else ""
                raise self.table.error(
                    line,
                    f"the label '{label or ''}' conflicts with '{other or ''}' on line {earlier}. "
                    f"Make them agree{advice}",
                )


def _is_joined_otherwise(name: str, classes: set[str]) -> bool:
    """Such as `cat;dog`, `['cat', 'dog']`, or `cat dog` where `cat` is also a label."""
    return bool(re.search(r"[;,\[]", name)) or (" " in name and name.split()[0] in classes)
