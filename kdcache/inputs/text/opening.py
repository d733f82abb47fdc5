"""From a DATA argument to the source of its texts."""

import os
from pathlib import Path
from typing import Any

from kdcache.errors import KdcacheError, some
from kdcache.inputs import splits
from kdcache.inputs.source import Request, Source, split_location
from kdcache.inputs.text.corpus import Corpus
from kdcache.inputs.text.files import SUFFIXES
from kdcache.inputs.text.sources import WholeTexts
from kdcache.reading import LabelKind, Reading

_NOTES = ("readme", "license", "licence")


def open_source(data: Any, labels: LabelKind, reading: Reading) -> Source:
    if isinstance(data, Source):
        return data
    place, split = (
        split_location(os.fspath(data)) if isinstance(data, str | os.PathLike) else ("", None)
    )
    path = Path(place).expanduser().resolve()
    paths = [path] if path.is_file() else _files_in(path) if place else []
    if not paths or paths[0].suffix.lower() not in SUFFIXES:
        raise KdcacheError(
            f"There is no text at {place or f'the {type(data).__name__} object'}. Give a file, or "
            f"a folder of files, with one of the extensions {' '.join(SUFFIXES)}."
        )
    request = Request(str(path), labels, reading, split, open=open_source)
    words = {file: parsed[0] for file in paths if (parsed := splits.parse_split(file.stem))}
    if path.is_dir() and words:
        if odd := [file.name for file in paths if file not in words]:
            raise KdcacheError(
                f"{path} has files for splits, and others: {some(odd)}. Move those out, or give "
                "one file."
            )
        names = sorted(set(words.values()))
        chosen = splits.chosen_names(request, names)
        held_out = splits.held_out_locations(request, names)
        paths = [file for file in paths if words[file] in chosen]
        request = Request(
            str(path) + f"#{split}" * bool(split), labels, reading, None, held_out, open_source
        )
    return (Corpus if labels == "tokens" else WholeTexts)(request, paths)


def _files_in(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob("*"))
        if path.is_file() and path.suffix.lower() in SUFFIXES
        if not path.name.startswith((".", "~$")) and path.stem.lower() not in _NOTES
    ]
