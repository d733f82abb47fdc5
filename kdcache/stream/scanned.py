"""Data outside a cache, ready to stream."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kdcache.inputs.base import Viewer
from kdcache.inputs.pool import Decoder, Pool
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Source
from kdcache.store.arrays import Array
from kdcache.store.files import digest
from kdcache.stream.base import Labels, Renderer
from kdcache.stream.fresh import FreshStream


@dataclass(frozen=True)
class Scanned:
    """A source that has been scanned, with its labels numbered for one model."""

    source: Source
    samples: Samples
    labels: Labels
    left_out: int = 0  # samples that were also trained on

    def subset(self, chosen: Array) -> "Scanned":
        labels = replace(
            self.labels, rows=self.labels.rows[chosen], known=self.labels.known[chosen]
        )
        return replace(self, samples=self.samples.subset(chosen), labels=labels)

    @property
    def content_digest(self) -> str:
        """Of the samples and their labels, but not of their annotations."""
        return digest(self.samples.hashes.tobytes() + self.labels.rows.tobytes())

    @property
    def digest(self) -> str:
        """Of the samples and all their labels: a score holds for as long as this does."""
        notes = self.source.annotation_hashes(self.samples.keys)
        meaning = (
            notes.tobytes() + repr(list(self.labels.label_map)).encode() if notes.any() else b""
        )
        return digest(self.samples.hashes.tobytes() + self.labels.rows.tobytes() + meaning)

    def stream(
        self,
        viewer: Viewer,
        batch_size: int,
        device: torch.device,
        memory: int = 0,
        seed: int | None = None,
    ) -> FreshStream:
        samples = self.samples
        decoder = Decoder(self.source, samples.keys, samples.hashes, samples.sizes, viewer)
        return FreshStream(
            renderer=Renderer(viewer, self.labels, device),
            batch_size=batch_size,
            seed=seed,
            included=np.ones(len(samples), bool),
            pool=Pool(decoder, memory, device),
            sizes=samples.sizes,
        )
