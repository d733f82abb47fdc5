"""Files of text as tables, and which of their columns hold the texts."""

import csv
import re
from pathlib import Path

from kdcache.config import read_text
from kdcache.errors import KdcacheError, some
from kdcache.inputs import tables
from kdcache.inputs.table_labels import is_label_heading
from kdcache.inputs.tables import Row, Table, heading_key
from kdcache.reading import Reading

PLAIN = (".txt", ".text", ".md")
SUFFIXES = (*PLAIN, ".csv", ".tsv", *tables.JSON_LINES, *tables.PARQUET)
MAX_FILE_BYTES = 2 << 30
_TEXT_HEADING = re.compile(
    r"(text|sentence|review|content|document|question|comment(text)?)[12ab]?"
)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise KdcacheError(
            f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Split it, and give the folder."
        )


def read_table(path: Path, reading: Reading) -> Table:
    """A plain file has one text a line."""
    check_size(path)
    suffix = path.suffix.lower()
    if suffix in tables.JSON_LINES:
        return tables.read_json_lines(path)
    if suffix in tables.PARQUET:
        return tables.read_parquet(path)
    named = {heading_key(name) for name in reading.text_column if not name.isdecimal()}

    def is_header(cells: list[str]) -> bool:
        return any(
            _TEXT_HEADING.fullmatch(key) or key in named or is_label_heading(key)
            for key in map(heading_key, cells)
        )

    rows = _csv_rows(path) if suffix == ".csv" else _lines(path, suffix in PLAIN)
    header = []
    if rows and suffix not in PLAIN and is_header(rows[0].cells):
        header, rows = rows[0].cells, rows[1:]
    for line, cells in [] if header else rows:
        if len(cells) != len(rows[0].cells):
            problem = f"{len(cells)} cells, and line {rows[0].line} has {len(rows[0].cells)}"
            raise Table(path, [], []).error(line, f"{problem}. Quote text that holds a comma")
    return tables.make_table(path, header, rows)


def _csv_rows(path: Path) -> list[Row]:
    """Prose holds commas and semicolons alike, so the delimiter is the one that gives even rows."""
    text = read_text(path)
    top = text.split("\n", 50)[:50]

    def evenness(delimiter: str) -> int:
        widths = [
            len(cells)
            for cells in csv.reader((x[:10_000] for x in top), delimiter=delimiter)
            if cells
        ]
        return widths.count(widths[0]) if widths and widths[0] > 1 else 0

    return tables.delimited_rows(path, text, max(",;\t", key=evenness), strict=True)


def _lines(path: Path, is_plain: bool) -> list[Row]:
    """Most files of tabs do not quote, so a quote counts only where it wraps a whole cell."""
    lines = [(n, x) for n, x in enumerate(read_text(path).split("\n"), 1) if x.strip()]
    if is_plain and lines and all(re.search(r"\t\S+$|^\S+\t", x) for _, x in lines):
        raise KdcacheError(
            f"{path} seems to have columns. If so, name it .tsv; if not, replace its tabs."
        )

    def unquoted(cell: str) -> str:
        return found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell

    return [
        Row(n, [x.strip()] if is_plain else [unquoted(cell.strip()) for cell in x.split("\t")])
        for n, x in lines
    ]


def text_columns(table: Table, reading: Reading, most: int) -> list[int]:
    """Those that the user names, or that their headings do, or else the ones that hold phrases."""
    columns = [table.find(name, "--text-column") for name in reading.text_column]
    every = range(table.width)
    phrases = [
        c
        for c in every
        if 2 * sum(" " in row.cells[c] for row in table.rows[:1000]) > len(table.rows[:1000])
        if not is_label_heading(table.title(c))
    ]
    headed = [c for c in every if _TEXT_HEADING.fullmatch(heading_key(table.title(c)))]
    columns = columns or headed or (phrases if table.width > 1 else [0])
    if not 1 <= len(columns) <= most:
        choices = table.header or [str(column + 1) for column in every]
        raise table.error(
            1,
            "which "
            f"{'column holds the texts' if most == 1 else 'one or two columns hold the texts'}: "
            f"{some(choices)}? Say with --text-column",
        )
    return columns
