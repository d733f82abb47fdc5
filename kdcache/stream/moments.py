"""Each channel's mean and deviation in a cache's arrays, for comparing them standardised."""

import math
from contextlib import closing
from itertools import islice

import torch
from torch import Tensor

from kdcache.losses.forms import as_map, reduce
from kdcache.store.manifest import LOGITS
from kdcache.stream.cache import Cache
from kdcache.stream.replay import ReplayStream

_MOST_ROWS, _MOST_VALUES, _VALUES_AT_ONCE = 8192, 1 << 26, 1 << 22
_MOST_CHANNELS_STORED = 1 << 14
# A channel that hardly varies is mostly noise, and must not be made as loud as the others.
_QUIETEST = 0.1  # of the mean deviation

Stored = dict[str, list[list[float]]]  # by form: the means and the deviations


def measure_all(cache: Cache, memory: int) -> dict[str, Stored]:
    names = [name for name, array in cache.features.items() if array.form in ("map", "pooled")]
    measured = {name: _measure(cache, name, memory) for name in names}
    return {
        name: forms
        for name, forms in measured.items()
        if len(forms["pooled"][0]) <= _MOST_CHANNELS_STORED
    }


def moments_of(cache: Cache, name: str, form: str, memory: int) -> tuple[Tensor, Tensor]:
    """As the build stored them, or else measured now."""
    stored = cache.manifest.statistics.get("moments", {}).get(name) or _measure(cache, name, memory)
    mean, deviation = torch.tensor(stored.get(form, stored["pooled"]))
    least = 0 if name == LOGITS else _QUIETEST * deviation.mean().item()
    return mean, deviation.clamp(min=least or 1e-30)


def _measure(cache: Cache, name: str, memory: int) -> Stored:
    array = cache.arrays[name]
    size = max(1, min(_VALUES_AT_ONCE // math.prod(array.shape), _MOST_ROWS))
    rows = min(max(_MOST_VALUES // math.prod(array.shape), 16), _MOST_ROWS)
    stream = ReplayStream.of(
        cache, [name], size, None, with_inputs=False, memory=min(memory // 4, 1 << 28)
    )
    means, within = [], []
    with closing(stream.batches(0)) as batches:
        for batch in islice(batches, -(-rows // size)):
            values = batch.features.get(name, batch.logits)
            assert values is not None
            if array.form == "map" and array.layout.kind == "sequence":
                mask = values.any(-1)  # padding is stored as zeros
                means.append(reduce(values, "pooled", array.layout, mask))
                squares = (values - means[-1][:, None]).square_()
                within.append(reduce(squares, "pooled", array.layout, mask).sum(0))
                continue
            maps = as_map(values, array.layout) if array.form == "map" else values[..., None, None]
            means.append(maps.mean((2, 3)))
            within.append((maps - means[-1][..., None, None]).square_().mean((2, 3)).sum(0))
    between, mean = torch.var_mean(torch.cat(means).double(), 0, correction=0)
    variances = {"pooled": between}
    if array.form == "map":
        variances["map"] = between + torch.stack(within).sum(0) / sum(map(len, means))
    return {
        form: [[float(f"{x:.5g}") for x in row.tolist()] for row in (mean, variance.sqrt())]
        for form, variance in variances.items()
    }
