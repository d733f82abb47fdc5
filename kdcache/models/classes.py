"""Matching the data's class names to a model's outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

_WORDNET_ID = re.compile(r"(n\d{8}) (.*)")


@cache
def imagenet_names(subset: str = "imagenet-1k") -> list[str]:
    """Such as 'n01440764 tench, Tinca tinca'."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return [f"{name} {info.label_name_to_description(name)}" for name in info.label_names()]


def tidy_names(names: Sequence[str]) -> list[str] | None:
    """A hub's class names, with WordNet ids if they are ImageNet's. None for placeholders."""
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    if len(names) == 1000:
        known = imagenet_names()
        agreeing = sum(bool(_aliases(a) & _aliases(b)) for a, b in zip(names, known, strict=True))
        if agreeing > 980:
            return known
    return list(names)


def spoken(name: str) -> str:
    """A class as a sentence has it: 'n02085620-Chihuahua' and 'n02085620' are 'Chihuahua'."""
    if re.fullmatch(r"n\d{8}", name):
        name = next((known for known in imagenet_names() if known.startswith(name)), name)
    return re.sub(r"^n\d{8}[ _-]", "", name).partition(",")[0].replace("_", " ")


def numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _aliases(name: str) -> set[str]:
    whole = [name, *match.groups()] if (match := _WORDNET_ID.fullmatch(name)) else [name]
    return {_fold(alias) for alias in (*whole, *whole[-1].split(","))}


def match_names(wanted: Sequence[str], outputs: Sequence[str]) -> list[int | None]:
    """For each wanted name, the one output that has it, or None."""
    exact = {name: position for position, name in enumerate(outputs)}
    if len(exact) == len(outputs) and all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    owners: dict[str, list[int]] = defaultdict(list)
    for position, name in enumerate(outputs):
        for alias in _aliases(name):
            owners[alias].append(position)

    def find(name: str) -> int | None:
        leading_id = re.match(r"n\d{8}", name)  # as in n02085620-Chihuahua
        found = owners.get(leading_id[0] if leading_id else _fold(name), [])
        return found[0] if len(found) == 1 else exact.get(name) if not found else None

    return [find(name) for name in wanted]
