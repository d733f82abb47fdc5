"""Batches from a cache: whole chunks in random order, shuffled in a bounded window."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kdcache.config import DEFAULT_MEMORY
from kdcache.errors import KdcacheError
from kdcache.inputs.pool import Pool
from kdcache.specs import AnyPreprocessing
from kdcache.store.arrays import Array
from kdcache.store.files import RemoteFiles
from kdcache.store.manifest import VIEWS, power_of_two_below
from kdcache.store.reader import empty_rows
from kdcache.store.table import EMPTY_SLOT
from kdcache.stream.base import Renderer, Slab, Stream, with_partners
from kdcache.stream.cache import Cache
from kdcache.stream.encodings import encoding_of
from kdcache.stream.order import Window, windows
from kdcache.threads import map_in_threads, prefetch
from kdcache.transfer import HOST, staging, to_device

# Shares of the memory budget. Up to three windows exist at once; decoded samples get a half.
_WINDOW_SHARE = 1 / 8
_KEPT_SHARE = 1 / 4
_MIN_SPANS_IN_WINDOW = 16
_REMOTE_READS = 16

Encoded = dict[str, dict[str, Array]]  # by array and part


@dataclass(kw_only=True)
class ReplayStream(Stream):
    cache: Cache
    names: Sequence[str]  # of the teacher's arrays to serve
    with_inputs: bool
    pool: Pool | None  # of decoded samples, unless the cache embeds them
    memory: int
    temperature: float = 1.0
    jitter: bool = False

    @staticmethod
    def of(
        cache: Cache,
        names: Sequence[str],
        batch_size: int,
        seed: int | None,
        *,
        with_inputs: bool = True,
        preprocessing: AnyPreprocessing | None = None,
        device: torch.device | None = None,
        memory: int = DEFAULT_MEMORY,
        temperature: float = 1.0,
        jitter: bool = False,
    ) -> "ReplayStream":
        device, pool = device or HOST, None
        cache.check_arrays([VIEWS, *names, *(cache.sample_arrays if with_inputs else ())])
        if with_inputs:
            cache.check_samples()
        viewer = cache.input.viewer(preprocessing or cache.spec.preprocessing, cache.spec.views)
        if with_inputs and not (cache.sample_arrays and viewer.can_render(cache.viewer)):
            pool = Pool(cache.decoder_for(viewer), memory // 2, device)
            pool.reserve(pool.decoder.decode(np.flatnonzero(cache.table.live)[:1]))
        return ReplayStream(
            renderer=Renderer(viewer, cache.labels, device),
            batch_size=batch_size,
            seed=seed,
            included=cache.servable,
            cache=cache,
            names=names,
            with_inputs=with_inputs,
            pool=pool,
            memory=memory,
            temperature=temperature,
            jitter=jitter,
        )

    def __post_init__(self) -> None:
        cache, self._viewer = self.cache, self.renderer.viewer
        embedded = cache.sample_arrays if self.with_inputs and not self.pool else ()
        self._arrays = {name: cache.arrays[name] for name in (VIEWS, *self.names, *embedded)}
        self._encodings = {name: encoding_of(cache.arrays[name]) for name in self.names}
        by_slot = cache.samples_by_slot
        self._usable: Array = (by_slot != EMPTY_SLOT) & self.included[by_slot]
        if not self._usable.any():
            raise KdcacheError(f"{cache} has no samples left to serve. Run build-cache again.")
        self._served: dict[int, Array] = {}
        self._plan_windows()

    def reading(self, names: Sequence[str]) -> Self:
        return replace(self, names=names)

    def _plan_windows(self) -> None:
        arrays = self._arrays.values()
        window_rows = self.memory * _WINDOW_SHARE / sum(array.row_bytes for array in arrays)
        # A span, the unit of shuffling on disk, is a whole chunk of every array if memory allows.
        self._span = max(
            min(
                max(a.chunk_rows for a in arrays),
                power_of_two_below(window_rows / _MIN_SPANS_IN_WINDOW),
            ),
            min(array.chunk_rows for array in arrays),
            self._viewer.mix_group if self._viewer.plane in self._arrays else 1,
        )
        self._window_spans = max(1, int(window_rows // self._span))
        slots = len(self._usable)
        total = sum(a.row_bytes * slots * (self.cache.views if a.per_view else 1) for a in arrays)
        is_one_window = self._window_spans * self._span >= slots
        fits = is_one_window and total <= self.memory * _KEPT_SHARE
        self._kept: dict[tuple[str, int, bytes], dict[str, Array]] | None = {} if fits else None

    def _row_bytes(self) -> int:
        targets = sum(4 * int(np.prod(self._arrays[name].shape)) for name in self.names)
        return targets + (super()._row_bytes() if self.with_inputs else 64)

    def served(self, view: int) -> Array:
        """The slots whose row in `view` is served: not one whose sample or mix partner is gone."""
        if self._viewer.mix_group == 1 or self._usable.sum() == self.cache.block_rows.sum():
            return self._usable
        if view not in self._served:
            self._served = {view: self._usable & self._usable[self.cache.partner_slots(view)]}
        return self._served[view]

    def rows(self, epoch: int) -> int:
        return int(self.served(epoch % self.cache.views).sum())

    def _slabs(self, epoch: int, edges: list[int]) -> Iterator[Slab]:
        view = epoch % self.cache.views
        seed = None if self.seed is None else [self.seed, epoch]
        lengths = self._viewer.lengths(self.cache.table.sizes[self.cache.samples_by_slot])
        plan = windows(
            self.served(view), self._span, self._window_spans, seed, edges[0], edges[-1], lengths
        )
        with closing(prefetch((self._load(window, epoch) for window in plan), 1)) as loaded:
            used = 0
            rows = slots = np.zeros(0, np.int64)
            for start, stop in pairwise(edges):
                pieces = []
                while start < stop:
                    if used == len(rows):
                        (rows, slots, encoded), used = next(loaded), 0
                    piece = slice(used, min(used + stop - start, len(rows)))
                    pieces.append(self._gather(encoded, rows[piece], slots[piece]))
                    start, used = start + piece.stop - used, piece.stop
                yield self._join(pieces, view)

    def _load(self, window: Window, epoch: int) -> tuple[Array, Array, Encoded]:
        view = epoch % self.cache.views
        encoded = {name: self._load_array(name, window.spans, view) for name in self._arrays}
        if self.jitter:  # for a whole window, so that it does not depend on where a run resumes
            rng = np.random.default_rng([self.seed or 0, epoch, int(window.spans[0]), 2])
            encoded[VIEWS] = {"values": self._viewer.jitter(encoded[VIEWS]["values"], rng)}
        return window.rows, window.slots(self._span), encoded

    def _load_array(self, name: str, spans: Array, view: int) -> dict[str, Array]:
        array, span, cache = self._arrays[name], self._span, self.cache
        key = (name, view if array.per_view else 0, spans.tobytes())
        if self._kept is not None and key in self._kept:
            return self._kept[key]
        parts = empty_rows(array, len(spans) * span)

        def read(number: int) -> None:
            start = int(spans[number]) * span
            block, offset = divmod(start, cache.manifest.block_size)
            rows = slice(number * span, number * span + min(span, cache.block_rows[block] - offset))
            cache.reader.read_into(array, view, start, {k: v[rows] for k, v in parts.items()})

        is_remote = isinstance(cache.reader.files, RemoteFiles)
        threaded = is_remote or span * array.row_bytes > 1 << 18
        for _ in map_in_threads(read, range(len(spans)), threaded, _REMOTE_READS * is_remote):
            pass
        if self._kept is not None:
            self._kept[key] = parts
        return parts

    def _gather(self, encoded: Encoded, rows: Array, slots: Array) -> Encoded:
        piece = {
            name: {part: values.take(rows, axis=0) for part, values in parts.items()}
            for name, parts in encoded.items()
        }
        offsets = self._viewer.mixing(piece[VIEWS]["values"])[0]
        samples = self.cache.samples_by_slot
        piece[VIEWS] |= {"samples": samples[slots], "partners": samples[slots + offsets]}
        if (plane := self._viewer.plane) in piece:
            piece[plane]["partners"] = encoded[plane]["values"][(rows + offsets)[offsets != 0]]
        return piece

    def _join(self, pieces: list[Encoded], view: int) -> Slab:
        joined = pieces[0]
        if len(pieces) > 1:
            joined = {
                name: {part: np.concatenate([p[name][part] for p in pieces]) for part in parts}
                for name, parts in joined.items()
            }
        views = joined.pop(VIEWS)
        targets = {
            name: {
                part: to_device(values, staging(self.renderer.device))
                for part, values in joined.pop(name).items()
            }
            for name in self.names
        }
        if self.pool:
            planes = self.pool.get(with_partners(views["samples"], views["partners"]))
        else:
            planes = {
                name: self._plane(name, parts, views["values"]) for name, parts in joined.items()
            }
        return Slab(views["samples"], views["partners"], views["values"], planes, targets, view)

    def _plane(self, name: str, parts: dict[str, Array], parameters: Array) -> Tensor:
        rows, device = parts["values"], staging(self.renderer.device)
        if name != self._viewer.plane:
            return to_device(rows, device)
        if len(parts["partners"]):
            rows = np.concatenate([rows, parts["partners"]])
        return self._viewer.unpack(rows, device, parameters)

    def _targets(self, slab: Slab) -> dict[str, Tensor]:
        return {
            name: self._encodings[name].decode(
                {k: to_device(v, self.renderer.device) for k, v in parts.items()}, self.temperature
            )
            for name, parts in slab.targets.items()
        }
