"""The pictures for `inspect --html`."""

import base64
import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from kdcache.config import Location
from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError
from kdcache.losses.forms import reduce
from kdcache.report.html import GENERATOR, render_page
from kdcache.specs import Preprocessing
from kdcache.store.manifest import LOGITS
from kdcache.stream.batch import Batch
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream

_VIEWS_SHOWN, _THUMBNAIL = 12, 160
_HEAT = torch.tensor([255.0, 60, 0])[:, None, None]


def write_page(location: Location, data: Any, summary: dict[str, Any], html: Location) -> None:
    path = Path(html)
    if path.exists() and GENERATOR.encode() not in path.read_bytes()[:400]:
        raise KdcacheError(
            f"{path} exists and is not a kdcache page. Choose another name for --html."
        )
    cache = Cache.open(location, data)
    page = render_page(summary, _disputed(cache), _sample_views(cache))
    write_atomically(path, page.encode(errors="replace"))


def _data_url(pixels: np.ndarray[Any, Any]) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _picture(image: Tensor) -> str:
    return _data_url(image.round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def _disputed(cache: Cache) -> list[dict[str, Any]]:
    classes = cache.manifest.classes
    rows = (cache.manifest.statistics.get("training") or {}).get("disputed", [])
    return [
        {
            "picture": _data_url(cache.canvases(np.array([sample]))[0]),
            "file": cache.table.keys[sample],
            "label": classes[label],
            "predicted": classes[predicted],
            "confidence": confidence,
        }
        for sample, label, predicted, confidence in rows
        if cache.manifest.complete  # else the statistics may be those of an older table
    ]


def _sample_views(cache: Cache) -> list[dict[str, Any]]:
    manifest = cache.manifest
    spatial = [
        n for n, a in cache.features.items() if a.layout.kind != "vector" and a.form != "pooled"
    ]
    overlay = max(spatial, key=lambda name: cache.arrays[name].depth, default=None)
    has_logits = LOGITS in cache.arrays and manifest.task != "detection"
    levels = Preprocessing(size=manifest.preprocessing.size, mean=(0,) * 3, std=(1 / 255,) * 3)
    stream = ReplayStream.of(
        cache,
        names=[LOGITS] * has_logits + [name for name in [overlay] if name],
        preprocessing=levels,
        batch_size=_VIEWS_SHOWN,
        seed=0,
        memory=1 << 26,
    )
    with closing(stream.batches(0)) as batches:
        batch = next(batches)
    heat = _attention(cache, batch, overlay) if overlay else None
    views = []
    for row, image in enumerate(batch.images):
        view: dict[str, Any] = {
            "picture": _picture(image),
            "file": cache.table.keys[batch.sample_ids[row]],
            "top": [],
        }
        if heat is not None:
            view |= {
                "overlay": _picture(torch.lerp(image * 0.7, _HEAT, 0.7 * heat[row])),
                "layer": overlay,
            }
        if batch.logits is not None:
            shares = batch.logits[row].softmax(0).reshape(len(manifest.classes), -1).mean(1)
            top = shares.topk(min(3, len(shares)))
            view["top"] = [(manifest.classes[c], p.item()) for p, c in zip(*top, strict=True)]
        views.append(view)
    return views


def _attention(cache: Cache, batch: Batch, name: str) -> Tensor:
    array, values = cache.arrays[name], batch.features[name]
    attention = values if array.form == "attention" else reduce(values, "attention", array.layout)
    heat = F.interpolate(attention[:, None], batch.images.shape[2:], mode="bilinear")
    return heat / heat.amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
