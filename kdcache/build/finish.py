"""The end of a build, on the lead process: any fitted head, the last check, and the statistics."""

from typing import Any

from kdcache.build import audit
from kdcache.build.execute import teacher_batch_size
from kdcache.build.heads import write_fitted_logits
from kdcache.build.panel import Panel
from kdcache.build.plan import Plan
from kdcache.build.request import Request
from kdcache.build.scoring import SCORED_COLUMNS, score_teacher
from kdcache.store.manifest import LOGITS, Manifest
from kdcache.store.reader import Reader
from kdcache.store.writer import publish, remove_unused
from kdcache.stream.cache import Cache
from kdcache.stream.moments import measure_all
from kdcache.stream.scanned import Scanned


def finish(request: Request, panel: Panel, plan: Plan, validation: Scanned | None) -> Manifest:
    files, manifest, memory = request.files, plan.manifest, request.options.memory
    done = manifest.model_copy(update={"ready": manifest.planned})
    columns = {k: v for k, v in request.columns.items() if k != "values"} | plan.table.to_columns()
    logits = manifest.planned.arrays.get(LOGITS)
    is_same_head = manifest.ready is not None and manifest.ready.arrays.get(LOGITS) == logits

    def opened() -> Cache:
        return Cache(Reader(files, done), plan.table, request.source)

    statistics: dict[str, Any] = {}
    head = None
    if manifest.spec.has_fitted_head:
        head = write_fitted_logits(request, panel, plan, opened(), is_new=not is_same_head)
        columns |= head.columns
        statistics["probe"] = head.summary
    cache = opened()
    audit.check_cache(cache, panel, memory)
    if logits:
        batches = audit.first_view(cache, panel.task, memory)
        statistics["training"] = panel.task.statistics(batches, manifest.spec.classes)
    statistics["moments"] = measure_all(cache, memory)
    before = manifest.statistics.get("validation")
    if validation:
        batch_size = teacher_batch_size(request, panel, plan)
        scores, kept = score_teacher(
            panel, validation, head, before, is_same_head, columns, batch_size
        )
        statistics["validation"] = scores
        columns |= kept
    elif before and is_same_head:  # its digest still says which data it holds for
        statistics["validation"] = before
    else:
        columns = {name: values for name, values in columns.items() if name not in SCORED_COLUMNS}
    final = publish(files, done.model_copy(update={"statistics": statistics}), columns, manifest)
    if request.previous:
        remove_unused(files, final, request.previous.ready)
    return final
