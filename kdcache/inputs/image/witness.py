"""Rendered rows kept in the manifest. They catch a change of pixels that no hash can see."""

import base64
from collections.abc import Callable

import numpy as np
import torch

from kdcache.errors import KdcacheError
from kdcache.inputs.image.views.draw import draw, parse_augment, partner_offsets
from kdcache.inputs.image.views.render import RENDERER_VERSION, render
from kdcache.specs import Preprocessing
from kdcache.store.arrays import Array
from kdcache.store.manifest import Manifest, Witness
from kdcache.store.table import SampleTable
from kdcache.stream.base import with_partners
from kdcache.stream.fresh import relative_aspects

_WITNESSES = 4
_GRID = 8
# In levels out of 255. Rounding on another device or in another JPEG library stays under these.
_MEAN_TOLERANCE, _PEAK_TOLERANCE = 1.5, 12

CanvasesOf = Callable[[Array], Array]


def _sampled_pixels(manifest: Manifest, pair: Array, row: Array, canvases: CanvasesOf) -> Array:
    channels, size = manifest.canvas.channels, manifest.preprocessing.size
    levels = Preprocessing(size=size, mean=(0,) * channels, std=(1 / 255,) * channels)
    pixels = torch.from_numpy(canvases(with_partners(pair[:1], pair[1:])))
    image = render(pixels, row[None], levels)[0].numpy()
    ys, xs = (((np.arange(_GRID) + 0.5) * side / _GRID).astype(int) for side in size)
    return np.asarray(image[:, ys][:, :, xs].round().clip(0, 255), np.uint8).ravel()


def make_witnesses(manifest: Manifest, table: SampleTable, canvases: CanvasesOf) -> list[Witness]:
    live = np.flatnonzero(table.live)
    samples = live[np.argsort(table.slots[live])[:_WITNESSES]]
    aspects = relative_aspects(table.sizes[samples], manifest.preprocessing.size)
    rows = draw(parse_augment(manifest.augment), np.random.default_rng(0), manifest.canvas, aspects)
    pairs = np.stack([samples, samples[np.arange(len(samples)) + partner_offsets(rows)]], axis=1)
    return [
        Witness(
            samples=pair.tolist(),
            parameters=row.tolist(),
            pixels=base64.b64encode(
                _sampled_pixels(manifest, pair, row, canvases).tobytes()
            ).decode(),
        )
        for pair, row in zip(pairs, rows, strict=True)
    ]


def check_renderer(manifest: Manifest, table: SampleTable, canvases: CanvasesOf) -> None:
    fix = "Install the versions of kdcache, Pillow and torch that built it, or build a new cache."
    if manifest.renderer != RENDERER_VERSION:
        raise KdcacheError(
            f"The cache was made with renderer {manifest.renderer}, and this kdcache has renderer "
            f"{RENDERER_VERSION}. {fix}"
        )
    for witness in manifest.witnesses:
        pair = np.array(witness.samples)
        if table.live[pair].all():
            now = _sampled_pixels(
                manifest, pair, np.array(witness.parameters, np.float32), canvases
            )
            change = np.abs(
                now.astype(int) - np.frombuffer(base64.b64decode(witness.pixels), np.uint8)
            )
            if change.mean() > _MEAN_TOLERANCE or change.max() > _PEAK_TOLERANCE:
                raise KdcacheError(
                    f"A view of {table.keys[pair[0]]} now renders differently, by up to "
                    f"{change.max()} of 255, so the student would not see what the teacher saw. "
                    f"{fix}"
                )
