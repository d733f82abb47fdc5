"""The files of a run: its description, config, metrics, weights and resumable checkpoint."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.disk import is_scratch, write_atomically
from kdcache.errors import KdcacheError, import_extra, reason
from kdcache.models.runs import RUN_FILE, RunInfo, is_run, read_run
from kdcache.models.weights import load_tensors, save_tensors
from kdcache.results import Epoch
from kdcache.store.arrays import Array
from kdcache.training.spec import RunSpec

CONFIG, METRICS, CURVES, BOARD = "config.json", "metrics.jsonl", "curves.svg", "tensorboard"
CHECKPOINT, TEACHER = "checkpoint.safetensors", "teacher-predictions.safetensors"
SEEN = "training-samples.safetensors"
NEXT = "next"  # where a run trains while the one that it replaces stays whole
_KINDS = ("", "-projection", "-int8")
_WEIGHTS = [f"{checkpoint}{kind}.safetensors" for checkpoint in ("last", "best") for kind in _KINDS]
COSTS = "costs.json"  # the size and latency that a sweep measured
_OUTPUTS = (CHECKPOINT, *_WEIGHTS, COSTS, TEACHER, SEEN, METRICS, CURVES, CONFIG, BOARD)


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse an --out that holds a finished run, or anything that is not kdcache's."""
    if is_run(path):
        if not overwrite and read_run(path).finished and not is_run(path / NEXT):
            raise KdcacheError(
                f"{path} already holds a finished run. Choose another --out, or pass --overwrite."
            )
        if (path / NEXT).exists():
            check_free(path / NEXT, overwrite=True)
    elif path.is_file() or (path.exists() and not all(is_scratch(p.name) for p in path.iterdir())):
        raise KdcacheError(f"{path} is not a kdcache run and is not empty. Choose another --out.")


def working_folder(path: Path) -> Path:
    return (
        path / NEXT if is_run(path / NEXT) or (is_run(path) and read_run(path).finished) else path
    )


def unfinished_run(path: Path) -> tuple[RunSpec, RunInfo] | None:
    """The run in `path` that has work to lose, if there is one."""
    folder = working_folder(path)
    if not (folder / CHECKPOINT).exists() or not is_run(folder):
        return None
    return read_spec(folder), read_run(folder)


def read_spec(folder: Path) -> RunSpec:
    try:
        return RunSpec.read(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise KdcacheError(
            f"{folder / CONFIG} cannot be read ({reason(error)}). Restore it from a copy, or "
            "choose another --out."
        ) from None


def read_metrics(folder: Path, count: int) -> list[Epoch]:
    try:
        lines = (folder / METRICS).read_text().splitlines() if count else []
        return [json.loads(lines[number]) for number in range(count)]
    except (OSError, ValueError, IndexError):
        raise KdcacheError(
            f"{folder / METRICS} lacks some of its {count} epochs. Restore it from a copy, or "
            "choose another --out."
        ) from None


def read_seen(folder: Path) -> tuple[Array, Array]:
    """The hashes of the samples that a run trained on, and of the labelled ones in its data."""
    if not (folder / SEEN).exists():
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    tensors, _ = load_tensors(folder / SEEN)
    return tensors["trained"].numpy(), tensors["labelled"].numpy()


def read_companion(folder: Path, checkpoint: str, kind: str) -> dict[str, Tensor]:
    """Empty if the run has none."""
    path = folder / f"{checkpoint}-{kind}.safetensors"
    return load_tensors(path)[0] if path.exists() else {}


def promote(path: Path) -> None:
    """Put a finished run in the place of the one that it replaces. This can be begun again."""
    new = path / NEXT
    if not is_run(new) or not read_run(new).finished:
        return
    _write_info(path, read_run(path).model_copy(update={"finished": False}))  # while they are mixed
    for name in _OUTPUTS:
        _remove(path / name)
        if (new / name).is_dir():
            shutil.copytree(new / name, path / name)
        elif (new / name).exists() and name != CHECKPOINT:
            write_atomically(path / name, (new / name).read_bytes())
    (new / RUN_FILE).replace(path / RUN_FILE)
    shutil.rmtree(new)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write_info(folder: Path, info: RunInfo) -> None:
    write_atomically(folder / RUN_FILE, info.model_dump_json(indent=2).encode())


class RunWriter:
    """Only the lead process writes."""

    def __init__(
        self, out: Path, folder: Path, info: RunInfo, spec: RunSpec, resumes: bool, writes: bool
    ) -> None:
        self._out, self._folder, self._info, self._writes = out, folder, info, writes
        self._resumes, self._board = resumes, None
        if not writes:
            return
        if not resumes:
            _remove(folder / CHECKPOINT)  # first, so that it never meets other settings
        _write_info(folder, info)
        for name in _OUTPUTS if not resumes else [BOARD] * (folder / BOARD).is_symlink():
            _remove(folder / name)
        write_atomically(folder / CONFIG, spec.model_dump_json(indent=2).encode())
        if spec.tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(str(folder / BOARD))

    def load_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        return load_tensors(self._folder / CHECKPOINT) if self._resumes else None

    def save(self, name: str, tensors: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        if self._writes and tensors:
            save_tensors(
                self._folder / name, {k: torch.as_tensor(v) for k, v in tensors.items()}, notes
            )

    def save_checkpoint(self, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
        self.save(CHECKPOINT, tensors, notes)

    def drop_checkpoint(self) -> None:
        if self._writes:
            _remove(self._folder / CHECKPOINT)

    def save_weights(
        self,
        checkpoint: str,
        weights: Mapping[str, Tensor],
        companions: Mapping[str, Mapping[str, Tensor]],
    ) -> None:
        self.save(f"{checkpoint}.safetensors", weights, self._info.model_dump(mode="json"))
        for kind, tensors in companions.items():
            self.save(f"{checkpoint}-{kind}.safetensors", tensors, {})

    def rewind(self, epochs: int) -> list[Epoch]:
        """The records of the first `epochs` epochs. Any later ones are dropped."""
        records = read_metrics(self._folder, epochs)
        if self._writes and records:
            lines = "".join(json.dumps(record) + "\n" for record in records)
            write_atomically(self._folder / METRICS, lines.encode())
        elif self._writes:
            _remove(self._folder / METRICS)
        return records

    def log(self, record: Epoch) -> None:
        if self._writes:
            with (self._folder / METRICS).open("a") as file:
                file.write(json.dumps(record) + "\n")
                file.flush()
                os.fsync(file.fileno())  # before the checkpoint that counts on it
        if self._board:
            for key, value in {
                **record,
                **{f"terms/{k}": v for k, v in record["terms"].items()},
            }.items():
                if isinstance(value, float):
                    self._board.add_scalar(key, value, record["epoch"])
            self._board.flush()

    def finish(self, curves: str) -> None:
        if self._board:
            self._board.close()
        if self._writes:
            write_atomically(self._folder / CURVES, curves.encode())
            _write_info(self._folder, self._info.model_copy(update={"finished": True}))
            self.drop_checkpoint()
            promote(self._out)
