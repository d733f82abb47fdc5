"""Finding the data to score on, numbering its labels, and keeping out what was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kdcache.errors import KdcacheError, some
from kdcache.inputs.scan import scan
from kdcache.inputs.source import CODE_KINDS, Source
from kdcache.models.classes import match_names, numbered
from kdcache.progress import say
from kdcache.reading import Reading
from kdcache.specs import UNLABELLED, AnyPreprocessing, Place, is_there
from kdcache.store.arrays import Array
from kdcache.stream.base import Labels
from kdcache.stream.scanned import Scanned
from kdcache.tasks.common.base import Task


@dataclass(frozen=True)
class Trained:
    """What a model learns from."""

    classes: Sequence[str]  # the name of each logit
    label_map: Mapping[str, int]  # the logit of each of the data's classes
    hashes: Array  # of the samples that it sees
    labelled: Array  # the hashes of all the data's labelled samples
    location: str | None
    preprocessing: AnyPreprocessing


def named_source(
    val: Any, stored: Place | None, home: object, task: Task, reading: Reading
) -> Source | None:
    """What the user names now, or named before, if that is still there."""
    if val is not None:
        return task.input.open_held_out(val, task.labels, reading)
    if stored and (is_there(found := stored.find(home)) or "#" in found):
        return task.input.open(found, task.labels, reading, run_code=False)
    return None


def place_of(source: Source | None, home: object) -> Place | None:
    return Place.of(source.location, home) if source and source.kind not in CODE_KINDS else None


def for_validation(
    named: Source | None,
    training: Source | None,
    task: Task,
    trained: Trained,
    skip_unreadable: bool,
) -> Scanned | None:
    """The named data, or else the training data's own validation split."""
    if named:
        return for_scoring(named, task, trained, skip_unreadable)
    if not (training and (own := training.validation())):
        return None
    scanned = _unseen(_numbered(own, task, trained, skip_unreadable), trained)
    return scanned if scanned.labels.known.any() else None


def for_scoring(source: Source, task: Task, trained: Trained, skip_unreadable: bool) -> Scanned:
    """A user who names the training data itself means to score on it."""
    scanned = _numbered(source, task, trained, skip_unreadable)
    whole = trained.labelled if len(trained.labelled) else trained.hashes
    if source.location == trained.location or np.isin(whole, scanned.samples.hashes).all():
        return scanned
    if not (scanned := _unseen(scanned, trained)).labels.known.any():
        raise KdcacheError(
            f"All the labelled {source.unit} of {source} are among those trained on, so a score "
            "would flatter. Give other data, or the whole of the training data to score on that."
        )
    return scanned


def _unseen(scanned: Scanned, trained: Trained) -> Scanned:
    seen, source = np.isin(scanned.samples.hashes, trained.hashes), scanned.source
    if not seen.any():
        return scanned
    first = source.name_of(scanned.samples.keys[int(seen.argmax())])
    say(
        f"{seen.sum():,} {source.unit} of {source} are also trained on, such as {first}. Scores "
        "leave them out."
    )
    return replace(scanned.subset(~seen), left_out=int(seen.sum()))


def _numbered(source: Source, task: Task, trained: Trained, skip_unreadable: bool) -> Scanned:
    """Labels are matched by name. An open set is judged on classes that it has never seen."""
    source = task.input.cut_for(source, trained.preprocessing)
    samples, classes, known = scan(source, skip_unreadable), trained.classes, trained.label_map
    names = samples.classes
    if not (samples.labels >= 0).any():
        raise KdcacheError(f"{source} has no labels to score against. Give labelled {source.unit}.")
    matched = [
        known.get(name, match)
        for name, match in zip(names, match_names(names, classes), strict=True)
    ]
    first = UNLABELLED if known.get("0") == UNLABELLED else 0
    are_numbers = source.numbers_are_meant and names == numbered(len(names))
    if task.is_open_set:
        matched = list(range(len(names)))
    elif are_numbers and len(names) + first <= len(classes) and (first or "0" not in classes):
        matched = list(range(first, len(names) + first))
    if strangers := [name for name, match in zip(names, matched, strict=True) if match is None]:
        raise KdcacheError(
            f"{source} has classes that the model lacks: {some(strangers)}. The model's are "
            f"{some(classes)}. Rename or remove them."
        )
    label_map = [match or 0 for match in matched]
    scanned = Scanned(
        source,
        samples,
        Labels.of(task.labels, samples.labels, samples.values, label_map, len(classes)),
    )
    # Where labels have a place, no label is not the same as an empty one.
    return scanned.subset(scanned.labels.known) if task.labels_are_placed else scanned


def check_holdout(held: Array, val: Any) -> None:
    if val is not None:
        raise KdcacheError("--holdout and --val both choose the validation data. Give one of them.")
    if held.all() or not held.any():
        raise KdcacheError(f"{len(held)} samples are too few to hold out a tenth. Give --val.")
