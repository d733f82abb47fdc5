"""Rendered rows kept in the manifest. They catch a change of pixels that no hash can see."""

import base64
from collections.abc import Sequence

import numpy as np
import torch

from kdcache.errors import KdcacheError
from kdcache.inputs.base import Loader
from kdcache.inputs.image.views.draw import partner_offsets
from kdcache.inputs.image.views.render import RENDERER_VERSION, render
from kdcache.inputs.source import Array
from kdcache.specs import Preprocessing, Size, Views, Witness
from kdcache.store.files import digest

_GRID = 8
# In levels out of 255. Rounding on another device or in another JPEG library stays under these.
_MEAN_TOLERANCE, _PEAK_TOLERANCE = 1.5, 12


def _witness(views: Views, size: Size, pair: Sequence[int], row: Array, load: Loader) -> Witness:
    channels = views.canvas.channels
    levels = Preprocessing(size=size, mean=(0,) * channels, std=(1 / 255,) * channels)
    pixels = load(np.array(list(dict.fromkeys(pair))))
    image = render(torch.from_numpy(pixels), row[None], levels)[0].numpy()
    ys, xs = (((np.arange(_GRID) + 0.5) * side / _GRID).astype(int) for side in size)
    values = np.asarray(image[:, ys][:, :, xs].round().clip(0, 255), np.uint8)
    return Witness(
        samples=pair,
        parameters=row.tolist(),
        values=base64.b64encode(values.tobytes()).decode(),
        # Another JPEG library's artefacts are as faint as rounding, and are other pixels.
        digest=digest(pixels.tobytes()) if views.jpeg_bytes else None,
    )


def _levels(witness: Witness) -> Array:
    return np.frombuffer(base64.b64decode(witness.values), np.uint8).astype(int)


def make_witnesses(
    views: Views, size: Size, samples: Array, rows: Array, load: Loader
) -> list[Witness]:
    partners = samples[np.arange(len(samples)) + partner_offsets(rows)]
    pairs = np.stack([samples, partners], axis=1).tolist()
    return [_witness(views, size, pair, row, load) for pair, row in zip(pairs, rows, strict=True)]


def check_witnesses(
    views: Views, size: Size, witnesses: Sequence[Witness], keys: Sequence[str], load: Loader
) -> None:
    fix = "Install the versions of kdcache, Pillow and torch that built it, or build a new cache."
    if views.renderer != RENDERER_VERSION:
        raise KdcacheError(
            f"The cache was made with renderer {views.renderer}, and this kdcache has renderer "
            f"{RENDERER_VERSION}. {fix}"
        )
    for witness in witnesses:
        now = _witness(views, size, witness.samples, np.array(witness.parameters, np.float32), load)
        change = np.abs(_levels(now) - _levels(witness))
        if change.mean() > _MEAN_TOLERANCE or change.max() > _PEAK_TOLERANCE:
            raise KdcacheError(
                f"A view of {keys[witness.samples[0]]} now renders differently, by up to "
                f"{change.max()} of 255, so the student would not see what the teacher saw. {fix}"
            )
        if now.digest != witness.digest:
            raise KdcacheError(
                f"The JPEG of {keys[witness.samples[0]]} now gives other pixels, so the student "
                f"would not see what the teacher saw. {fix}"
            )
