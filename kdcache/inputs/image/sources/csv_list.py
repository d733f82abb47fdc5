"""A CSV file of image paths and labels."""

import csv
import io
import re
from pathlib import Path

from kdcache.config import read_text
from kdcache.errors import KdcacheError
from kdcache.inputs.image.decoding import EXTENSIONS
from kdcache.inputs.source import FileSource, Listing

_PATH_HEADER = re.compile(r"(image|img|file)?(path|name)|image|img|file")
_LABEL_HEADER = re.compile(r"(label|class|category|target)(name|id|s)?")
_LINES_BEFORE_HEADER = 50

Row = tuple[int, list[str]]  # a line number and its cells


class CsvSource(FileSource):
    kind = "csv"

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self.root = path.parent

    def _list(self) -> Listing:
        rows, path_column, label_column, width = self._table()
        keys: list[str] = []
        names: list[str | None] = []
        seen: dict[str, tuple[int, str]] = {}
        spellings: dict[str, tuple[int, str]] = {}
        for line, cells in rows:
            if any(cells[width:]):
                raise self._error(line, f"more than {width} cells. Quote text that holds a comma")
            cells += [""] * (width - len(cells))
            key = cells[path_column].replace("\\", "/")
            # Spreadsheets and pandas write 3 as 3.0 in a column that has blanks.
            label = "" if label_column is None else cells[label_column]
            label = re.sub(r"^(\d+)[.,]0+$", r"\1", label)
            if "\n" in key + label:
                raise self._error(line, "a cell runs over several lines. Close its quotation mark")
            if not key or "\0" in key:
                raise self._error(line, "no image path. Add it, or delete the row")
            if not _is_image(key) and not (self.root / key).is_file():
                raise self._error(line, f"'{key}' is not an image. Correct or delete the row")
            for earlier, other in (
                seen.setdefault(key, (line, label)),
                spellings.setdefault(label.casefold(), (line, label)),
            ):
                if other != label:
                    conflict = f"the label '{label}' conflicts with '{other}' on line {earlier}"
                    raise self._error(line, f"{conflict}. Make them agree")
            keys.append(key)
            names.append(label or None)
        return Listing.from_names(keys, names, numbered=True)

    def _table(self) -> tuple[list[Row], int, int | None, int]:
        """The data rows, the path and label columns, and the number of columns."""
        text = read_text(self.location)
        top = "\n".join(text.split("\n", _LINES_BEFORE_HEADER)[:_LINES_BEFORE_HEADER])
        # The delimiter is the one that sets an image path apart, in a row with the most cells.
        starts = {d: _first_image_row(self._rows(top, d)) for d in ",;\t|"}
        delimiter = max(starts, key=lambda d: len(row[1]) if (row := starts[d]) else 0)
        rows = self._rows(text, delimiter)
        first = starts[delimiter]
        if first is None:
            raise self._error(1, "no image paths. List one image a row, as path,label")
        path_column = next(i for i, cell in enumerate(first[1]) if _is_image(cell))
        above = [row for row in rows if row[0] < first[0]]
        rows = rows[len(above) :]
        headers = [[re.sub(r"[^a-z]", "", cell.lower()) for cell in row[1]] for row in above]
        for header in reversed(headers):
            labels = [i for i, cell in enumerate(header) if _LABEL_HEADER.fullmatch(cell)]
            labels = [i for i in labels if header[i] == "label"] or labels
            paths = [i for i, cell in enumerate(header) if _PATH_HEADER.fullmatch(cell)]
            paths = [i for i in paths if "path" in header[i]] or paths
            if len(labels) == 1 and len(header) > 1:
                return rows, paths[0] if len(paths) == 1 else path_column, labels[0], len(header)
        others = {i for _, cells in rows for i, cell in enumerate(cells) if cell} - {path_column}
        if len(others) > 1:
            raise self._error(first[0], "several columns could be the label. Head one 'label'")
        label_column = others.pop() if others else None
        return rows, path_column, label_column, max(path_column, label_column or 0) + 1

    def _rows(self, text: str, delimiter: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise self._error(reader.line_num, f"{error}. Correct that line") from None
        return [row for row in rows if any(row[1])]

    def _error(self, line: int, problem: str) -> KdcacheError:
        return KdcacheError(f"{self.location}, line {line}: {problem}.")


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)


def _first_image_row(rows: list[Row]) -> Row | None:
    return next((row for row in rows if any(map(_is_image, row[1]))), None)
