"""The PyTorch Dataset over a cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from kdcache.config import DistillOptions
from kdcache.errors import KdcacheError, public
from kdcache.inputs.batch import Batch
from kdcache.models.placement import choose_device
from kdcache.specs import Location
from kdcache.store.manifest import LOGITS
from kdcache.stream.cache import Cache
from kdcache.stream.epochs import EpochCounter
from kdcache.stream.order import Share, batch_edges
from kdcache.stream.replay import ReplayStream


class CachedDataset(IterableDataset[Batch]):
    """Whole batches of views with the teacher's outputs for them.

    Iterate over it, or give it to `DataLoader(dataset, batch_size=None)`. Each pass is the next
    epoch, and epoch `e` serves view `e % views` of every image once.

    Args:
        cache: A folder or a URL.
        data: Where the images are, if they have moved or came from code.
        features: The `LAYER[:FORM]` arrays to read. Default: all.
        logits, images: Whether to read the logits, and to render the images.
        image_size, mean, std: The student's own preprocessing. Default: the teacher's.
        temperature: Where the tail of `topK` logits has exactly its true mass.
        device: Where to render and decode. Use a GPU only without DataLoader workers.
        memory: The budget of each process, in bytes or such as "8GB".
        local_copy: The disk for a copy of a remote cache.
        rank, world_size: Default: those of torch.distributed, when it is set up.
    """

    @public
    def __init__(
        self,
        cache: Location,
        batch_size: int = 128,
        *,
        data: Any = None,
        shuffle: bool = True,
        seed: int = 0,
        features: Sequence[str] | None = None,
        logits: bool = True,
        images: bool = True,
        image_size: int | tuple[int, int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        temperature: float = 1.0,
        device: str | torch.device = "cpu",
        channels_last: bool = False,
        memory: int | str | None = None,
        local_copy: int | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        given = {"batch_size": batch_size, "seed": seed, "memory": memory}
        options = DistillOptions.parse(
            given | {"temperature": temperature, "local_copy": local_copy}
        )
        self.cache = opened = Cache.open(cache, data, options.local_copy)
        wanted = [features] if isinstance(features, str) else features
        names = list(opened.features) if wanted is None else list(map(opened.feature_name, wanted))
        own = {"image_size": image_size, "mean": mean, "std": std}
        self.preprocessing = opened.input.customised(opened.spec.preprocessing, own)
        self._stream = ReplayStream.of(
            opened,
            [LOGITS, *names] if logits and LOGITS in opened.arrays else names,
            batch_size,
            seed if shuffle else None,
            with_inputs=images,
            preprocessing=self.preprocessing,
            temperature=temperature,
            device=choose_device(str(device)),
            memory=options.memory,
        ).laid_out(torch.channels_last if channels_last else torch.contiguous_format)
        self.classes = list(opened.spec.classes)
        self.views = opened.views
        self.keys = opened.table.keys  # the file or index of each sample id
        self._epochs = EpochCounter()
        self._given_ranks = (rank, world_size)
        self._seen_ranks = (0, 1)

    def __getstate__(self) -> dict[str, Any]:
        self._ranks()  # a spawned worker has no process group to ask
        return vars(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self._epochs.set(epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets in the next pass."""
        stream = self._stream
        edges = batch_edges(
            stream.rows(self._epochs.next), stream.batch_size, Share(*self._ranks())
        )
        return len(edges) - 1

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker is None:
            return self._stream.batches(self._epochs.begin_pass(), Share(*self._ranks()))
        share = Share(*self._ranks(), worker.id, worker.num_workers)
        batches = self._stream.batches(self._epochs.begin_pass(), share)
        return (batch.apply(_own_memory) for batch in batches)

    def _ranks(self) -> tuple[int, int]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._seen_ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size())
        rank, ranks = (
            seen if given is None else given
            for given, seen in zip(self._given_ranks, self._seen_ranks, strict=True)
        )
        if not 0 <= rank < ranks:
            raise KdcacheError(f"rank must be from 0 to world_size - 1, not {rank} of {ranks}.")
        return rank, ranks


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    # Sending a slice would move its whole slab to shared memory while other slices are in use.
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()
