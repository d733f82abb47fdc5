"""The processes of a torchrun job. With one process, every method is trivial."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from torch import distributed

from kdcache.errors import KdcacheError, reason
from kdcache.stream.order import Share

# One rank may scan or verify for hours while the others wait. A dead rank is noticed at once.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    group: Any = None  # gloo, for control messages, so that they never wait for a GPU

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> Share:
        return Share(self.rank, self.size)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def from_lead[T](self, value: T | None) -> T:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, 0, self.group)
        assert box[0] is not None
        return box[0]

    def average(self, tensors: list[torch.Tensor]) -> None:
        """In place, over the ranks."""
        for tensor in tensors if self.size > 1 else ():
            distributed.all_reduce(tensor.div_(self.size))

    def barrier(self) -> None:
        self.gather(None)


def _leave() -> None:
    """Join gloo's threads while Python lives. One that frees a tensor later aborts the process."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
        return
    if not distributed.is_initialized():
        # Its default arguments would hold the group, and so its threads, beyond `_leave`.
        import_module("torch.distributed.nn")
        # Left open for the process's next job: a second rendezvous on one store can race.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    world = World(distributed.get_rank(), distributed.get_world_size(), group)
    try:
        yield world
        world.barrier()
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise KdcacheError(
            f"Rank {world.rank} lost contact with another rank ({reason(error)}). Run the same "
            "command again to resume."
        ) from error
