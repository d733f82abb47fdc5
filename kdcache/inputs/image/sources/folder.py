"""A folder of class folders, or a flat folder of unlabelled images."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from kdcache.inputs.image.decoding import EXTENSIONS
from kdcache.inputs.source import FileSource, Listing, read_file
from kdcache.progress import say

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _CLUTTER]
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def find_images(folder: Path | str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative paths, in a fixed order. Links are followed, except into a loop."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from find_images(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield prefix + entry.name


def find_splits(root: Path) -> tuple[Path, Path | None]:
    """The training and validation folders. A root without splits is all training data."""
    folders = {entry.name.lower(): Path(entry.path) for entry in _entries(root) if entry.is_dir()}
    train = next((folders[name] for name in TRAIN_NAMES if name in folders), None)
    held_out = [folders[name] for name in VALIDATION_NAMES if name in folders]
    # Beside other classes, and with no validation folder, "train" is the vehicle.
    if train is None or (not held_out and len(folders) > 1):
        return root, None
    return train, next((folder for folder in held_out if any(find_images(folder))), None)


class FolderSource(FileSource):
    kind = "folder"

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self.root, self._validation = find_splits(path)

    def _list(self) -> Listing:
        keys = list(find_images(self.root))
        names = [key.partition("/")[0] if "/" in key else None for key in keys]
        if 0 < (loose := names.count(None)) < len(keys):
            say(f"{loose:,} images in {self.root} are in no class folder, so they are unlabelled.")
        return Listing.from_names(keys, names, numbered=False)

    def read(self, key: str) -> bytes:
        path = self.root / key
        if not key.isascii() and not path.exists():
            # A copy between macOS and Linux can change how accents are spelled.
            spellings = (unicodedata.normalize(form, key) for form in ("NFC", "NFD"))
            path = next((p for name in spellings if (p := self.root / name).exists()), path)
        return read_file(path)

    def labels_of(self, keys: list[str]) -> None:
        return None

    def validation(self) -> "FolderSource | None":
        return type(self)(self._validation) if self._validation else None


class ImageList(FileSource):
    """Files that the user named one by one."""

    kind = location = "the given images"

    def __init__(self, paths: list[str]) -> None:
        self.root = Path()
        self._paths = paths

    def _list(self) -> Listing:
        return Listing.from_names(self._paths, [None] * len(self._paths), numbered=False)
