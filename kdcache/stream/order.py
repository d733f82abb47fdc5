"""The order of an epoch. It depends on the seed and the epoch alone, and does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kdcache.store.arrays import Array


@dataclass(frozen=True)
class Share:
    """Which of several consumers this is."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1


WHOLE = Share()
_WAVE = 512


def batch_edges(rows: int, batch_size: int, share: Share, no_single: bool = False) -> Array:
    """Where this consumer's batches start and end in the epoch's order.

    Every rank gets as many batches and no row is left out, so a rank's last batch can have one row
    too many. `no_single` joins a last batch of one, which BatchNorm cannot train on, to the one
    before.
    """
    first, last = (rows * rank // share.ranks for rank in (share.rank, share.rank + 1))
    fewest = rows // share.ranks
    steps = -(-fewest // batch_size)
    if no_single and steps > 1 and fewest % batch_size == 1:
        steps -= 1
    edges = np.append(first + np.arange(steps) * batch_size, last if steps else first)
    low, high = (steps * worker // share.workers for worker in (share.worker, share.worker + 1))
    return edges[low : high + 1]


def by_like_length(order: Array, lengths: Array) -> Array:
    """`order` with neighbours of like `lengths`, so that a batch has little padding.

    Lengths rise and fall in waves, which serves every batch size and every place to resume from.
    """
    waves = []
    for start in range(0, len(order), _WAVE):
        rising = start + np.argsort(lengths[start : start + _WAVE], kind="stable")
        waves += [rising[::2], rising[1::2][::-1]]
    return order[np.concatenate(waves)]


@dataclass(frozen=True)
class Window:
    """Spans that are read together, and the order in which their rows are served."""

    spans: Array  # rising
    rows: Array  # positions among the spans' slots, laid end to end

    def slots(self, span: int) -> Array:
        return np.asarray(self.spans[self.rows // span] * span + self.rows % span)


def windows(
    served: Array,
    span: int,
    window_spans: int,
    seed: list[int] | None,
    start: int,
    stop: int,
    lengths: Array | None = None,
) -> Iterator[Window]:
    """The windows that hold rows `start` to `stop` of the epoch, cut to those rows.

    `served` marks the slots to serve, and its length is a multiple of `span`. With no seed, slots
    come in their stored order. `lengths` are those of each slot's text.
    """
    by_span = served.reshape(-1, span)
    counts = by_span.sum(axis=1)
    spans = np.flatnonzero(counts)
    if seed is not None:
        spans = np.random.default_rng(seed).permutation(spans)
    position = 0
    for number, group in enumerate(np.array_split(spans, max(1, -(-len(spans) // window_spans)))):
        first, position = position, position + int(counts[group].sum())
        if max(first, start) < min(position, stop):
            group = np.sort(group)
            rows = np.flatnonzero(by_span[group])
            if seed is not None:
                rows = np.random.default_rng([*seed, number + 1]).permutation(rows)
                if lengths is not None:
                    rows = by_like_length(rows, lengths[Window(group, rows).slots(span)])
            yield Window(group, rows[max(start - first, 0) : stop - first])
