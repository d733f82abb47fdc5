"""What the name of a split means, in a folder's name, a file's or a cell of a list."""

import re
from collections.abc import Iterable, Sequence

from kdcache.errors import KdcacheError, some, unknown
from kdcache.inputs.source import Request

TRAINING = ("train", "training", "trainval")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")
_NAME = re.compile(rf"(.*[^a-z]|)({'|'.join(TRAINING + HELD_OUT)})((?:set|data)?(?:[^a-z].*)?)")


class NoTrainingSplitError(KdcacheError):
    """The data is all held out. It can be scored on, but not trained on."""

    def __init__(self, request: Request, names: Sequence[str]) -> None:
        self.held_out = f"{request.place}#{(held_out_names(names) or names)[0]}"
        super().__init__(
            f"{request.place} has no training split, only {some(names)}. Name the one that you "
            f"mean: {self.held_out}"
        )


def parse_split(name: str) -> tuple[str, str] | None:
    """The word that names a split and the text around it: `seg_train` gives train and seg_*."""
    match = _NAME.fullmatch(name.lower())
    return (match[2], f"{match[1]}*{match[3]}") if match else None


def is_training(name: str) -> bool:
    return bool((parsed := parse_split(name)) and parsed[0] in TRAINING)


def held_out_names(names: Iterable[str]) -> list[str]:
    """Validation splits first, then test splits."""
    words = {name: parsed[0] for name in names if (parsed := parse_split(name))}
    return [name for word in HELD_OUT for name in sorted(words) if words[name] == word]


def chosen_names(request: Request, names: Sequence[str]) -> list[str]:
    """The split after the #, or else the training splits."""
    if request.split:
        if chosen := [name for name in names if name.casefold() == request.split.casefold()]:
            return chosen
        raise unknown(f"split of {request.place}", request.split, names)
    if chosen := [name for name in names if is_training(name)]:
        return chosen
    raise NoTrainingSplitError(request, names)


def held_out_locations(request: Request, names: Iterable[str]) -> list[str]:
    """For data that holds its own splits. A split that was asked for by name has no others."""
    own = [] if request.split else [f"{request.place}#{name}" for name in held_out_names(names)]
    return [*request.held_out, *own]


def refuse_split(request: Request) -> None:
    if request.split:
        raise KdcacheError(
            f"{request.place} names no splits, so it has no '{request.split}'. Leave out the #. "
            "For a split that is a folder, give that folder."
        )
