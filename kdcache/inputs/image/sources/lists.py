"""A table that names image files, and their labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from kdcache.config import read_text
from kdcache.errors import KdcacheError, some
from kdcache.inputs import spelling, splits, tables
from kdcache.inputs.image.decoding import EXTENSIONS
from kdcache.inputs.image.sources.base import FileSource
from kdcache.inputs.image.sources.files import find_images, fold, is_image, stem
from kdcache.inputs.source import Listing, Request
from kdcache.inputs.table_labels import TableLabels, is_label_heading
from kdcache.inputs.tables import Row, Table, heading_key
from kdcache.reading import Reading

_PATH_HEADING = re.compile(r"(image|img|file)?(path|name)|image|img|file")
_ID_HEADING = re.compile(r"(image|img|file)?id")
_SPACED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))(?:\s+(.*))?", re.IGNORECASE)


class ListSource(FileSource):
    kind = "csv"

    def __init__(self, request: Request, path: Path) -> None:
        super().__init__(request, path.parent)
        self._path = path

    @cached_property
    def table(self) -> Table:
        if self._path.suffix.lower() in tables.JSON_LINES:
            return tables.read_json_lines(self._path)
        if self._path.suffix.lower() in tables.PARQUET:
            return tables.read_parquet(self._path)
        return _read_text_table(self._path, self.reading)

    @cached_property
    def _path_column(self) -> int:
        table = self.table
        if self.reading.path_column:
            return table.find(self.reading.path_column, "--path-column")
        first = table.rows[0].cells if table.rows else []
        filled = [column for column, cell in enumerate(first) if is_image(cell)]
        headed = _headed(table.header, _PATH_HEADING)
        headed = [c for c in headed if "path" in table.title(c).lower()] or headed
        if filled:
            return headed[0] if len(headed) == 1 and headed[0] in filled else filled[0]
        # With no extension to go by, `name` could as well be a person's name as a file's.
        certain = [column for column in headed if heading_key(table.title(column)) != "name"]
        if len(found := certain or headed + _headed(table.header, _ID_HEADING)) == 1:
            return found[0]
        raise KdcacheError(
            f"Which column of {self._path} names the images: {some(table.header)}? Say with "
            "--path-column."
        )

    @cached_property
    def _labels(self) -> TableLabels:
        return TableLabels(self.table, [self._path_column], self.request.labels, self.reading)

    @cached_property
    def _written(self) -> list[str]:
        names = [cell.replace("\\", "/") for cell in self.table.column(self._path_column)]
        have_extensions = bool(names) and is_image(names[0])
        for (line, _), name in zip(self.table.rows, names, strict=True):
            if "\n" in name:
                raise self.table.error(line, "a cell runs over several lines. Close its quote")
            if not name or "\0" in name:
                raise self.table.error(line, "no image path. Add it, or delete the row")
            if have_extensions and not is_image(name) and not (self.root / name).is_file():
                raise self.table.error(line, f"'{name}' is not an image. Correct or delete the row")
        return names

    @cached_property
    def _splits(self) -> list[str] | None:
        if (
            self._labels.splits
            or self.reading.split_column
            or self.request.place == str(self._path)
        ):
            return self._labels.splits
        # The list of a whole folder, whose own subfolders may be splits.
        folders = [name.partition("/")[0] if "/" in name else "" for name in self._written]
        names = set(folders)
        are_splits = all(map(splits.parse_split, names)) and any(map(splits.is_training, names))
        return folders if are_splits else None

    def _list(self) -> Listing:
        if not self.table.rows:
            return Listing.unlabelled([], self.request.labels)
        rows = chosen_rows(self.request, self._splits, len(self.table.rows))
        hint = self._splits[rows[0]] if self._splits else self._path.stem
        keys = self._locate([self._written[row] for row in rows], hint)
        return self._labels.listing(keys, rows)

    def _locate(self, names: list[str], hint: str) -> list[str]:
        """Paths from the list's folder, for names that lack their folder or their extension."""
        if self.reading.format_1 or any((self.root / name).is_file() for name in names):
            return names
        wanted = {fold(name) for name in names}
        found: dict[str, list[tuple[str, str]]] = defaultdict(list)  # each name's folders and files
        for file in find_images(self.root):
            parts = file.split("/")
            for depth in range(len(parts)):
                tail = fold("/".join(parts[depth:]))
                for name in wanted & {tail, stem(tail)}:
                    found[name].append(("/".join(parts[:depth]), file))
        if any(len(places) > 1 for places in found.values()):
            counts = Counter(home for places in found.values() for home in dict(places))
            homes = [home for home in counts if counts[home] == len(found)]
            homes = [home for home in homes if _same_split(home, hint)] or homes
            for name, places in found.items():
                kept = [place for place in places if [place[0]] == homes]
                if len(kept) != 1 and len(places) > 1:
                    raise KdcacheError(
                        f"'{name}' in {self._path} could be {some([file for _, file in places])}. "
                        "Write whole paths in the list, or move it into its images' folder."
                    )
                found[name] = kept or places
        return [found[fold(name)][0][1] if fold(name) in found else name for name in names]

    def settled(self) -> Reading:
        reading = super().settled()
        return settle_labels(reading, self._labels) if self.table.rows else reading

    def held_out_locations(self) -> Sequence[str]:
        own = self._splits if self.table.rows else None
        return splits.held_out_locations(self.request, set(own or ()))


