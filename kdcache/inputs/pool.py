"""Decoded samples: each is checked against its hash, decoded once, and kept if it fits."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from kdcache.errors import KdcacheError
from kdcache.inputs.base import Planes, Viewer
from kdcache.inputs.source import Array, Source, UnreadableError, are_worth_threads, content_hash
from kdcache.processes import Crew, are_worth_forking
from kdcache.sharing import SharedArray
from kdcache.threads import share_out
from kdcache.transfer import HOST, bound_for, staging, to_device

_SAMPLES_TO_FORK_FOR = 4096


class Decoder:
    """Decodes the samples of one table."""

    def __init__(
        self, source: Source, keys: list[str], hashes: Array, sizes: Array, viewer: Viewer
    ) -> None:
        self.viewer, self._numbers = viewer, np.arange(len(keys))
        self._decode_one = partial(_decode, source, keys, hashes, viewer)
        self._example: dict[str, Array] = {}  # a decoded sample, for its shapes
        self._threaded = source.threaded and are_worth_threads(sizes)
        is_long = self._threaded and source.forkable and len(keys) >= _SAMPLES_TO_FORK_FOR
        self._crew = Crew(self._decode_one) if is_long and are_worth_forking() else None

    def __len__(self) -> int:
        return len(self._numbers)

    def of(self, samples: Array) -> "Decoder":
        """For these samples, by their place among them. It shares this one's processes."""
        part = copy.copy(self)
        part._numbers = self._numbers[samples]
        return part

    def content(self, samples: Array) -> Array:
        """The samples without their annotations."""
        return self.decode(samples)[self.viewer.plane]

    def decode(self, samples: Array) -> dict[str, Array]:
        return {name: plane.numpy() for name, plane in self.decode_for(HOST, samples).items()}

    def decode_for(self, device: torch.device, samples: Array) -> Planes:
        """On the host, ready to be sent to `device`."""
        numbers = self._numbers[samples].tolist()
        first = None if self._example else self._decode_one(numbers[0])
        example = self._example = first or self._example
        planes = {
            name: bound_for(device, (len(samples), *values.shape), values.dtype)
            for name, values in example.items()
        }
        arrays = {name: plane.numpy() for name, plane in planes.items()}

        def fill(position: int) -> None:
            decoded = first if first and not position else self._decode_one(numbers[position])
            for name, values in decoded.items():
                arrays[name][position] = values

        # Pillow's threads would keep the GIL from the one that launches the GPU's work.
        if not (device.type == "cuda" and self._crew and self._crew.fill(arrays, numbers)):
            share_out(fill, len(samples), self._threaded)
        return planes


def _decode(
    source: Source, keys: list[str], hashes: Array, viewer: Viewer, sample: int
) -> dict[str, Array]:
    key = keys[sample]
    try:
        content = source.read(key)
        if content_hash(content) != hashes[sample]:
            raise UnreadableError("has changed since it was first read")
        return viewer.decode(source, key, content)
    except UnreadableError as error:
        raise KdcacheError(
            f"{source.name_of(key)} {error}. Restore it, give the data's new place with "
            "--data, or run build-cache again to take in the change."
        ) from None


def _gpu_room(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 0


def room_for_samples(device: torch.device, budget: int) -> int:
    """The bytes that a pool with this budget can keep."""
    return budget + _gpu_room(device)


class Pool:
    """Keeps the first samples that fit `budget`. Reads are random, so no policy would beat that.

    On CUDA the first are kept on the GPU, and `budget` holds the next on the host.
    """

    def __init__(self, decoder: Decoder, budget: int, device: torch.device) -> None:
        self.decoder, self._budget = decoder, budget
        self._device = staging(device)
        self._host = Pool(decoder, budget, HOST) if device.type == "cuda" else None
        self._first = 0  # the sample that is kept in the first place
        self._shared: dict[str, SharedArray] = {}  # on the host, the memory of `_kept`
        self._kept: Planes = {}
        self._present: SharedArray  # made by `reserve`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._kept = {name: torch.from_numpy(x.values) for name, x in self._shared.items()}

    def reserve(self, example: Mapping[str, Array], first: int = 0) -> None:
        """Set the memory aside. Workers started after this share it, and fill it for each other."""
        budget = _gpu_room(self._device) if self._host else self._budget
        count = len(self.decoder)
        capacity = min(count - first, budget // sum(x[0].nbytes for x in example.values()))
        self._present, self._first = SharedArray((count,), np.dtype(bool)), first
        if self._host:
            self._host.reserve(example, capacity)
        for name, values in example.items():
            shape = (capacity, *values.shape[1:])
            if self._device.type == "cuda":
                dtype = torch.from_numpy(values).dtype
                self._kept[name] = torch.empty(shape, dtype=dtype, device=self._device)
            else:
                self._shared[name] = SharedArray(shape, values.dtype)
                self._kept[name] = torch.from_numpy(self._shared[name].values)

    def holds(self, samples: Array) -> bool:
        """Whether `get` would decode none of them."""
        if not self._kept:
            return False
        rest = samples[~self._present.values[samples]]
        return not len(rest) or (self._host is not None and self._host.holds(rest))

    def keep(self, samples: Array) -> None:
        """Decode them now, for a later `get`."""
        self.get(samples)

    def get(self, samples: Array, destination: torch.device = HOST) -> Planes:
        """A pool on the host can be told where they go next."""
        if not self._kept:
            self.reserve(self.decoder.decode(samples[:1]))
        present = self._present.values[samples]
        if present.all():
            places = samples - self._first
            return {name: self._take(x, places, destination) for name, x in self._kept.items()}
        missing, inverse = np.unique(samples[~present], return_inverse=True)
        places = missing - self._first
        fitting = np.flatnonzero(
            (places >= 0) & (places < len(self._kept[self.decoder.viewer.plane]))
        )
        order = np.cumsum(present) - 1  # of each among those kept, followed by those decoded
        order[~present] = present.sum() + inverse
        if self._host:
            decoded = self._host.get(missing, self._device)
        else:
            decoded = self.decoder.decode_for(destination, missing)
        planes = {}
        for name, values in decoded.items():
            kept, fresh = self._kept[name], to_device(values, self._device)
            kept[to_device(places[fitting], self._device)] = self._take(fresh, fitting)
            if not np.array_equal(missing, samples):
                old = self._take(kept, samples[present] - self._first)
                fresh = self._take(torch.cat([old, fresh]), order, destination)
            planes[name] = fresh
        self._present.values[missing[fitting]] = True
        return planes

    def _take(
        self, values: torch.Tensor, rows: Array, destination: torch.device = HOST
    ) -> torch.Tensor:
        if not values.is_cpu:
            return values[to_device(rows, self._device)]
        # NumPy, because torch would start a second team of threads. "raise" would copy twice.
        array = values.numpy()
        taken = bound_for(destination, (len(rows), *array.shape[1:]), array.dtype)
        array.take(rows, axis=0, out=taken.numpy(), mode="clip")
        return taken
