"""The files of a run: its description, config, metrics, weights and resumable checkpoint."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kdcache.disk import is_scratch, write_atomically
from kdcache.errors import KdcacheError, import_extra
from kdcache.models.runs import RUN_FILE, RunInfo, is_run, read_run
from kdcache.models.weights import load_tensors, save_tensors

CONFIG, METRICS, CURVES = "config.json", "metrics.jsonl", "curves.svg"
CHECKPOINT, TEACHER = "checkpoint.safetensors", "teacher-predictions.safetensors"
_OUTPUTS = (CHECKPOINT, "last.safetensors", "best.safetensors", TEACHER, METRICS, CURVES, CONFIG)
# A run may resume with other values of these.
_FREE_SETTINGS = ("device", "overwrite", "tensorboard", "local_copy", "from_cache", "data", "val")


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse an --out that holds a finished run or anything else."""
    if is_run(path):
        if not overwrite and read_run(path).finished:
            raise KdcacheError(
                f"{path} already holds a finished run. Choose another --out, or pass --overwrite."
            )
    elif path.is_file() or (path.exists() and not all(is_scratch(p.name) for p in path.iterdir())):
        raise KdcacheError(f"{path} is not a kdcache run and is not empty. Choose another --out.")


def changed_settings(path: Path, config: Mapping[str, Any]) -> list[str]:
    try:
        before = json.loads((path / CONFIG).read_bytes())
    except (OSError, ValueError):
        return [f"its {CONFIG} cannot be read"]
    now = json.loads(json.dumps(config))
    return [
        f"{key} was {before.get(key)} and is now {value}"
        for key, value in now.items()
        if key not in _FREE_SETTINGS and before.get(key) != value
    ]


class RunFolder:
    """Only the lead process writes."""

    def __init__(self, path: Path, info: RunInfo, writes: bool) -> None:
        self.path, self.info, self._writes = path, info, writes
        self._board: Any = None

    def begin(self, config: Mapping[str, Any]) -> None:
        if not self._writes:
            return
        resumes = (self.path / CHECKPOINT).exists() and not config["overwrite"]
        if resumes and (changes := changed_settings(self.path, config)):
            raise KdcacheError(
                f"{self.path} holds an unfinished run with other settings: {'; '.join(changes)}. "
                "Resume it with its own settings, choose another --out, or pass --overwrite."
            )
        if config["tensorboard"]:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        if not resumes:
            (self.path / CHECKPOINT).unlink(missing_ok=True)
        self._write_info()
        board = self.path / "tensorboard"
        if board.is_symlink():
            board.unlink()
        if not resumes:
            for name in _OUTPUTS:
                (self.path / name).unlink(missing_ok=True)
            shutil.rmtree(board, ignore_errors=True)
        write_atomically(self.path / CONFIG, json.dumps(config, indent=2).encode())
        if config["tensorboard"]:
            self._board = writer(str(board))

    def load_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        return load_tensors(self.path / CHECKPOINT) if (self.path / CHECKPOINT).exists() else None

    def save(self, name: str, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
        if self._writes:
            save_tensors(self.path / name, tensors, notes)

    def save_weights(self, checkpoint: str, student: nn.Module) -> None:
        self.save(
            f"{checkpoint}.safetensors", student.state_dict(), self.info.model_dump(mode="json")
        )

    def log(self, epochs: list[dict[str, Any]]) -> None:
        if self._writes:
            lines = "".join(json.dumps(epoch) + "\n" for epoch in epochs)
            write_atomically(self.path / METRICS, lines.encode())
        if self._board:
            latest = epochs[-1] | {f"terms/{k}": v for k, v in epochs[-1]["terms"].items()}
            for key, value in latest.items():
                if isinstance(value, float):
                    self._board.add_scalar(key, value, latest["epoch"])
            self._board.flush()

    def finish(self, student: nn.Module, curves: str) -> None:
        self.info = self.info.model_copy(update={"finished": True})
        self.save_weights("last", student)
        if self._writes:
            write_atomically(self.path / CURVES, curves.encode())
            self._write_info()
            (self.path / CHECKPOINT).unlink(missing_ok=True)
        if self._board:
            self._board.close()

    def _write_info(self) -> None:
        write_atomically(self.path / RUN_FILE, self.info.model_dump_json(indent=2).encode())
