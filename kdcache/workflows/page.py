"""The pictures for `inspect --html`."""

import base64
import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, as_path
from kdcache.inputs.batch import Batch
from kdcache.inputs.image import pictures
from kdcache.losses.forms import reduce
from kdcache.report.html import GENERATOR, render_page
from kdcache.results import CacheSummary
from kdcache.specs import Location, Preprocessing
from kdcache.store.manifest import LOGITS
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream
from kdcache.tasks import get_task

_VIEWS_SHOWN, _THUMBNAIL, _CHARACTERS = 12, 240, 400


def write_page(location: Location, data: Any, summary: CacheSummary, html: Location) -> None:
    path = Path(as_path(html, "html"))
    if path.exists() and GENERATOR.encode() not in path.read_bytes()[:400]:
        raise KdcacheError(
            f"{path} exists and is not a kdcache page. Choose another name for --html."
        )
    cache = Cache.open(location, data)
    page = render_page(dict(summary), _disputed(cache), _sample_views(cache))
    write_atomically(path, page.encode(errors="replace"))


def _data_url(image: Image.Image) -> str:
    image = image.copy()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _shown(cache: Cache, sample: int) -> dict[str, str]:
    [content] = cache.content(np.array([sample]))
    if text := cache.input.written(torch.from_numpy(content), cache.spec.preprocessing):
        return {"text": text[:_CHARACTERS]}
    return {"picture": _data_url(pictures.as_picture(content))}


def _disputed(cache: Cache) -> list[dict[str, Any]]:
    classes = cache.spec.classes
    rows = (cache.manifest.statistics.get("training") or {}).get("disputed", [])
    return [
        {
            **_shown(cache, sample),
            "file": cache.table.keys[sample],
            "label": classes[label],
            "predicted": classes[predicted],
            "confidence": confidence,
        }
        for sample, label, predicted, confidence in rows
        if cache.manifest.complete  # else the statistics may be those of an older table
    ]


def _sample_views(cache: Cache) -> list[dict[str, Any]]:
    spec, task = cache.spec, get_task(cache.spec.task)
    spatial = [
        n
        for n, a in cache.features.items()
        if a.layout.kind not in ("vector", "sequence") and a.form in ("map", "attention")
    ]
    overlay = max(spatial, key=lambda name: cache.arrays[name].depth, default=None)
    names = [name for name in (LOGITS, overlay) if name in cache.arrays]
    with closing(
        ReplayStream.of(cache, names, _VIEWS_SHOWN, 0, memory=1 << 26).batches(0)
    ) as batches:
        batch = next(batches)
    views = []
    for row, image in enumerate(batch.inputs):
        drawn = {}
        if isinstance(spec.preprocessing, Preprocessing):
            picture = pictures.view_picture(image, spec.preprocessing)
            drawn = {"the view": picture} | task.sketch(batch, row, picture, spec.classes)
        if overlay:
            drawn[f"the attention of {overlay}"] = pictures.with_heat(
                picture, _attention(cache, batch, overlay)[row]
            )
        views.append(
            {
                "pictures": {caption: _data_url(one) for caption, one in drawn.items()},
                "text": (cache.input.written(image, spec.preprocessing) or "")[:_CHARACTERS],
                "file": cache.table.keys[batch.sample_ids[row]],
                "lines": []
                if batch.logits is None
                else task.caption(batch.logits[row], spec.classes),
            }
        )
    return views


def _attention(cache: Cache, batch: Batch, name: str) -> Tensor:
    array, values = cache.arrays[name], batch.features[name]
    return values if array.form == "attention" else reduce(values, "attention", array.layout)
