"""An open cache: its rows, and the images that they were computed from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kdcache.config import Location
from kdcache.errors import KdcacheError, some
from kdcache.inputs.image.sources.opening import CODE_KINDS, open_source
from kdcache.inputs.image.views.draw import partner_offsets
from kdcache.inputs.image.witness import check_renderer
from kdcache.inputs.pool import Decoder
from kdcache.inputs.source import Source
from kdcache.specs import PIXELS
from kdcache.store.arrays import Array, check_part_metadata
from kdcache.store.manifest import VIEWS, ArraySpec
from kdcache.store.reader import Reader
from kdcache.store.table import SampleTable

_TAKE_IN = "Run build-cache again to take in the change; it needs no teacher pass."


class Cache:
    def __init__(self, reader: Reader, table: SampleTable, data: Any = None) -> None:
        """`data` is where the images are now, if not where the manifest says."""
        manifest = reader.manifest
        assert manifest.ready
        self.reader, self.table, self.manifest, self._data = reader, table, manifest, data
        self.views, self.arrays = manifest.ready.views, manifest.ready.arrays
        self.block_rows = table.rows_by_block(manifest.block_size)[: manifest.ready.blocks]
        slots = manifest.ready.blocks * manifest.block_size
        self.samples_by_slot = table.samples_by_slot(manifest.block_size)[:slots]

    @staticmethod
    def open(location: Location, data: Any = None, local_copy: int = 0) -> "Cache":
        return Cache(*Reader.open(location, local_copy), data)

    @property
    def _labels(self) -> Any:
        return {"segmentation": "masks", "detection": "boxes"}.get(self.manifest.task, "class")

    def __str__(self) -> str:
        return str(self.reader.files)

    @property
    def embeds_images(self) -> bool:
        return PIXELS in self.arrays

    @property
    def features(self) -> dict[str, ArraySpec]:
        return {name: array for name, array in self.arrays.items() if array.layer}

    @cached_property
    def source(self) -> Source:
        if self._data is not None:
            return open_source(self._data, self._labels)
        info = self.manifest.data
        if info.kind in CODE_KINDS:
            raise KdcacheError(
                f"The images of {self} come from code ({info.location}), which kdcache runs only "
                "when you name it. Pass it again with --data."
            )
        places = [info.location]
        if info.relative_location:
            places.append(str(Path(str(self), info.relative_location)))
        place = next((place for place in places if Path(place).exists()), info.location)
        try:
            return open_source(place, self._labels, run_code=False)
        except KdcacheError:
            raise KdcacheError(
                f"The images of {self} were in {info.location}, which is missing. Give their new "
                "place with --data."
            ) from None

    @cached_property
    def decoder(self) -> Decoder:
        table = self.table
        return Decoder(self.source, table.keys, table.hashes, table.sizes, self.manifest.canvas)

    def canvases(self, samples: Array) -> Array:
        if not self.embeds_images:
            return self.decoder.decode(samples)[PIXELS]
        slots = self.table.slots[samples].tolist()
        rows = [self.reader.read(self.arrays[PIXELS], 0, slot, 1)["values"] for slot in slots]
        return np.concatenate(rows)

    def check_arrays(self, names: Sequence[str]) -> None:
        for name in names:
            for part in self.arrays[name].parts:
                check_part_metadata(self.reader.files, self.arrays[name], part)

    def check_images(self) -> None:
        """Refuse to go on if views would render differently, or the labels have changed."""
        check_renderer(self.manifest, self.table, self.canvases)
        if self.embeds_images or not self.manifest.data.classes:
            return
        if self.manifest.task in ("segmentation", "detection"):
            # Masks and boxes are read afresh, so only the numbering of their classes must hold.
            if (classes := tuple(self.source.listing.classes)) != self.manifest.data.classes:
                raise KdcacheError(
                    f"The classes of {self.source} were {some(self.manifest.data.classes)} and are "
                    f"now {some(classes)}. {_TAKE_IN}"
                )
            return
        live = np.flatnonzero(self.table.live)
        keys = [self.table.keys[sample] for sample in live]
        current = self.source.labels_of(keys)
        if current is None:
            return
        names = [*self.manifest.data.classes, None]
        for key, now, label in zip(keys, current, self.table.labels[live].tolist(), strict=True):
            if now != names[label]:
                raise KdcacheError(
                    f"The label of {self.source.name_of(key)} was {names[label]} and is now {now}. "
                    f"{_TAKE_IN}"
                )

    def blocks(self) -> Iterator[tuple[int, int]]:
        """The first slot of each block, and its number of rows."""
        for block, rows in enumerate(self.block_rows.tolist()):
            yield block * self.manifest.block_size, rows

    def partner_slots(self, view: int) -> Array:
        partners = np.arange(len(self.samples_by_slot))
        for start, rows in self.blocks():
            parameters = self.reader.read(self.arrays[VIEWS], view, start, rows)["values"]
            partners[start : start + rows] += partner_offsets(parameters)
        return partners