def chosen_rows(request: Request, split_of_row: list[str] | None, count: int) -> Sequence[int]:
    if not split_of_row:
        splits.refuse_split(request)
        return range(count)
    chosen = splits.chosen_names(request, sorted(set(split_of_row)))
    return [row for row, split in enumerate(split_of_row) if split in chosen]


def settle_labels(reading: Reading, labels: TableLabels) -> Reading:
    """Numbers that were classes here are classes in a validation list too, however few it has."""
    if reading.labels_as or not labels.are_whole_numbers:
        return reading
    return reading.model_copy(update={"labels_as": "tidied"})


def _same_split(folder: str, name: str) -> bool:
    ours, theirs = splits.parse_split(folder), splits.parse_split(name)
    return folder == name or bool(ours and theirs and ours[0][:3] == theirs[0][:3])


def _headed(header: list[str], pattern: re.Pattern[str]) -> list[int]:
    return [n for n, heading in enumerate(header) if pattern.fullmatch(heading_key(heading))]


def _read_text_table(path: Path, reading: Reading) -> Table:
    def is_header(cells: list[str]) -> bool:
        if reading.path_column and not reading.path_column.isdecimal():
            return heading_key(reading.path_column) in map(heading_key, cells)
        return bool(_headed(cells, _PATH_HEADING) or _headed(cells, _ID_HEADING))

    found = tables.read_delimited(path, lambda cells: any(map(is_image, cells)))
    if not found or len(found[1][0].cells) == 1:
        found = _read_spaced(path) or found
    if found:
        above, rows = found
        # A heading stands above the first image, where a title has fewer cells than that row.
        width = max(column for column, cell in enumerate(rows[0].cells) if cell) + 1
        headers = [cells for _, cells in above if any(cells[width - 1 :])]
        known = [c for _, c in above if is_header(c) or any(map(is_label_heading, c))]
        known = [cells for cells in known if len(cells) > 1 or width == 1]
        return tables.make_table(path, (known or headers or [[]])[-1], rows)
    if found := tables.read_delimited(path, is_header):
        header, *rows = found[1]
        return tables.make_table(path, header.cells, rows)
    raise KdcacheError(
        f"{path}, line 1: no image paths. List one image a row, as path,label. Above names that "
        "have no extension, write the heading 'id', or give yours with --path-column."
    )


def _read_spaced(path: Path) -> tuple[list[Row], list[Row]] | None:
    """Lines of `path label`. The extension ends the path, so both may hold spaces."""
    above: list[Row] = []
    rows: list[Row] = []
    for line, text in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if match := _SPACED.fullmatch(text):
            words = (match[2] or "").split()
            labels = words if all(map(spelling.is_number, words)) else [match[2]]
            rows.append(Row(line, [match[1], *labels]))
        elif text:
            (rows if rows else above).append(Row(line, text.split()))
    return (
        (above, rows)
        if any(len(row.cells) > 1 and is_image(row.cells[0]) for row in rows)
        else None
    )
