"""CSV, TSV, JSON Lines and Parquet files, as rows of text that know their line numbers."""

import csv
import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kdcache.config import read_text
from kdcache.errors import KdcacheError, import_extra, reason, unknown

JSON_LINES, PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
JOINER = "|"  # between the items of a cell that is a list
_LINES_BEFORE_HEADER = 50


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # empty if the file has none
    rows: list[Row]  # all of one length
    # Parquet only: the columns of bytes, whose cells are blank here, and the names that
    # Hugging Face gives to a column's class numbers.
    binary: Sequence[int] = ()
    class_names: Mapping[int, list[str]] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.rows[0].cells) if self.rows else len(self.header)

    def column(self, number: int) -> list[str]:
        return [row.cells[number] for row in self.rows]

    def title(self, number: int) -> str:
        return self.header[number] if self.header else ""

    def find(self, name: str, option: str) -> int:
        """The column that an option names by its heading, or by its number from 1."""
        for spelling in (str, heading_key):
            if spelling(name) in (headings := list(map(spelling, self.header))):
                return headings.index(spelling(name))
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        choices = self.header or [str(number + 1) for number in range(self.width)]
        raise unknown(f"{option} for {self.path}:", name, choices)

    def where(self, line: int) -> str:
        return f"{self.path}, {'row' if self.path.suffix.lower() in PARQUET else 'line'} {line}"

    def error(self, line: int, problem: str) -> KdcacheError:
        return KdcacheError(f"{self.where(line)}: {problem}.")


def heading_key(heading: str) -> str:
    """`File Name`, `file_name` and `filename` are one heading."""
    return "".join(filter(str.isalnum, heading.casefold()))


def make_table(path: Path, header: list[str], rows: list[Row]) -> Table:
    """Pads short rows, and drops a header that is repeated where two files were joined."""
    while header and not header[-1]:
        header = header[:-1]
    width = len(header) or max((len(row.cells) for row in rows), default=0)
    for line, cells in rows:
        if any(cells[width:]):
            problem = f"more than {width} cells. Quote text that holds a comma"
            raise Table(path, header, []).error(line, problem)
    even = [Row(line, (cells + [""] * width)[:width]) for line, cells in rows]
    return Table(path, header, [row for row in even if row.cells != header])


def read_delimited(
    path: Path, is_anchor: Callable[[list[str]], bool]
) -> tuple[list[Row], list[Row]] | None:
    """The rows above the first one that the caller recognises, and those from it on.

    The delimiter is the one that gives that row the most cells. None if there is no such row.
    """
    text = read_text(path)
    top = "\n".join(text.split("\n", _LINES_BEFORE_HEADER)[:_LINES_BEFORE_HEADER])
    anchors = {
        delimiter: anchor
        for delimiter in ",;\t|"
        if (
            anchor := next(
                (r for r in delimited_rows(path, top, delimiter) if is_anchor(r.cells)), None
            )
        )
    }
    if not anchors:
        return None
    delimiter = max(anchors, key=lambda delimiter: len(anchors[delimiter].cells))
    rows = delimited_rows(path, text, delimiter)
    above = [row for row in rows if row.line < anchors[delimiter].line]
    return above, rows[len(above) :]


def delimited_rows(path: Path, text: str, delimiter: str, strict: bool = False) -> list[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise KdcacheError(f"{path}, line {reader.line_num}: {error}. Correct it.") from None
    return [row for row in rows if any(row.cells)]


def read_json_lines(path: Path) -> Table:
    records: dict[int, dict[str, Any]] = {}
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if text.strip():
            try:
                records[line] = {**json.loads(text)}
            except (ValueError, TypeError) as error:
                raise KdcacheError(
                    f"{path}, line {line}: not a JSON object ({reason(error)}). Correct it."
                ) from None
    header = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = [Row(line, [_text(record.get(n)) for n in header]) for line, record in records.items()]
    return Table(path, header, rows)


def read_parquet(path: Path) -> Table:
    file = _open_parquet(path)
    schema = file.schema_arrow
    binary = [number for number, column in enumerate(schema) if _holds_bytes(column.type)]
    plain = [name for number, name in enumerate(schema.names) if number not in binary]
    columns = _read_columns(path, plain).to_pydict()
    rows = [
        Row(row + 1, [_text(columns[n][row]) if n in columns else "" for n in schema.names])
        for row in range(file.metadata.num_rows)
    ]
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {
        schema.names.index(name): feature["names"]
        for name, feature in described.get("info", {}).get("features", {}).items()
        if name in plain and isinstance(feature, dict) and "names" in feature
    }
    return Table(path, schema.names, rows, binary, class_names)


def has_bytes(path: Path) -> bool:
    return any(_holds_bytes(column.type) for column in _open_parquet(path).schema_arrow)


def read_parquet_bytes(path: Path, name: str) -> Any:
    """A column of bytes, as an Arrow array."""
    table = _read_columns(path, [name]).flatten()
    return table[name if name in table.column_names else f"{name}.bytes"]


def _open_parquet(path: Path) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        return parquet.ParquetFile(path)
    except (ValueError, OSError) as error:
        raise _not_parquet(path, error) from None


def _read_columns(path: Path, names: list[str]) -> Any:
    try:
        return _open_parquet(path).read(names, use_threads=False)  # threads would not survive fork
    except (ValueError, OSError) as error:
        raise _not_parquet(path, error) from None


def _not_parquet(path: Path, error: Exception) -> KdcacheError:
    return KdcacheError(f"{path} is not a whole Parquet file ({reason(error)}). Fetch it again.")


def _holds_bytes(kind: Any) -> bool:
    """Plain bytes, or the struct of bytes and path that Hugging Face writes."""
    inner = (kind.field(number).name for number in range(kind.num_fields))
    return str(kind) in ("binary", "large_binary") or "bytes" in inner


def _text(value: Any) -> str:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return json.dumps(value, default=str)
    if isinstance(value, list):
        return JOINER.join(map(_text, value))
    return "" if value is None else str(value).strip()
