"""Heads that make logits from stored features, so that changing one needs no teacher pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdcache.build.panel import Panel
from kdcache.build.plan import Plan
from kdcache.build.probe import Probe, as_vectors, fit_probe, folds_of
from kdcache.build.request import Request
from kdcache.build.rows import Rows, encoding_errors
from kdcache.build.sink import Sink
from kdcache.models.classes import spoken
from kdcache.store.arrays import Array
from kdcache.store.commits import find_commit
from kdcache.store.manifest import LOGITS, VIEWS, ArraySpec
from kdcache.store.table import EMPTY_SLOT
from kdcache.stream.cache import Cache
from kdcache.stream.encodings import encoding_of
from kdcache.tasks.common.base import Task

DEFAULT_PROMPT = "a photo of a {}."
_BYTES_AT_ONCE = 64 << 20

# From vectors, and for cached rows the two samples that each shows, to logits.
Linear = Callable[[Tensor, Array | None], Tensor]


@dataclass(frozen=True)
class Head:
    """One linear map for each teacher."""

    task: Task
    specs: dict[str, ArraySpec]  # of the arrays that they read
    maps: Sequence[Linear]
    columns: dict[str, Array]  # to store
    summary: dict[str, Any] | None

    @property
    def arrays(self) -> list[str]:
        return list(self.specs)

    def logits(self, features: Sequence[Tensor], shown: Array | None = None) -> Tensor:
        each = [
            apply(as_vectors(values, spec), shown).movedim(-1, 1)
            for apply, values, spec in zip(self.maps, features, self.specs.values(), strict=True)
        ]
        return each[0] if len(each) == 1 else self.task.mean_logits(each)


def write_fitted_logits(
    request: Request, panel: Panel, plan: Plan, cache: Cache, is_new: bool
) -> Head:
    specs = {own.probed: cache.arrays[own.probed] for own in cache.spec.teachers if own.probed}
    if cache.spec.head == "zero-shot":
        head = Head(panel.task, specs, [_zero_shot(panel, n) for n in range(len(specs))], {}, None)
    else:
        head = _probes(request, panel, cache, specs, is_new)
    manifest = cache.manifest
    commits = [
        find_commit(request.files, manifest, block, ()) for block in range(len(cache.block_rows))
    ]
    Sink(request.files, plan, request.source, commits).write(_rows(cache, head, is_new))
    return head


def _zero_shot(panel: Panel, number: int) -> Linear:
    encode, prompt = panel.teachers[number].model.zero_shot, panel.spec.prompt or DEFAULT_PROMPT
    assert encode
    weight, bias = encode([prompt.replace("{}", spoken(name)) for name in panel.spec.classes])
    return lambda vectors, _: F.normalize(vectors, dim=-1) @ weight.to(vectors) + bias.to(vectors)


def _probes(
    request: Request, panel: Panel, cache: Cache, specs: dict[str, ArraySpec], is_new: bool
) -> Head:
    names = ["probe", *(f"probe-{number + 1}" for number in range(1, len(specs)))]
    if is_new:
        fits = [
            fit_probe(cache, array, panel.task, request.options.memory, panel.device)
            for array in specs
        ]
        probes, summary = [probe for probe, _ in fits], fits[0][1]
    else:
        probes = [Probe(torch.from_numpy(request.columns[name]), folds_of(cache)) for name in names]
        summary = cache.manifest.statistics["probe"]
    columns = {name: probe.heads.numpy() for name, probe in zip(names, probes, strict=True)}
    return Head(panel.task, specs, [probe.logits for probe in probes], columns, summary)


def _rows(cache: Cache, head: Head, is_new: bool) -> Iterator[Rows]:
    """The head's logits for every unit that lacks them."""
    target, reader, by_slot = cache.arrays[LOGITS], cache.reader, cache.samples_by_slot
    step = max(
        1, _BYTES_AT_ONCE // sum(4 * int(np.prod(x.shape)) for x in (*head.specs.values(), target))
    )
    for block, (start, count) in enumerate(cache.blocks()):
        for view in range(cache.views):
            if not is_new and reader.is_whole(target, view, block):
                continue
            offsets, _ = cache.viewer.mixing(
                reader.read(cache.arrays[VIEWS], view, start, count)["values"]
            )
            for first in range(0, count, step):
                size = min(step, count - first)
                live = first + np.flatnonzero(by_slot[start + first :][:size] != EMPTY_SLOT)
                if not len(live):
                    continue
                features = []
                for spec in head.specs.values():
                    stored = reader.read(spec, view, start + first, size)
                    parts = {
                        key: torch.from_numpy(rows[live - first]) for key, rows in stored.items()
                    }
                    features.append(encoding_of(spec).decode(parts))
                shown = by_slot[start + np.stack([live, live + offsets[live]])]
                logits = head.logits(features, shown)
                encoded = encoding_of(target).encode(logits)
                errors = {LOGITS: encoding_errors(target, logits, encoded, head.task)}
                yield Rows(block, view, live, shown[0], {LOGITS: encoded}, errors=errors)
            none = np.zeros(0, np.int64)
            yield Rows(block, view, none, none, {LOGITS: {}}, ends_unit=True)
