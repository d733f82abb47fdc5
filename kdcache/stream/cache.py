"""An open cache: its rows, and the samples that they were computed from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kdcache.errors import KdcacheError, as_path, some, unknown
from kdcache.inputs.base import Viewer
from kdcache.inputs.kinds import get_input
from kdcache.inputs.pool import Decoder
from kdcache.inputs.source import CODE_KINDS, Source
from kdcache.specs import UNLABELLED, Location, is_there
from kdcache.store.arrays import Array, check_part_metadata
from kdcache.store.files import digest
from kdcache.store.manifest import VIEWS, ArraySpec
from kdcache.store.reader import Reader
from kdcache.store.table import EMPTY_SLOT, SampleTable
from kdcache.stream.base import Labels
from kdcache.transfer import HOST

_TAKE_IN = "Run build-cache again to take in the change; it needs no teacher pass."


class Cache:
    def __init__(self, reader: Reader, table: SampleTable, data: Any = None) -> None:
        """`data` is where the samples are now, if not where the manifest says."""
        manifest = reader.manifest
        assert manifest.ready
        self.reader, self.table, self.manifest, self._data = reader, table, manifest, data
        self.spec = spec = manifest.spec
        self.input = get_input(spec.input)
        self.viewer = self.input.viewer(spec.preprocessing, spec.views)
        self.views, self.arrays = manifest.ready.views, manifest.ready.arrays
        self.block_rows = table.rows_by_block(manifest.block_size)[: manifest.ready.blocks]
        slots = manifest.ready.blocks * manifest.block_size
        self.samples_by_slot = table.samples_by_slot(manifest.block_size)[:slots]

    @staticmethod
    def open(location: Location, data: Any = None, local_copy: int = 0) -> "Cache":
        return Cache(*Reader.open(as_path(location, "The cache"), local_copy), data)

    def __str__(self) -> str:
        return str(self.reader.files)

    @property
    def sample_arrays(self) -> list[str]:
        """Those that hold the samples themselves and their annotations, if any do."""
        return [name for name, array in self.arrays.items() if not array.per_view]

    @property
    def embedded(self) -> bool:
        """Whether it does without its data. Samples that it holds only for speed do not count."""
        is_for_speed = self.viewer.packing and not self.spec.embed_images
        return bool(self.sample_arrays) and not is_for_speed

    @property
    def features(self) -> dict[str, ArraySpec]:
        return {name: array for name, array in self.arrays.items() if array.layer}

    def feature_name(self, spec: str) -> str:
        """From `LAYER[:FORM]`. A layer alone means its map, or else the one form that is cached."""
        forms = [name for name, array in self.features.items() if array.layer == spec]
        for name in (spec, f"{spec}:map", *(forms if len(forms) == 1 else ())):
            if name in self.features:
                return name
        raise unknown("feature", str(spec), self.features, "Add it with build-cache --feature.")

    @cached_property
    def servable(self) -> Array:
        """A mask of the samples that have rows."""
        mask = np.zeros(len(self.table.keys), bool)
        mask[self.samples_by_slot[self.samples_by_slot != EMPTY_SLOT]] = True
        return mask

    @cached_property
    def labels(self) -> Labels:
        spec, table, data = self.spec, self.table, self.manifest.data
        labels = table.labels
        if spec.labels != "class" and data.labelled == data.samples:
            labels = np.where(table.live, 0, UNLABELLED)  # format 1 did not mark annotated samples
        return Labels.of(spec.labels, labels, table.values, spec.label_map, len(spec.classes))

    @cached_property
    def source(self) -> Source:
        spec, info = self.spec, self.manifest.data
        if self._data is not None:
            return self.input.open(self._data, spec.labels, spec.reading)
        if info.kind in CODE_KINDS:
            raise KdcacheError(
                f"The {self.input.noun} of {self} come from code ({info.location}), which kdcache "
                "runs only when you name it. Pass it again with --data."
            )
        try:
            return self.input.open(info.find(self), spec.labels, spec.reading, run_code=False)
        except KdcacheError:
            raise KdcacheError(
                f"The {self.input.noun} of {self} were in {info.location}, which is missing. Give "
                "their new place with --data."
            ) from None

    @property
    def place(self) -> str:
        """Where its data is now."""
        return self.manifest.data.find(self) if self._data is None else self.source.location

    def source_with_splits(self) -> Source | None:
        """The data, if it is at hand to look for a validation split in."""
        is_at_hand = self._data is not None or not self.embedded or is_there(self.place)
        return self.source if is_at_hand and not self.spec.ignore_labels else None

    @cached_property
    def decoder(self) -> Decoder:
        return self.decoder_for(self.viewer)

    def decoder_for(self, viewer: Viewer) -> Decoder:
        table = self.table
        return Decoder(self.source, table.keys, table.hashes, table.sizes, viewer)

    def content(self, samples: Array) -> Array:
        if not self.sample_arrays:
            return self.decoder.content(samples)
        array, slots = self.arrays[self.viewer.plane], self.table.slots[samples].tolist()
        rows = [self.reader.read(array, 0, slot, 1)["values"] for slot in slots]
        return self.viewer.unpack(np.concatenate(rows), HOST).numpy()

    def check_arrays(self, names: Sequence[str]) -> None:
        for name in names:
            for part in self.arrays[name].parts:
                check_part_metadata(self.reader.files, self.arrays[name], part)

    def check_samples(self) -> None:
        """Refuse to go on if views would render differently, or the labels have changed."""
        usable = [w for w in self.manifest.witnesses if self.servable[list(w.samples)].all()]
        self.viewer.check_witnesses(usable, self.table.keys, self.content)
        classes = self.manifest.data.classes
        if self.embedded or not classes or self.source.labels_are_in_keys:
            return
        listing, table = self.source.listing, self.table
        if self.spec.labels != "class" and tuple(listing.classes) != classes:
            raise KdcacheError(
                f"The classes of {self.source} were {some(classes)} and are now "
                f"{some(listing.classes)}. {_TAKE_IN}"
            )
        if self.spec.labels != "class" and table.values is None:
            return  # annotations are read afresh, so only the numbering of their classes must hold
        now = dict(zip(listing.keys, _spelled(listing, listing.classes), strict=True))
        for key, before, is_live in zip(
            table.keys, _spelled(table, classes), table.live, strict=True
        ):
            if is_live and key not in now:
                raise KdcacheError(
                    f"{self.source} no longer lists {self.source.name_of(key)}. {_TAKE_IN}"
                )
            if is_live and now[key] != before:
                raise KdcacheError(
                    f"The label of {self.source.name_of(key)} was {before} and is now "
                    f"{now[key]}. {_TAKE_IN}"
                )

    def digests(self, names: Sequence[str]) -> dict[str, str]:
        """Of all that a student learns from, when it reads these arrays."""
        table, served, spec = self.table, self.servable, self.spec
        keys = [table.keys[sample] for sample in np.flatnonzero(served)]
        notes: list[object] = []
        if self.embedded:
            units = (self.reader.commit(block).units for block in range(len(self.block_rows)))
            notes = [unit.holds for found in units for unit in found.values() if unit.holds]
        elif self.manifest.data.classes:
            notes = [digest(self.source.annotation_hashes(keys).tobytes())]
        rows = (self.manifest.id, self.views, [self.arrays[name].path for name in names])
        return {
            "the cache's rows": digest(repr(rows).encode() + table.slots[served].tobytes()),
            "the labels": digest(
                repr((spec.classes, spec.label_map, notes)).encode()
                + self.labels.rows[served].tobytes()
            ),
        }

    def blocks(self) -> Iterator[tuple[int, int]]:
        """The first slot of each block, and its number of rows."""
        for block, rows in enumerate(self.block_rows.tolist()):
            yield block * self.manifest.block_size, rows

    def partner_slots(self, view: int) -> Array:
        partners = np.arange(len(self.samples_by_slot))
        for start, rows in self.blocks():
            parameters = self.reader.read(self.arrays[VIEWS], view, start, rows)["values"]
            partners[start : start + rows] += self.viewer.mixing(parameters)[0]
        return partners


def _spelled(listed: Any, classes: Sequence[str]) -> list[str | None]:
    """The label of each sample of a listing or a table, as a message would show it."""
    if listed.values is not None:
        return [str(row) for row in listed.values.tolist()]
    names = [*classes, None]  # UNLABELLED indexes the last
    return [names[label] for label in listed.labels.tolist()]
