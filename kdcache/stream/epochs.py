"""Which epoch a pass is, agreed among a Dataset's copies in DataLoader workers."""

import multiprocessing
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

MAX_WORKERS = 1024
_NEXT, _CURRENT, _LOADER, _JOINED = range(4)


class EpochCounter:
    """The first worker to begin a pass takes the next epoch, and its fellows join it."""

    def __init__(self, epoch: int = 0) -> None:
        # A lock from the spawn context works in forked workers too; the reverse is refused.
        self._state = multiprocessing.get_context("spawn").Array("q", _JOINED + MAX_WORKERS)
        self._state[_NEXT] = epoch

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:  # an ordinary pickle or copy counts on its own
            return EpochCounter, (self.next,)
        return object.__new__, (EpochCounter,), vars(self)

    @property
    def next(self) -> int:
        return int(self._state[_NEXT])

    def set(self, epoch: int) -> None:
        self._state[_NEXT] = epoch

    def begin_pass(self) -> int:
        worker, state = get_worker_info(), self._state
        # A loader gives its workers consecutive seeds, so this number tells loaders apart.
        loader = hash((worker.seed - worker.id, worker.num_workers)) if worker else 0
        flag = _JOINED + (worker.id if worker else 0)
        with state.get_lock():
            if worker is None or state[flag] or state[_LOADER] != loader:
                state[_CURRENT], state[_LOADER] = state[_NEXT], loader
                state[_NEXT] += 1
                state[_JOINED:] = [0] * MAX_WORKERS
            state[flag] = 1
            return int(state[_CURRENT])
