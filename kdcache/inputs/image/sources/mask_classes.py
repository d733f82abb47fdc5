"""The files that name the classes of masks, by number or by colour."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from kdcache.config import read_text
from kdcache.errors import KdcacheError
from kdcache.inputs.image.sources.files import child
from kdcache.inputs.source import read_names, tidy
from kdcache.reading import Reading
from kdcache.specs import IGNORED_PIXEL

COLOUR_TABLES = ("colours.txt", "colors.txt", "label_colors.txt", "labelmap.txt", "class_dict.csv")
_RGB = r"(?P<r>\d+)[\s,;]+(?P<g>\d+)[\s,;]+(?P<b>\d+)"
_COLOUR_LINES = (rf"{_RGB}[\s,;:]+(?P<name>.+)", rf"(?P<name>.+?)[\s,;:]+{_RGB}(?::.*|[,;]*)")


@dataclass(frozen=True)
class MaskClasses:
    names: list[str] = field(default_factory=list)
    colours: dict[int, int] = field(default_factory=dict)  # from 0xRRGGBB to a mask value
    file: str = ""


def find_mask_classes(folder: Path, reading: Reading) -> MaskClasses:
    """From the folder, or else from the one above it, which splits share."""
    for home in (folder, folder.parent):
        if reading.format_1:
            if (old := home / "classes.txt").is_file():
                lines = read_text(old).strip().splitlines()
                return MaskClasses([line.strip() for line in lines], file=old.name)
        elif file := child(home, *COLOUR_TABLES):
            return _read_colours(file)
        elif file := child(home, "classes.txt", "class_names.txt"):
            return MaskClasses(read_names(file), file=file.name)
        elif file := child(home, "_classes.csv"):
            return _read_numbered(file)
    return MaskClasses()


def _read_colours(file: Path) -> MaskClasses:
    names: list[str] = []
    colours: dict[int, int] = {}
    lines = [(n, tidy(text)) for n, text in enumerate(read_text(file).splitlines(), 1)]
    lines = [(n, text) for n, text in lines if text.strip(",;") and not text.startswith("#")]
    for line, text in lines:
        match = next(filter(None, (re.fullmatch(form, text) for form in _COLOUR_LINES)), None)
        if not match and line == lines[0][0] and not re.search(r"\d", text):
            continue  # a header
        channels = [int(match[channel]) for channel in "rgb"] if match else []
        if not match or max(channels) > 255 or int.from_bytes(channels) in colours:
            raise KdcacheError(
                f"{file}, line {line}: write a name and a colour of its own, as: road 128 64 128"
            )
        name = match["name"].strip('"')
        is_ignored = name.lower() in ("void", "ignore")
        if not is_ignored and name not in names:
            names.append(name)
        colours[int.from_bytes(channels)] = IGNORED_PIXEL if is_ignored else names.index(name)
    return MaskClasses(names, colours, file.name)


def _read_numbered(file: Path) -> MaskClasses:
    """Roboflow's lines of `pixel value, class`."""
    rows = [re.split(r" ?[,;] ?", line, maxsplit=1) for line in read_names(file)]
    named = {int(row[0]): row[-1] for row in rows if row[0].isdecimal()}
    if not named or sorted(named) != list(range(len(named))):
        raise KdcacheError(f"{file} must have lines of 'value, class', with values from 0 up.")
    return MaskClasses([named[value] for value in sorted(named)], file=file.name)
