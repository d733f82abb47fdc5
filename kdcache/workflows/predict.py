"""A run's answers for samples that the user gives one by one."""

import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import torch

from kdcache.config import PredictOptions
from kdcache.disk import write_atomically
from kdcache.errors import KdcacheError, as_path, public
from kdcache.inputs.scan import scan
from kdcache.keywords import PredictKeywords
from kdcache.results import Predictions
from kdcache.specs import Location
from kdcache.stream.base import Labels
from kdcache.stream.scanned import Scanned
from kdcache.tasks.common.base import Shown
from kdcache.workflows.exported import open_student


@public
def predict(
    run: Location,
    images: Any,
    *,
    model: Any = None,
    out: Location | None = None,
    **options: Unpack[PredictKeywords],
) -> Predictions:
    """The run's prediction for each file, folder, Pillow image, array or text of `images`.

    With `out`, masks and boxes are also written there as pictures, at each image's own size.
    """
    settings = PredictOptions.parse(options)
    student = open_student(run, model, settings)
    task, info = student.task, student.info
    if out is not None and not task.labels_are_placed:
        raise KdcacheError(f"--out draws masks and boxes, and {task.name} has none. Use --json.")
    source = task.input.cut_for(task.input.given(images, student.reading()), info.preprocessing)
    samples = scan(source)
    labels = Labels.of(task.labels, samples.labels, None, (), len(info.classes))
    stems = (
        None
        if out is None
        else _free_stems(Path(as_path(out, "out")), samples.keys, settings.overwrite)
    )
    rows: list[dict[str, Any]] = []
    with torch.no_grad():
        for batch in student.stream(Scanned(source, samples, labels)).batches(0):
            ids = batch.sample_ids.tolist()
            prediction = student.predict(batch.inputs)
            shown = Shown(
                info.classes,
                settings.threshold,
                samples.sizes[ids],
                tuple(batch.inputs.shape[2:]),
                info.preprocessing,
            )
            for row, described in enumerate(task.describe(prediction, shown)):
                key = samples.keys[ids[row]]
                rows.append({task.input.name: key} | described)
                if stems:
                    pictures = task.picture(prediction, row, task.input.whole(source, key), shown)
                    rows[-1]["files"] = [
                        _save(f"{stems[ids[row]]}{end}", x) for end, x in pictures.items()
                    ]
    return {"predictions": rows}


def _free_stems(folder: Path, keys: Sequence[str], overwrite: bool) -> list[Path]:
    """Each image's own name, numbered where several have the same."""
    counts: Counter[str] = Counter()
    stems = []
    for key in keys:
        name = stem = Path(key).stem
        while counts[name.casefold()]:
            counts[stem.casefold()] += 1
            name = f"{stem}-{counts[stem.casefold()]}"
        counts[name.casefold()] += 1
        stems.append(folder / name)
    if any(Path(key).resolve().parent == folder.resolve() for key in keys if Path(key).is_file()):
        raise KdcacheError(f"{folder} holds the images themselves. Choose another --out.")
    existing = (
        {path.name.partition(".")[0] for path in folder.iterdir()} if folder.exists() else set()
    )
    if not overwrite and (taken := [x for x in stems if x.name.partition(".")[0] in existing]):
        raise KdcacheError(
            f"{folder} already has files named {taken[0].name}. Choose another --out, or pass "
            "--overwrite."
        )
    return stems


def _save(path: str, picture: Any) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG" if path.endswith(".png") else "JPEG", quality=90)
    write_atomically(Path(path), buffer.getvalue())
    return path
