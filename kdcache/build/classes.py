"""Which of a teacher's logits each of the data's classes is."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kdcache.errors import KdcacheError, some
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Source, read_names
from kdcache.models.classes import match_names, numbered
from kdcache.models.model import Model
from kdcache.specs import UNLABELLED
from kdcache.store.arrays import Array
from kdcache.store.manifest import Manifest
from kdcache.store.spec import LogitsSpec, NamesFrom
from kdcache.store.table import SampleTable

Renames = Callable[[], dict[str, int]]  # the stored logit of classes that may have a new name


@dataclass(frozen=True)
class Names:
    """A teacher's classes, and which of them each of the data's is: None where none is."""

    names: Sequence[str] | None
    origin: NamesFrom | None
    count: int
    matched: Sequence[int | None]

    @property
    def shown(self) -> Sequence[str]:
        return self.names or numbered(self.count)

    @property
    def fits(self) -> bool:
        return None not in self.matched


def find_names(
    model: Model,
    count: int,
    file: str | None,
    stored: LogitsSpec | None,
    data: Sequence[str],
    source: Source,
    renames: Renames,
) -> Names:
    """Names that were settled once are kept, whatever happens to the data's order."""
    names: Sequence[str] | None = (
        model.class_names if len(model.class_names or ()) == count else None
    )
    origin: NamesFrom | None = "teacher" if names else None
    if file:
        names, origin = read_names(file), "file"
        if len(names) != count:
            raise KdcacheError(f"{file} names {len(names)} classes; the teacher has {count}.")
    elif stored and stored.names and not (stored.order and names and stored.output is None):
        unnamed = (f"class {number}" for number in range(len(stored.names), count))
        names, origin = [*stored.names, *unnamed], stored.names_from
    are_numbers = source.numbers_are_meant and list(data) == numbered(len(data))
    if model.reduces_labels and are_numbers and len(data) <= count + 1:
        return Names(names, origin, count, range(UNLABELLED, len(data) - 1))
    if names is None and len(data) == count:  # in the data's order, which the accuracy then checks
        return Names(data, "data", count, range(count))
    if names and are_numbers and len(data) == count and "0" not in names:
        return Names(names, origin, count, range(count))
    matched = match_names(data, names or numbered(count))
    if model.reduces_labels and matched[:1] == [None]:
        matched[0] = UNLABELLED
    if None in matched and stored and names and not file:
        names, before = list(names), renames()
        for number, name in enumerate(data):
            if matched[number] is None and name in before:
                logit = stored.order[before[name]] if stored.order else before[name]
                if logit not in matched:
                    names[logit], matched[number] = name, logit
    return Names(names, origin, count, matched)


def find_renames(previous: Manifest, table: SampleTable, samples: Samples) -> dict[str, int]:
    """Each class is known by its samples: the logit that most of them had before."""
    label_map = previous.spec.label_map
    if previous.spec.labels != "class":
        is_alike = len(samples.classes) == len(label_map)
        return dict(zip(samples.classes, label_map, strict=True)) if is_alike else {}
    before = dict(zip(table.hashes.tolist(), table.labels.tolist(), strict=True))
    pairs = zip(samples.labels.tolist(), map(before.get, samples.hashes.tolist()), strict=True)
    votes = Counter((now, old) for now, old in pairs if now >= 0 and old is not None and old >= 0)
    sizes = np.bincount(table.labels[table.labels >= 0])
    return {
        samples.classes[now]: label_map[old]
        for (now, old), count in votes.items()
        if 2 * count > sizes[old]
    }


def unmatched_error(found: Names, data: Sequence[str], teacher: str) -> KdcacheError:
    unmatched = [name for name, match in zip(data, found.matched, strict=True) if match is None]
    theirs = f"are {some(found.names, 3)}" if found.names else "have no names"
    return KdcacheError(
        f"These labels match none of the teacher's classes, or more than one: {some(unmatched)}. "
        f"The {found.count:,} classes of {teacher} {theirs}. Pass --head probe to fit a head for "
        "your classes, --teacher-classes FILE to name the teacher's, or --ignore-labels."
    )


def other_order(data: Sequence[str]) -> list[str] | None:
    """Numbers are sorted as text by some tools, with 10 before 2, and by value by others."""
    if not all(name.isdecimal() for name in data):
        return None
    return next(
        (order for order in (sorted(data), sorted(data, key=int)) if order != list(data)), None
    )


def settle_order(
    data: Sequence[str], other: Sequence[str], labels: Array, predicted: Array, teacher: str
) -> Sequence[str]:
    """The order under which the teacher is right, on the samples where the two differ."""
    as_other = np.array([other.index(name) for name in data])[labels]
    differs = as_other != labels
    hits = [int((predicted == truth)[differs].sum()) for truth in (labels, as_other)]
    if max(hits) < 2 * min(hits) + 3:
        raise KdcacheError(
            f"The classes of {teacher} may be in the order of text (0, 1, 10, 11, 2) or of "
            "numbers, and its answers do not show which. List them in its order with "
            "--teacher-classes FILE."
        )
    return data if hits[0] > hits[1] else other


def arrange(
    found: Sequence[Names], data: Sequence[str], is_subset: bool, teachers: Sequence[str]
) -> tuple[Sequence[str], Sequence[int], list[tuple[int, ...] | None]]:
    """The stored logits' names, the logit of each of the data's classes, and teachers' orders."""
    matches = [[match or 0 for match in names.matched] for names in found]
    if is_subset:
        if any(len(set(row)) != len(data) or min(row) < 0 for row in matches):
            raise KdcacheError("--head subset needs each label to be a different teacher class.")
        return data, range(len(data)), [tuple(row) for row in matches]
    classes, orders = found[0].shown, list[tuple[int, ...] | None]([None])
    for names, teacher in zip(found[1:], teachers[1:], strict=True):
        order = match_names(classes, names.shown)
        for ours, theirs in zip(matches[0], names.matched, strict=True):
            order[ours] = theirs
        if names.count != len(classes) or len(set(order) - {None}) != len(classes):
            raise KdcacheError(
                f"The classes of {teacher} ({some(names.shown, 3)}) are not those of {teachers[0]} "
                f"({some(classes, 3)}). Name them with teacher-classes, or keep only your own "
                "classes with --head subset or --head probe."
            )
        orders.append(tuple(match or 0 for match in order))
    return classes, matches[0], orders
