"""The teacher's validation score, recorded so that no later command needs the teacher."""

from typing import Any

import numpy as np
import torch

from kdcache.build.probe import Probe
from kdcache.build.teacher import Teacher
from kdcache.inputs.image.sources.opening import CODE_KINDS
from kdcache.store.arrays import Array
from kdcache.store.files import digest
from kdcache.store.manifest import LOGITS, Manifest
from kdcache.stream.batch import Batch
from kdcache.tasks import TASKS
from kdcache.tasks.classification import joined
from kdcache.training.validation import Validation
from kdcache.training.world import World
from kdcache.workflows.inputs import Images

PREDICTIONS, EMBEDDINGS = "validation", "validation-embeddings"


def score_teacher(
    teacher: Teacher,
    manifest: Manifest,
    images: Images,
    probe: Probe | None,
    columns: dict[str, Array],
    batch_size: int,
) -> dict[str, Any]:
    """Updates `columns`. The teacher runs only if the images are not those already scored."""
    task, samples, classes = teacher.task, images.samples, manifest.classes
    stream = images.stream(
        manifest.preprocessing,
        0,
        batch_size=batch_size,
        device=teacher.placement.device,
        layout=teacher.layout,
    )
    before = manifest.statistics.get("validation") or {}
    record = {
        "location": None if images.source.kind in CODE_KINDS else str(images.source),
        "samples": len(samples),
        "images": digest(np.sort(samples.hashes).tobytes()),
        "listing": digest(samples.hashes.tobytes() + stream.labels.tobytes()),
    }
    is_known = before.get("listing") == record["listing"]
    if is_known and probe is None:
        return before | record
    validation = Validation(task, stream, classes, teacher.placement, World())
    module = teacher.model.module
    if probe is not None:
        if not is_known or EMBEDDINGS not in columns:
            name = f"{manifest.embedding}:pooled"
            found = validation.observe(
                module, lambda x: teacher.run(x, [name])[name], lambda x, _: x.cpu()
            )
            columns[EMBEDDINGS] = torch.cat(found).numpy()
        embeddings = torch.from_numpy(columns[EMBEDDINGS])
        batch = Batch(embeddings, torch.from_numpy(stream.labels), torch.arange(len(samples)))
        prediction = embeddings if task.name == "embedding" else probe.logits(embeddings)
        observations = [task.observe(prediction, batch)]
    elif task is TASKS["classification"]:
        observations = validation.observe(module, lambda x: teacher.run(x, [LOGITS])[LOGITS])
    else:
        has_logits = manifest.embedding == "penultimate"
        observations = validation.observe(
            module, task.predictor(module, teacher.layers, has_logits)
        )
    if task is TASKS["classification"]:
        columns[PREDICTIONS] = np.stack([samples.hashes, joined(observations)["predicted"]])
    scores = task.score(observations, classes)
    return record | {key: value for key, value in scores.items() if isinstance(value, float)}
