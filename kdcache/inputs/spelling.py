"""From labels as people write them to class names and numbers. What is in doubt stops."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from kdcache.errors import KdcacheError, some
from kdcache.inputs.source import tidy
from kdcache.reading import Reading

# `none` and `unknown` are left out: they are common names of real classes.
_NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-", "\u2013", "\u2014")
_NO_CLASS = (*_NO_VALUE, "-1", "unlabelled", "unlabeled")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Where = Callable[[int], str]  # names the place of the label at a position


def class_names(written: Sequence[str], reading: Reading, where: Where) -> list[str | None]:
    """The class of each label, or None where it says that there is none."""
    if reading.labels_as == "written":
        return [unicodedata.normalize("NFC", label) or None for label in written]
    tidied = {label: tidy(label) for label in set(written)}
    names = [tidied[label] for label in written]
    counts = Counter(names)
    real = [name for name in counts if name.casefold() not in _NO_CLASS]
    usual: dict[str, str] = {}
    for name in sorted(real, key=lambda name: (counts[name], name), reverse=True):
        if (other := usual.setdefault(name.casefold(), name)) != name and not reading.labels_as:
            raise KdcacheError(
                f"{where(names.index(name))}: '{name}' differs only in letter case from '{other}' "
                f"({where(names.index(other))}). Make them agree, or pass --labels-as tidied if "
                "they are one class, or --labels-as written if they are two."
            )
    for name in counts:
        if name and name not in real and not reading.labels_as and _looks_like(name, real):
            raise KdcacheError(
                f"{where(names.index(name))}: beside {some(sorted(real))}, '{name}' could be a "
                "class or mean no label. Pass --labels-as written if it is a class, or "
                "--labels-as tidied if it is not."
            )
    return [usual.get(name.casefold()) for name in names]


def _looks_like(name: str, classes: Sequence[str]) -> bool:
    """As -1 is like 1 among signs, and NA like EU among continents."""
    if name == "-1":
        are_signs = "1" in classes and set(classes) <= {"0", "1"}
        return are_signs or any(re.fullmatch(r"\+1|-\d+", other) for other in classes)
    is_short = len(name) <= 2 and any(len(c) == len(name) and not is_number(c) for c in classes)
    return is_short and all(len(other) <= 2 for other in classes)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.replace("\u2212", "-")))


def is_blank(text: str) -> bool:
    return tidy(text).casefold() in _NO_VALUE


def numbers(written: Sequence[str], where: Where) -> list[float]:
    """One column's values, with NaN for a blank. It may use a decimal comma throughout."""
    cells = [tidy(cell).replace("\u2212", "-") for cell in written]
    commas = [cell for cell in cells if "," in cell]
    is_in_doubt = all(map(_GROUPED.fullmatch, commas)) or any("." in cell for cell in cells)
    values = []
    for position, cell in enumerate(cells):
        if is_blank(cell):
            values.append(math.nan)
        elif not is_number(cell) or abs(value := float(cell.replace(",", "."))) > 3e38:
            raise KdcacheError(
                f"{where(position)}: '{cell}' is not a plain number. Correct it, or name the "
                "columns of numbers with --label-column."
            )
        elif "," in cell and is_in_doubt:
            raise KdcacheError(
                f"{where(position)}: the comma in '{cell}' could mark decimals or thousands. "
                "Write the column with a decimal point and no grouping."
            )
        else:
            values.append(value)
    return values
