"""Finding files and split folders."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from kdcache.errors import KdcacheError, some
from kdcache.inputs.image.decoding import EXTENSIONS
from kdcache.inputs.splits import held_out_names, is_training, parse_split
from kdcache.reading import Reading

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_OUTPUT_MARKERS = {"zarr.json", "run.json", "sweep.json"}  # of a cache, a run and a sweep


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if not e.name.startswith(".") and e.name not in _CLUTTER]
    except OSError as error:
        raise KdcacheError(f"Cannot list {folder}: {error.strerror}. Check the path.") from None
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def find_files(
    folder: Path | str, endings: tuple[str, ...], prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Relative paths, in a fixed order. Links are followed, except into a loop."""
    real = os.path.realpath(folder)
    found = [] if real in above else entries(folder)
    if above and any(entry.name in _OUTPUT_MARKERS for entry in found):
        return
    for entry in found:
        if entry.is_dir():
            yield from find_files(entry.path, endings, f"{prefix}{entry.name}/", (*above, real))
        elif entry.name.lower().endswith(endings):
            yield prefix + entry.name


def find_images(folder: Path | str) -> Iterator[str]:
    return find_files(folder, EXTENSIONS)


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that the folder holds, in any letter case."""
    held = {entry.name.lower(): entry.name for entry in entries(folder)} if folder.is_dir() else {}
    found = (name if (folder / name).exists() else held.get(name.lower()) for name in names)
    return next((folder / name for name in found if name), None)


def fold(name: str) -> str:
    """Equal for names that Windows or macOS would take for one."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(name: str) -> str:
    return name.rpartition(".")[0]


class Partners:
    """Finds the file that has a name, whatever its extension and, failing that, its case."""

    def __init__(self, by_stem: dict[str, str]) -> None:
        self.files = list(by_stem.values())
        self._exact = by_stem
        self._folded = {fold(name): file for name, file in by_stem.items()}

    @staticmethod
    def among(files: Iterable[str]) -> "Partners":
        return Partners({stem(file): file for file in files})

    def named(self, name: str) -> str | None:
        return self._exact.get(name) or self._folded.get(fold(name))


def image_folders(root: Path) -> list[str]:
    """The names of the folders that hold images, at any depth, and that kdcache did not make."""
    return [
        entry.name
        for entry in entries(root)
        if entry.is_dir() and any(find_files(entry.path, EXTENSIONS, above=(str(root),)))
    ]


def find_splits(root: Path, reading: Reading) -> tuple[Path, list[Path]]:
    """The training folder and the held-out ones. A root without splits is all training data."""
    if reading.format_1:
        return _format_1_splits(root)
    parsed = {e.name: split for e in entries(root) if e.is_dir() and (split := parse_split(e.name))}
    if not parsed:
        return root, []
    folders = image_folders(root)
    trains = [name for name in parsed if is_training(name) and name in folders]
    for train in sorted(trains, key=len):
        # seg_train goes with seg_test, and bullet_train does not go with test_tube.
        around = (parsed[train][1], "*")
        held_out = [name for name in held_out_names(parsed) if parsed[name][1] in around]
        if held_out or folders == [train]:
            return _inner(root / train), [_inner(root / n) for n in held_out if n in folders]
    # Beside other classes, "train" is the vehicle, unless it is itself sorted into classes.
    nested = [n for n in folders if n in parsed and len(image_folders(root / n)) > 1]
    are_all_splits = len(folders) > 1 and set(folders) <= set(parsed)
    if (nested or are_all_splits) and reading.labels_as != "written":
        raise KdcacheError(
            f"The folders of {root} ({some(folders)}) could be splits or classes. Give the one "
            f"that you mean, such as {root / (trains or nested or folders)[0]}, or pass "
            "--labels-as written if they are classes."
        )
    return root, []


def _inner(split: Path) -> Path:
    """Unpacking an archive often gives train/train/."""
    is_doubled = [entry.name for entry in entries(split)] == [split.name]
    return split / split.name if is_doubled else split


def _format_1_splits(root: Path) -> tuple[Path, list[Path]]:
    folders = {entry.name.lower(): Path(entry.path) for entry in entries(root) if entry.is_dir()}
    train = next((folders[name] for name in ("train", "training") if name in folders), None)
    names = ("val", "valid", "validation", "test", "testing")
    held_out = [folders[name] for name in names if name in folders]
    if train is None or (not held_out and len(folders) > 1):
        return root, []
    return train, held_out
