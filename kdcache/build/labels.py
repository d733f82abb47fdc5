"""Which logit each of the data's classes is, and the check that the teacher agrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kdcache.errors import KdcacheError, some
from kdcache.inputs.image.sources.opening import CODE_KINDS
from kdcache.models.classes import match_names, numbered
from kdcache.store.arrays import Array
from kdcache.store.manifest import Manifest

MIN_ROWS_TO_JUDGE = 32
_MIN_ROWS_OF_A_CLASS = 6


@dataclass(frozen=True)
class Classes:
    names: Sequence[str]  # of the stored logits
    label_map: Sequence[int]
    kept_logits: Sequence[int] | None = None


def own_classes(data: Sequence[str]) -> Classes:
    return Classes(data, range(len(data)))


def match_teacher(
    data: Sequence[str], names: Sequence[str] | None, count: int, numbers_are_meant: bool
) -> Classes | list[str]:
    """The matched classes, or else the names that could not be matched."""
    are_numbers = list(data) == numbered(len(data))
    if names is None and len(data) == count:
        return own_classes(
            data
        )  # the order in which a data set sorts them; the first rows check it
    if names and are_numbers and numbers_are_meant and len(data) == count and "0" not in names:
        return Classes(names, range(count))
    names = names or numbered(count)
    matched = match_names(data, names)
    if None in matched:
        return [name for name, match in zip(data, matched, strict=True) if match is None]
    return Classes(names, [match or 0 for match in matched])


def numbers_are_meant(kind: str) -> bool:
    """A Dataset's integer labels and a mask's values are class numbers; folder names are not."""
    return kind in (*CODE_KINDS, "masks")


def unmatched_error(
    unmatched: Sequence[str], teacher: str, names: Sequence[str] | None, count: int
) -> KdcacheError:
    theirs = f"are {some(names, 3)}" if names else "have no names"
    return KdcacheError(
        f"These labels match none of the teacher's classes, or more than one: {some(unmatched)}. "
        f"The {count:,} classes of {teacher} {theirs}. Pass --head probe to fit a head for your "
        "classes, --teacher-classes FILE to name the teacher's, or --ignore-labels."
    )


def subset(classes: Classes, data: Sequence[str]) -> Classes:
    kept = list(dict.fromkeys(classes.label_map))
    if len(kept) != len(data) or len(kept) < 2:
        raise KdcacheError(
            "--head subset needs two or more labels, each a different teacher class."
        )
    return Classes(data, range(len(data)), kept)


def check_accuracy(manifest: Manifest, labels: Array, predicted: Array) -> None:
    """Stop if the teacher scores near chance, or takes some classes for each other throughout."""
    labels, predicted = labels[labels >= 0], predicted[labels >= 0]
    if len(labels) < MIN_ROWS_TO_JUDGE:
        return
    accuracy, chance = float((labels == predicted).mean()), 1 / len(manifest.classes)
    if accuracy < chance + 0.02 + 2.5 * math.sqrt(chance * (1 - chance) / len(labels)):
        problem = (
            f"scores {accuracy:.1%} on {len(labels):,} labelled rows, near chance ({chance:.1%})"
        )
    elif swaps := _swapped_classes(labels, predicted):
        pairs = [
            f"{manifest.classes[ours]} for {manifest.classes[theirs]}" for ours, theirs in swaps
        ]
        problem = f"almost always takes {some(pairs)}"
    else:
        return
    preprocessing = manifest.preprocessing
    raise KdcacheError(
        f"The teacher {problem}. Likely causes: its classes are in another order than the labels "
        "(name them with --teacher-classes FILE); its preprocessing is not size "
        f"{preprocessing.size}, mean {preprocessing.mean}, std {preprocessing.std} (--image-size, "
        "--normalize); or its weights are untrained (--weights). Pass --allow-low-accuracy to go "
        "on regardless."
    )


def _swapped_classes(labels: Array, predicted: Array) -> list[tuple[int, int]]:
    """Classes that go to another class, which itself goes elsewhere: the mark of a wrong order."""
    goes_to = {}
    for label in np.flatnonzero(np.bincount(labels) >= _MIN_ROWS_OF_A_CLASS).tolist():
        votes = np.bincount(predicted[labels == label])
        if votes.argmax() != label and votes.max() >= 0.6 * votes.sum():
            goes_to[label] = int(votes.argmax())
    is_chain = any(target in goes_to for target in goes_to.values())
    return list(goes_to.items()) if is_chain else []
