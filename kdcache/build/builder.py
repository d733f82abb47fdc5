"""The steps of a build, in order. The lead process plans and publishes; every process computes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from kdcache.build import statistics
from kdcache.build.labels import check_accuracy
from kdcache.build.plan import Plan, Planner, inherit
from kdcache.build.probe import HEADS, Probe, fit_probe, folds_of, probe_rows
from kdcache.build.rows import RowMaker, Rows
from kdcache.build.scoring import EMBEDDINGS, PREDICTIONS, score_teacher
from kdcache.build.sink import Sink, bytes_in_flight
from kdcache.build.teacher import Teacher, teacher_preprocessing
from kdcache.build.trial import Trial
from kdcache.build.work import BlockWork, find_work
from kdcache.config import BuildOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.image.sources.opening import open_source
from kdcache.inputs.scan import Samples, scan
from kdcache.models.loading import load_teacher
from kdcache.models.placement import Placement, borrowed
from kdcache.progress import format_bytes, format_seconds, progress, say
from kdcache.store.arrays import Array
from kdcache.store.columns import recover_columns
from kdcache.store.commits import find_commit
from kdcache.store.files import Files
from kdcache.store.manifest import LOGITS, Manifest, find_manifest
from kdcache.store.reader import Reader
from kdcache.store.table import SampleTable
from kdcache.store.writer import publish, remove_unused
from kdcache.stream.cache import Cache
from kdcache.tasks import TASKS
from kdcache.training.world import World
from kdcache.workflows import inputs
from kdcache.workflows.inspect import summarise


class Builder:
    def __init__(
        self,
        files: Files,
        data: Any,
        val: Any,
        options: BuildOptions,
        placement: Placement,
        world: World,
    ) -> None:
        self.files, self.val, self.placement, self.world = files, val, placement, world
        self.previous = find_manifest(files)
        self.options = inherit(options, self.previous)
        self.task = TASKS[self.options.task or "classification"]
        self.source = open_source(data, self.task.labels, self.options.reading)
        self.columns = self._stored_columns()
        self.old_table = SampleTable.from_columns(self.columns) if self.columns else SampleTable()
        self.rows_computed = 0

    def _stored_columns(self) -> dict[str, Array]:
        if self.previous is None:
            return {}
        columns = recover_columns(self.files, self.previous.columns)
        if columns is None:
            if self.previous.ready or "commits" in self.files.top_level():
                raise KdcacheError(
                    f"The sample table of {self.files} and its backup are both damaged, so its "
                    "rows cannot be matched to images. Build a new cache in another --out."
                )
            self.previous = None  # killed before its first table was written
        return columns or {}

    @cached_property
    def samples(self) -> Samples:
        known: dict[int, tuple[int, int, int]] = {}
        table = self.old_table
        if self.previous:
            channels = self.previous.canvas.channels
            known = {
                h: (size[0], size[1], channels)
                for h, size in zip(table.hashes.tolist(), table.sizes.tolist(), strict=True)
            }
        return scan(self.source, self.options.skip_unreadable, known)

    def _data_shape(self) -> tuple[int, tuple[int, int]]:
        return self.samples.channels, inputs.natural_size(self.samples, self.task)

    def build(self, spec: Any) -> dict[str, Any]:
        options, world, started = self.options, self.world, time.perf_counter()
        if not self.source.listing.keys:
            raise KdcacheError(f"There are no images in {self.source}. Check the path.")
        # With a probe, a factory's classes are its own business.
        classes = (
            None
            if options.head in ("probe", "subset")
            else len(self.source.listing.classes) or None
        )
        if self.previous and self.previous.head == "teacher" and self.previous.data.classes:
            classes = len(self.previous.classes)
        model = load_teacher(
            spec,
            self.task.model_kind,
            classes,
            self._data_shape,
            options.image_size,
            options.weights,
        )
        with borrowed(model.module):
            teacher = Teacher(
                model, self.task, teacher_preprocessing(model, options), self.placement
            )
            plan, work = world.from_lead(self._plan(teacher) if world.is_lead else None)
            fitting = options.memory // 2 // bytes_in_flight(plan.manifest)
            batch_size = inputs.inference_batch_size(
                options, teacher.preprocessing.size, self.placement.device, fitting
            )
            teacher.kept_logits = list(plan.manifest.kept_logits or ()) or None
            validation = self._validation_images(plan.manifest) if world.is_lead else None
            maker = RowMaker(self.files, plan, self.source, teacher, batch_size, options.memory)
            own_work = [item for item in work if item.missing][world.rank :: world.size]
            rows_started = time.perf_counter()
            with closing(maker.rows(own_work)) as rows:
                trial = Trial(rows, plan, self.source)
                trial.measure()
                forecast = self._forecast(trial, plan, work, maker) if world.is_lead else None
                if options.dry_run:
                    return world.from_lead(forecast)
                if forecast:
                    self._check_before_writing(trial, plan, forecast)
                    plan = self._publish(plan, self.previous)
                world.barrier()
                sink = Sink(self.files, plan, self.source, (item.commit for item in own_work))
                sink.write(
                    self._counted(chain(_emptied(trial.taken), rows), maker.teacher_rows(own_work))
                )
            computed = sum(world.gather(self.rows_computed))
            rate = computed / (time.perf_counter() - rows_started)
            summary = None
            if world.is_lead:
                summary = summarise(self.files, self._finish(plan, teacher, validation, batch_size))
        return world.from_lead(summary) | {
            "rows_computed": computed,
            "rows_per_second": rate,
            "seconds": time.perf_counter() - started,
        }

    def _plan(self, teacher: Teacher) -> tuple[Plan, list[BlockWork]]:
        planner = Planner(self.files, teacher, self.source, self.options, self.previous)
        plan = planner.plan(self.samples, self.old_table)
        manifest = plan.manifest
        work = find_work(self.files, manifest, is_new=self.previous is None)
        table = plan.table.retiring(
            [item.block for item in work if item.missing], manifest.block_size
        )
        if self.previous:
            added = len(table.keys) - len(self.old_table.keys)
            gone = int((self.old_table.live & ~table.live[: len(self.old_table.keys)]).sum())
            say(f"Continuing {self.files}: {added:,} images are new and {gone:,} are gone.")
        return replace(plan, table=table), work

    def _validation_images(self, manifest: Manifest) -> inputs.Images | None:
        """Found and checked now, so that a fault in it does not wait for the end of the build."""
        can_score = LOGITS in manifest.planned.arrays or self.task.name != "classification"
        source = inputs.validation_source(
            self.val, self.source if manifest.data.classes else None, self.task
        )
        if source is None or not can_score or self.options.dry_run:
            return None
        return inputs.validation_images(
            source, self.task, manifest.classes, self.options.skip_unreadable
        )

    def _forecast(
        self, trial: Trial, plan: Plan, work: list[BlockWork], maker: RowMaker
    ) -> dict[str, Any]:
        manifest = plan.manifest
        by_array, total, to_write = trial.expected_bytes(work)
        rows, rate = maker.teacher_rows(work), trial.rows_per_second()
        return {
            "dry_run": True,
            "samples": manifest.data.samples,
            "views": manifest.planned.views,
            "classes": len(manifest.classes),
            "complete": False,
            "rows_computed": 0,
            "rows_to_compute": rows,
            "bytes": total,
            "bytes_to_write": to_write,
            "arrays": {name: {"bytes": size} for name, size in by_array.items()},
            "seconds": rows / rate / self.world.size if rate else 0.0,
            "free_bytes": self.files.free_bytes(),
            # A live teacher costs one pass an epoch, and the cache one pass a view.
            "pays_from_epoch": manifest.planned.views + 1,
        }

    def _check_before_writing(self, trial: Trial, plan: Plan, forecast: dict[str, Any]) -> None:
        size, free, most = forecast["bytes"], forecast["free_bytes"], self.options.max_bytes
        if forecast["rows_to_compute"]:
            say(
                f"Expected size: {format_bytes(size)}. {forecast['rows_to_compute']:,} rows to "
                f"compute, in about {format_seconds(forecast['seconds'])}."
            )
            smaller = (
                "Use fewer --views, --logits top32, or a reduced form such as LAYER:attention."
            )
            if most is not None and size > most:
                raise KdcacheError(
                    f"The cache would take {format_bytes(size)}, over --max-bytes "
                    f"{format_bytes(most)}. {smaller}"
                )
            if free is not None and forecast["bytes_to_write"] > free:
                raise KdcacheError(
                    f"The cache needs {format_bytes(forecast['bytes_to_write'])} more, and the "
                    f"disk has {format_bytes(free)} free. {smaller}"
                )
        manifest, previous = plan.manifest, self.previous
        if not self._checks_accuracy(manifest):
            return
        if previous is None:
            check_accuracy(manifest, *trial.first_predictions())
        elif (
            manifest.ready
            and LOGITS in manifest.ready.arrays
            and previous.data.classes != manifest.data.classes
        ):
            cache = Cache(Reader(self.files, manifest), plan.table, self.source)
            rows, _ = statistics.first_view(cache, self.options.memory)
            check_accuracy(manifest, rows["labels"], rows["predicted"])

    def _checks_accuracy(self, manifest: Manifest) -> bool:
        return not (
            self.options.allow_low_accuracy or self.task.is_dense or manifest.head == "probe"
        )

    def _publish(self, plan: Plan, previous: Manifest | None) -> Plan:
        self.columns |= plan.table.to_columns()
        return replace(plan, manifest=publish(self.files, plan.manifest, self.columns, previous))

    def _counted(self, stream: Iterable[Rows], total: int) -> Iterator[Rows]:
        with progress("Running the teacher", total, "rows") as advance:
            for rows in stream:
                if rows.sums:
                    self.rows_computed += len(rows.positions)
                    advance(len(rows.positions))
                yield rows

    def _finish(
        self, plan: Plan, teacher: Teacher, validation: inputs.Images | None, batch_size: int
    ) -> Manifest:
        manifest, memory = plan.manifest, self.options.memory
        done = manifest.model_copy(update={"ready": manifest.planned})
        gathered: dict[str, Any] = {}
        probe = None
        is_same_head = manifest.ready and manifest.ready.arrays.get(
            LOGITS
        ) == manifest.planned.arrays.get(LOGITS)
        if manifest.head == "probe":
            probe = self._write_probe(plan, done, is_new_fit=not is_same_head)
            gathered["probe"] = probe.summary
        cache = Cache(Reader(self.files, done), plan.table, self.source)
        if LOGITS in cache.arrays and not self.task.is_dense:
            rows, softened = statistics.first_view(cache, memory)
            if manifest.ready is None and self._checks_accuracy(manifest):
                check_accuracy(manifest, rows["labels"], rows["predicted"])
            gathered["training"] = statistics.classifier_statistics(cache, rows, softened)
        elif LOGITS in cache.arrays and self.task.name == "segmentation" and manifest.data.classes:
            gathered["training"] = statistics.segmenter_statistics(cache, memory)
        if validation:
            gathered["validation"] = score_teacher(
                teacher, done, validation, probe, self.columns, batch_size
            )
        elif "validation" in manifest.statistics and is_same_head:
            gathered["validation"] = manifest.statistics["validation"]
        else:
            # The scores of an earlier head no longer hold.
            self.columns = {
                k: v for k, v in self.columns.items() if k not in (PREDICTIONS, EMBEDDINGS)
            }
        finished = replace(plan, manifest=done.model_copy(update={"statistics": gathered}))
        final = self._publish(finished, manifest).manifest
        if self.previous and not (
            self.previous.complete and self.previous.planned == final.planned
        ):
            remove_unused(self.files, final, self.previous.ready)
        return final

    def _write_probe(self, plan: Plan, done: Manifest, is_new_fit: bool) -> Probe:
        cache = Cache(Reader(self.files, done), plan.table, self.source)
        if not is_new_fit:
            probe = Probe(
                torch.from_numpy(self.columns[HEADS]), folds_of(cache), done.statistics["probe"]
            )
        else:
            probe = fit_probe(cache, self.options.memory, self.placement.device)
            self.columns[HEADS] = probe.heads.numpy()
        commits = [find_commit(self.files, done, block) for block in range(done.planned.blocks)]
        Sink(self.files, plan, self.source, commits).write(probe_rows(cache, probe, is_new_fit))
        return probe


def _emptied(items: list[Rows]) -> Iterator[Rows]:
    """Each item, letting go of it."""
    while items:
        yield items.pop(0)
