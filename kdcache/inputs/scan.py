"""One pass over a source before any long work: hashes, sizes and unreadable samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kdcache.errors import KdcacheError
from kdcache.inputs.source import Array, Source, UnreadableError, are_worth_threads, content_hash
from kdcache.progress import progress, say
from kdcache.threads import map_in_threads

MAX_NAMED = 200
_GROUP = 16


@dataclass(frozen=True)
class Samples:
    keys: list[str]
    labels: Array
    hashes: Array
    sizes: Array  # the height and width of each sample
    channels: Literal[1, 3]
    classes: list[str]
    unreadable: list[str]
    values: Array | None = None  # as in Listing

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def largest_size(self) -> tuple[int, int]:
        return int(self.sizes[:, 0].max()), int(self.sizes[:, 1].max())

    def subset(self, chosen: Array) -> "Samples":
        """`chosen` is a boolean mask."""
        return replace(
            self,
            keys=[self.keys[i] for i in np.flatnonzero(chosen)],
            labels=self.labels[chosen],
            hashes=self.hashes[chosen],
            sizes=self.sizes[chosen],
            values=None if self.values is None else self.values[chosen],
        )


def scan(
    source: Source,
    skip_unreadable: bool = False,
    known: Mapping[int, tuple[int, int, int]] | None = None,
) -> Samples:
    """`known` holds the shapes of content that was decoded before, by hash."""
    listing = source.listing
    if not listing.keys:
        raise KdcacheError(f"There are no {source.unit} in {source}. Check the path.")
    facts = np.zeros((len(listing.keys), 4), np.int64)
    problems: dict[int, str] = {}

    def look(start: int) -> int:
        keys = listing.keys[start : start + _GROUP]
        for position, key in enumerate(keys, start):
            try:
                content = source.read(key)
                hashed = content_hash(content)
                shape = (known or {}).get(hashed) or source.measure(content)
                facts[position] = hashed, *shape
                source.check(key, shape[:2])
            except UnreadableError as error:
                problems[position] = f"{source.name_of(key)} {error}"
        return len(keys)

    with progress(f"Checking {source.unit}", len(facts), source.unit) as advance:
        advance(look(0))
        threaded = source.threaded and are_worth_threads(facts[:_GROUP, 1:3])
        for count in map_in_threads(look, range(_GROUP, len(facts), _GROUP), threaded):
            advance(count)

    if problems:
        named = "".join(f"\n  {problems[position]}" for position in sorted(problems)[:MAX_NAMED])
        if len(problems) > MAX_NAMED:
            named += f"\n  and {len(problems) - MAX_NAMED:,} more"
        if not skip_unreadable or len(problems) == len(facts):
            raise KdcacheError(
                f"{len(problems):,} of {len(facts):,} {source.unit} are unreadable:{named}\nFix or "
                "remove them, or pass --skip-unreadable."
            )
        say(f"Leaving out {len(problems):,} unreadable {source.unit}:{named}")
    source.check_together()
    readable = np.ones(len(facts), bool)
    readable[list(problems)] = False
    channels: Literal[1, 3] = 3 if facts[readable, 3].max() == 3 else 1
    skipped = [listing.keys[position] for position in sorted(problems)]
    return Samples(
        listing.keys,
        listing.labels,
        facts[:, 0],
        facts[:, 1:3],
        channels,
        listing.classes,
        skipped,
        listing.values,
    ).subset(readable)


def is_held_out(hashes: Array) -> Array:
    """A fixed tenth of any data. Content decides, so copies of one sample fall on the same side."""
    return np.asarray(hashes % 10 == 0)
