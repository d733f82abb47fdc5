"""Running the teacher over the missing units. Decoding runs ahead of it in the background."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from kdcache import losses
from kdcache.build.embedding import as_stored
from kdcache.build.panel import Panel
from kdcache.build.plan import Plan
from kdcache.build.request import Request
from kdcache.build.work import BlockWork, from_teacher
from kdcache.errors import KdcacheError
from kdcache.inputs.base import Planes
from kdcache.inputs.batch import Batch
from kdcache.inputs.pool import Decoder, Pool
from kdcache.store.arrays import Array
from kdcache.store.manifest import LOGITS, VIEWS, ArraySpec
from kdcache.store.reader import Reader
from kdcache.store.table import EMPTY_SLOT
from kdcache.stream.base import Labels, Renderer, Slab, with_partners
from kdcache.stream.encodings import Entries, Parts, encoding_of
from kdcache.tasks.common.base import Task
from kdcache.tasks.common.evidence import MIN_SAMPLES_TO_JUDGE, Evidence
from kdcache.threads import prefetch
from kdcache.transfer import to_device

_BATCHES_AHEAD, _BATCHES_DECODED_AT_ONCE = 3, 2
_ROWS_MEASURED = 16


@dataclass(frozen=True)
class Rows:
    """Some rows of one block and view, on their way to the disk."""

    block: int
    view: int
    positions: Array  # from the block's start, rising
    samples: Array
    arrays: dict[str, Parts] = field(default_factory=dict)
    ends_unit: bool = False
    # Set where the teacher ran: each row's sum by array, what judges it, and the encodings' errors.
    sums: Parts = field(default_factory=dict)
    evidence: Evidence | None = None
    errors: dict[str, Parts] = field(default_factory=dict)
    copied: torch.cuda.Event | None = None

    @property
    def computed(self) -> int:
        return len(self.positions) if self.sums else 0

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


def encoding_errors(array: ArraySpec, values: Tensor, parts: Parts, task: Task) -> Parts:
    if isinstance(encoding := encoding_of(array), Entries):
        return {}  # the distribution that they stand for is already gone
    values, parts = values[:_ROWS_MEASURED], {k: v[:_ROWS_MEASURED] for k, v in parts.items()}
    wrong = (encoding.decode(parts) - values).norm()
    errors = {"relative_error": wrong / values.norm().clamp(min=1e-30)}
    if array.layer is None and task.activation == "softmax":
        for t in (1, 4):
            errors[f"kl_at_t{t}"] = (
                losses.kd(encoding.decode(parts, t), values, t).clamp(min=0) / t**2
            )
    return errors


class RowMaker:
    def __init__(
        self, request: Request, plan: Plan, panel: Panel, batch_size: int, to_judge: int
    ) -> None:
        """The first `to_judge` labelled samples come with evidence of what the teacher means."""
        self._files, self._memory = request.files, request.options.memory
        self._plan, self._panel, self._batch_size = plan, panel, batch_size
        spec, table, task = plan.manifest.spec, plan.table, panel.task
        self._viewers = [task.input.viewer(own.preprocessing, spec.views) for own in spec.teachers]
        self._decoder = Decoder(
            request.source, table.keys, table.hashes, table.sizes, self._viewers[0]
        )
        self._labels = Labels.of(
            spec.labels, table.labels, table.values, spec.label_map, len(spec.classes)
        )
        is_judged = to_judge >= MIN_SAMPLES_TO_JUDGE and not spec.has_fitted_head
        self._to_judge, self._judged = to_judge * is_judged, set[int]()
        self._arrays = plan.manifest.planned.arrays
        size = plan.manifest.block_size
        self._samples = plan.table.samples_by_slot(size).reshape(-1, size)
        self._counts = plan.table.rows_by_block(size)

    def is_judging(self) -> bool:
        return len(self._judged) < self._to_judge

    def rows(self, work: Sequence[BlockWork]) -> Generator[Rows, None, None]:
        with closing(self._inputs(work)) as made, closing(prefetch(made, _BATCHES_AHEAD)) as inputs:
            for item in inputs:
                yield self._run_teacher(item) if item.names else item.rows

    def _inputs(self, work: Sequence[BlockWork]) -> Generator[_Input, None, None]:
        """The first block is decoded as it is needed, and each other while the last is in use."""
        work = [item for item in work if item.missing]
        pools = (self._pool(item.block) for item in work)
        following, decoder = next(pools, None), ThreadPoolExecutor(1)
        try:
            for number, item in enumerate(work):
                assert following
                pool, following, live = following, next(pools, None), self._live(item.block)
                decoding: list[Future[None]] = []
                for view, names in item.missing.items():
                    for piece in self._unit(item, view, names, pool):
                        yield piece
                        # Not sooner, because a user's Dataset may not bear two threads.
                        if following and not decoding and pool.holds(live):
                            batches = self._to_decode(work[number + 1].block)
                            decoding = [decoder.submit(following.keep, x) for x in batches]
                for batch in decoding:
                    batch.result()
        finally:
            decoder.shutdown(cancel_futures=True)

    def _live(self, block: int) -> Array:
        return np.flatnonzero(self._samples[block] != EMPTY_SLOT)

    def _to_decode(self, block: int) -> list[Array]:
        live, step = self._live(block), _BATCHES_DECODED_AT_ONCE * self._batch_size
        return [live[start : start + step] for start in range(0, len(live), step)]

    def _pool(self, block: int) -> Pool:
        """Indexed by position in the block."""
        decoder = self._decoder.of(self._samples[block, : self._counts[block]])
        return Pool(decoder, self._memory // 2, self._panel.device)

    def _unit(self, work: BlockWork, view: int, names: list[str], pool: Pool) -> Iterator[_Input]:
        block, samples, live = work.block, self._samples[work.block], self._live(work.block)

        def rows(positions: Array, arrays: dict[str, Tensor]) -> Rows:
            parts = {name: {"values": values.cpu()} for name, values in arrays.items()}
            return Rows(block, view, positions, samples[positions], parts)

        if VIEWS in names:
            parameters = self._draw(block, view, live)
            yield _Input(rows(live, {VIEWS: torch.from_numpy(parameters)}))
        else:
            manifest = self._plan.manifest
            start, count = block * manifest.block_size, int(self._counts[block])
            stored = Reader(self._files, manifest, commits=[work.commit]).read(
                self._arrays[VIEWS], view, start, count
            )
            parameters = stored["values"][live]

        def taught(wanted: list[str]) -> Iterator[_Input]:
            partners = live + self._viewers[0].mixing(parameters)[0]
            usable = np.flatnonzero(samples[partners] != EMPTY_SLOT)
            batches = -(-len(usable) // self._batch_size) if wanted else 0
            for number, chosen in enumerate(np.array_split(usable, batches) if batches else ()):
                planes = pool.get(with_partners(live[chosen], partners[chosen]))
                yield _Input(
                    rows(live[chosen], {}), wanted, parameters[chosen], planes, number == 0
                )

        def copied(embedded: list[str]) -> Iterator[_Input]:
            for start in range(0, len(live) if embedded else 0, self._batch_size):
                positions = live[start : start + self._batch_size]
                planes = as_stored(pool.get(positions), self._viewers[0])
                yield _Input(rows(positions, {name: planes[name] for name in embedded}))

        # In turns, so that the trial meets the teacher, and the teacher works while they are saved.
        for turn in zip_longest(
            taught(from_teacher(self._plan.manifest, names)),
            copied([name for name in names if not self._arrays[name].per_view]),
        ):
            yield from filter(None, turn)
        yield _Input(
            Rows(block, view, live[:0], live[:0], {name: {} for name in names}, ends_unit=True)
        )

    def _draw(self, block: int, view: int, live: Array) -> Array:
        manifest = self._plan.manifest
        sizes = self._plan.table.sizes[self._samples[block, live]]
        rng = np.random.default_rng([manifest.spec.seed, block, view, 1])
        return self._viewers[0].draw(rng, sizes, live)

    def _run_teacher(self, item: _Input) -> Rows:
        assert item.planes is not None and item.parameters is not None
        panel, device, rows = self._panel, self._panel.device, item.rows

        def to_host(tensors: Parts) -> Parts:
            is_cuda = device.type == "cuda"
            return {k: v.to("cpu", non_blocking=is_cuda) for k, v in tensors.items()}

        planes = {name: to_device(plane, device) for name, plane in item.planes.items()}
        inputs = [
            viewer.render(planes, item.parameters, teacher.layout)
            for viewer, teacher in zip(self._viewers, panel.teachers, strict=True)
        ]
        outputs, arrays, errors = panel.run(inputs, item.names), {}, {}
        for name, values in outputs.items():
            array = self._arrays[name]
            if values.shape != (len(rows.positions), *array.shape):
                raise KdcacheError(
                    f"The teacher gave {name} of shape {tuple(values.shape)} for a batch of "
                    f"{len(rows.positions)}, not rows of {array.shape}. Choose a layer whose shape "
                    "is fixed."
                )
            parts = encoding_of(array).encode(values)
            arrays[name] = to_host(parts)
            if item.is_first:
                errors[name] = to_host(encoding_errors(array, values, parts, panel.task))
        sums = to_host({name: x.sum(tuple(range(1, x.dim()))) for name, x in outputs.items()})
        evidence = self._evidence(item, outputs[LOGITS]) if LOGITS in outputs else None
        copied = torch.cuda.Event() if device.type == "cuda" else None
        if copied:
            copied.record()
        return replace(
            rows, arrays=arrays, errors=errors, sums=sums, evidence=evidence, copied=copied
        )

    def _evidence(self, item: _Input, logits: Tensor) -> Evidence | None:
        samples = item.rows.samples
        new = set(samples[self._labels.known[samples]].tolist()) - self._judged
        if not new or not self.is_judging() or item.rows.view:
            return None
        assert item.planes is not None and item.parameters is not None
        self._judged |= new
        renderer = Renderer(self._viewers[0], self._labels, self._panel.device)
        batch = renderer.batch(Slab(samples, samples, item.parameters, item.planes), {})
        return self._judge(logits, batch)

    @cached_property
    def _judge(self) -> Callable[[Tensor, Batch], Evidence]:
        return self._panel.task.judge(self._panel.teachers[0].layers)
