"""What people would otherwise use, run as they would run it."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from benchmarks.race import rates
from benchmarks.workloads import RATE, TEMPERATURE, Workload, written_out_loss
from torch.utils.data import DataLoader, Dataset, RandomSampler, StackDataset, Subset
from torchvision import datasets, transforms

WORKERS = (0, 2)  # the peers get both, since the better one depends on the machine


def stock_dataset(work: Workload) -> Dataset[Any]:
    finish = [transforms.ToTensor(), transforms.Normalize(0.45, 0.25)]
    if work.data.startswith("mnist:"):
        shifts = transforms.Compose([transforms.RandomCrop(28, padding=2), *finish])
        return datasets.MNIST(work.data.removeprefix("mnist:"), transform=shifts)
    side = work.shape[1]
    crop = (
        transforms.RandomResizedCrop(side) if side > 32 else transforms.RandomCrop(side, padding=4)
    )
    return datasets.ImageFolder(
        work.data, transforms.Compose([crop, transforms.RandomHorizontalFlip(), *finish])
    )


def _loading(work: Workload, workers: int) -> dict[str, Any]:
    return {
        "batch_size": work.batch_size,
        "num_workers": workers,
        "persistent_workers": workers > 0,
    }


def stock_loader(work: Workload, workers: int) -> Iterator[float]:
    loader = DataLoader(stock_dataset(work), shuffle=True, **_loading(work, workers))
    next(iter(loader))
    return rates(lambda: sum(len(images) for images, _ in islice(loader, 40)), 1)


def plain_loop(work: Workload, workers: int) -> Iterator[float]:
    """Targets in memory, with a stock DataLoader and transforms."""
    data, student = stock_dataset(work), work.model(work.student)
    targets, optimizer = (
        torch.randn(len(data), work.classes),
        torch.optim.AdamW(student.parameters(), RATE),
    )
    loader = DataLoader(StackDataset(data, targets), shuffle=True, **_loading(work, workers))

    def epoch(steps: int | None = None) -> int:
        for (images, labels), teacher in islice(loader, steps):
            written_out_loss(student(images), teacher, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return len(data)

    epoch(1)
    return rates(epoch)


def _torchdistill_epoch(
    work: Workload,
    data: Any,
    workers: int,
    cache: Path | None,
    teacher: Any = None,
    layer: str | None = None,
) -> Callable[[], int]:
    from torchdistill.core.distillation import get_distillation_box

    logging.disable(logging.INFO)
    logits = {
        f"{who}_module_{key}": value
        for who in ("student", "teacher")
        for key, value in (("path", "."), ("io", "output"))
    }
    kd = {"key": "KDLoss", "kwargs": logits | {"temperature": TEMPERATURE, "alpha": 0.5}}
    model = {"forward_proc": "forward_batch_only"}
    config = {
        "num_epochs": 1,
        "train_data_loader": {
            "dataset_id": "train",
            "sampler": {"class_or_func": RandomSampler},
            "kwargs": _loading(work, workers),
            "cache_output": cache and str(cache),
        },
        "teacher": model
        | {"requires_grad": False, "forward_hook": {"output": [layer] * bool(layer)}},
        "student": model,
        "optimizer": {"key": "AdamW", "kwargs": {"lr": RATE}},
        "criterion": {
            "key": "WeightedSumLoss",
            "kwargs": {"sub_terms": {"kd": {"criterion": kd, "weight": 1}}},
        },
    }
    models = teacher or work.model(work.teacher), work.model(work.student)
    box = get_distillation_box(
        *models, {"train": data}, config, torch.device("cpu"), None, False, 1
    )

    def epoch() -> int:
        box.pre_epoch_process(epoch=0)
        for images, labels, extras in box.train_data_loader:
            box.post_forward_process(loss=box.forward_process(images, labels, extras))
        return len(data)

    return epoch


def torchdistill_live(work: Workload, workers: int, images: int) -> Iterator[float]:
    return rates(
        _torchdistill_epoch(work, Subset(stock_dataset(work), range(images)), workers, None)
    )


def torchdistill_fill(
    work: Workload, workers: int, images: int, layer: str | None
) -> Iterator[float]:
    """It fills its cache during the student's first epoch, and has no other way to."""
    while True:
        with tempfile.TemporaryDirectory() as cache:
            data = Subset(stock_dataset(work), range(images))
            yield next(
                rates(_torchdistill_epoch(work, data, workers, Path(cache), layer=layer), 1e-3)
            )


def torchdistill_cached(work: Workload, workers: int) -> Iterator[float]:
    # The student's architecture fills the cache quickly, and the files are the same size.
    cache, stand_in = work.home / "torchdistill", work.model(work.student)
    is_filled = cache.exists()
    epoch = _torchdistill_epoch(work, stock_dataset(work), workers, cache, stand_in)
    if not is_filled:
        epoch()
    return rates(epoch)


def file_a_sample(folder: Path, count: int = 2000) -> Iterator[float]:
    folder.mkdir(exist_ok=True)
    for number in range(count):
        torch.save(torch.randn(1000).half(), folder / f"{number}.pt")

    def batch() -> int:
        return len(
            torch.stack(
                [
                    torch.load(folder / f"{i}.pt")
                    for i in np.random.default_rng().integers(count, size=256)
                ]
            ).float()
        )

    return rates(batch)


def zarr_row_by_row(cache: Path, folder: Path, name: str) -> Iterator[float]:
    """The same maps in fp16, with one row to a chunk, which suits this access best."""
    import zarr

    import kdcache

    maps = next(iter(kdcache.CachedDataset(cache, 128, images=False))).features[name].half().numpy()
    array = zarr.create_array(folder, data=maps, chunks=(1, *maps.shape[1:]), overwrite=True)

    def batch() -> int:
        return len(
            torch.stack(
                [
                    torch.from_numpy(array[i])
                    for i in np.random.default_rng().integers(len(maps), size=32)
                ]
            ).float()
        )

    return rates(batch)


def rkd_steps(explicit: bool) -> Iterator[float]:
    """Forward and backward, batch 256, 2,048 dimensions; `explicit` makes B x B x D tensors."""
    from kdcache import losses

    def relations(x: torch.Tensor) -> list[torch.Tensor]:
        directions, distances = F.normalize(x[None] - x[:, None], dim=2), torch.pdist(x)
        return [distances / distances.mean(), directions @ directions.transpose(1, 2)]

    def step() -> int:
        if explicit:
            distance, angle = map(F.smooth_l1_loss, relations(student), relations(teacher))
            (distance + 2 * angle).backward()
        else:
            losses.rkd(student, teacher).backward()
        return 1

    student, teacher = torch.randn(256, 2048, requires_grad=True), torch.randn(256, 2048)
    return rates(step, 1)
