"""Running the teacher over the missing units. Decoding runs ahead of it in the background."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kdcache import losses
from kdcache.build.plan import Plan
from kdcache.build.teacher import Teacher
from kdcache.build.work import BlockWork
from kdcache.errors import KdcacheError
from kdcache.inputs.image.views.draw import draw, parse_augment, partner_offsets
from kdcache.inputs.image.views.render import render
from kdcache.inputs.pool import Decoder, Planes, Pool
from kdcache.inputs.source import Source
from kdcache.specs import PIXELS
from kdcache.store.arrays import Array
from kdcache.store.files import Files
from kdcache.store.manifest import LOGITS, VIEWS, ArraySpec
from kdcache.store.reader import Reader
from kdcache.store.table import EMPTY_SLOT
from kdcache.stream.base import with_partners
from kdcache.stream.encodings import Parts, encoding_of
from kdcache.stream.fresh import relative_aspects
from kdcache.threads import prefetch
from kdcache.transfer import to_device

_BATCHES_AHEAD = 3
_ROWS_MEASURED = 16


@dataclass
class Rows:
    """Some rows of one block and view, on their way to the disk."""

    block: int
    view: int
    positions: Array  # from the block's start, rising
    samples: Array
    arrays: dict[str, Parts] = field(default_factory=dict)
    ends_unit: bool = False
    # Set where the teacher ran: each row's sum by array, its top class, and the encodings' errors.
    sums: Parts = field(default_factory=dict)
    predicted: Tensor | None = None
    errors: dict[str, Parts] = field(default_factory=dict)
    copied: torch.cuda.Event | None = None

    def on_host(self) -> "Rows":
        if self.copied:
            self.copied.synchronize()
        return self


@dataclass
class _Input:
    rows: Rows
    names: list[str] = field(default_factory=list)  # for the teacher to give
    parameters: Array | None = None
    planes: Planes | None = None
    is_first: bool = False


def encoding_errors(name: str, array: ArraySpec, values: Tensor, parts: Parts) -> Parts:
    encoding = encoding_of(array)
    values, parts = values[:_ROWS_MEASURED], {k: v[:_ROWS_MEASURED] for k, v in parts.items()}
    wrong = (encoding.decode(parts) - values).norm()
    errors = {"relative_error": wrong / values.norm().clamp(min=1e-30)}
    if name == LOGITS and array.layout.kind != "tokens":
        for t in (1, 4):
            errors[f"kl_at_t{t}"] = (
                losses.kd(encoding.decode(parts, t), values, t).clamp(min=0) / t**2
            )
    return errors


class RowMaker:
    def __init__(
        self,
        files: Files,
        plan: Plan,
        source: Source,
        teacher: Teacher,
        batch_size: int,
        memory: int,
    ) -> None:
        self._files, self._plan, self._source, self._teacher = files, plan, source, teacher
        self._batch_size, self._memory = batch_size, memory
        self._arrays = plan.manifest.planned.arrays
        size = plan.manifest.block_size
        self._samples = plan.table.samples_by_slot(size).reshape(-1, size)
        self._counts = plan.table.rows_by_block(size)

    def teacher_rows(self, work: list[BlockWork]) -> int:
        """At most how many rows the teacher must run on."""
        return sum(
            int((self._samples[item.block] != EMPTY_SLOT).sum())
            for item in work
            for names in item.missing.values()
            if self._from_teacher(names)
        )

    def _from_teacher(self, names: list[str]) -> list[str]:
        return [name for name in names if name != VIEWS and self._arrays[name].per_view]

    def rows(self, work: list[BlockWork]) -> Generator[Rows, None, None]:
        with closing(prefetch(self._inputs(work), _BATCHES_AHEAD)) as inputs:
            for item in inputs:
                if item.names:
                    self._run_teacher(item)
                yield item.rows

    def _inputs(self, work: list[BlockWork]) -> Iterator[_Input]:
        work = [item for item in work if item.missing]
        following = self._pool(work[0].block) if work else None
        for number, item in enumerate(work):
            assert following
            pool, waiting = following, np.zeros(0, int)
            if number + 1 < len(work):
                following = self._pool(work[number + 1].block)
                waiting = np.flatnonzero(self._samples[work[number + 1].block] != EMPTY_SLOT)
            # The first view decodes the block. The later ones have time to decode the next block.
            step = -(-self._batch_size // max(len(item.missing) - 1, 1))
            for order, (view, names) in enumerate(item.missing.items()):
                for piece in self._unit(item.block, view, names, pool):
                    yield piece
                    if order and len(waiting) and piece.names:
                        following.get(waiting[:step])
                        waiting = waiting[step:]

    def _pool(self, block: int) -> Pool:
        """Indexed by position in the block."""
        table, samples = self._plan.table, self._samples[block, : self._counts[block]]
        keys = [table.keys[sample] for sample in samples]
        canvas = self._plan.manifest.canvas
        decoder = Decoder(self._source, keys, table.hashes[samples], table.sizes[samples], canvas)
        return Pool(decoder, self._memory // 2, self._teacher.placement.device)

    def _unit(self, block: int, view: int, names: list[str], pool: Pool) -> Iterator[_Input]:
        samples = self._samples[block]
        live = np.flatnonzero(samples != EMPTY_SLOT)

        def rows(positions: Array, arrays: dict[str, Tensor]) -> Rows:
            parts = {name: {"values": values.cpu()} for name, values in arrays.items()}
            return Rows(block, view, positions, samples[positions], parts)

        if VIEWS in names:
            parameters = self._draw(block, view, live)
            yield _Input(rows(live, {VIEWS: torch.from_numpy(parameters)}))
        else:
            manifest = self._plan.manifest
            start, count = block * manifest.block_size, int(self._counts[block])
            stored = Reader(self._files, manifest).read(self._arrays[VIEWS], view, start, count)
            parameters = stored["values"][live]
        if embedded := [name for name in names if not self._arrays[name].per_view]:
            for start in range(0, len(live), self._batch_size):
                planes = pool.get(positions := live[start : start + self._batch_size])
                yield _Input(rows(positions, {name: planes[name] for name in embedded}))
        if wanted := self._from_teacher(names):
            partners = live + partner_offsets(parameters)
            usable = np.flatnonzero(samples[partners] != EMPTY_SLOT)
            batches = -(-len(usable) // self._batch_size)
            for number, chosen in enumerate(np.array_split(usable, batches) if batches else ()):
                planes = pool.get(with_partners(live[chosen], partners[chosen]))
                yield _Input(
                    rows(live[chosen], {}), wanted, parameters[chosen], planes, number == 0
                )
        yield _Input(
            Rows(block, view, live[:0], live[:0], {name: {} for name in names}, ends_unit=True)
        )

    def _draw(self, block: int, view: int, live: Array) -> Array:
        manifest = self._plan.manifest
        sizes = self._plan.table.sizes[self._samples[block, live]]
        rng = np.random.default_rng([manifest.seed, block, view, 1])
        aspects = relative_aspects(sizes, manifest.preprocessing.size)
        return draw(parse_augment(manifest.augment), rng, manifest.canvas, aspects, live)

    def _run_teacher(self, item: _Input) -> None:
        assert item.planes is not None and item.parameters is not None
        device, rows = self._teacher.placement.device, item.rows

        def to_host(tensors: Parts) -> Parts:
            is_cuda = device.type == "cuda"
            return {k: v.to("cpu", non_blocking=is_cuda) for k, v in tensors.items()}

        pixels = to_device(item.planes[PIXELS], device)
        images = render(
            pixels, item.parameters, self._plan.manifest.preprocessing, self._teacher.layout
        )
        outputs = self._teacher.run(images, item.names)
        for name, values in outputs.items():
            array = self._arrays[name]
            if values.shape != (len(images), *array.shape):
                raise KdcacheError(
                    f"The teacher gave {name} of shape {tuple(values.shape)} for {len(images)} "
                    f"images, not rows of {array.shape}. Choose a layer whose shape is fixed."
                )
            parts = encoding_of(array).encode(values)
            rows.arrays[name] = to_host(parts)
            if item.is_first:
                rows.errors[name] = to_host(encoding_errors(name, array, values, parts))
        rows.sums = to_host(
            {name: values.sum(tuple(range(1, values.dim()))) for name, values in outputs.items()}
        )
        if LOGITS in outputs and outputs[LOGITS].dim() == 2:
            rows.predicted = to_host({LOGITS: outputs[LOGITS].argmax(1)})[LOGITS]
        if device.type == "cuda":
            rows.copied = torch.cuda.Event()
            rows.copied.record()
