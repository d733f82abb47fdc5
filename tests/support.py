"""What the tests share."""

import multiprocessing
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import kdcache
from tests import zoo

ZOO = str(Path(zoo.__file__))
TEACHER, STUDENT = f"{ZOO}:teacher", f"{ZOO}:student"
CLASSES = ("a_red", "b_green", "c_blue")
STRIPES = ("across", "down", "slanted")
KNOWN = {"image_size": 16, "normalize": "none"}


def make_images(folder, count=90, seed=0, size=(20, 24), labelled=True):
    rng = np.random.default_rng(seed)
    for number in range(count):
        path = folder / (CLASSES[number % 3] if labelled else "") / f"{seed}-{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(zoo.colour_image(rng, number % 3, size)).save(path)
    return folder


def make_photos(folder, count=6, suffix=".jpg", size=(200, 240), seed=0, mode="RGB"):
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    for number in range(count):
        noise = rng.integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(noise).convert(mode).save(folder / f"{seed}-{number}{suffix}")
    return folder


def make_stripes(folder, count=120, seed=0, labelled=True):
    """Faint stripes at three angles, in any colour, under noise: no colour or mean tells the class,
    so an untrained model scores at chance."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:16, :16]
    for number in range(count):
        name = STRIPES[number % 3]
        along = {"across": y, "down": x, "slanted": (x + y) * 0.7}[name]
        wave = np.sin(along * rng.uniform(1.2, 1.8) + rng.uniform(0, 7))[..., None]
        pixels = (
            rng.uniform(70, 190, 3) + wave * rng.uniform(5, 40) + rng.normal(0, 20, (16, 16, 3))
        )
        path = folder / (name if labelled else "") / f"{seed}-{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return folder


def make_folders(root, channels, each=12, seed=0):
    """Class folders by name, whose images are bright in the given channel."""
    rng = np.random.default_rng(seed)
    for name, channel in channels.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            Image.fromarray(zoo.colour_image(rng, channel)).save(
                root / name / f"{seed}-{number}.png"
            )
    return root


def everything(cache, **options):
    """The first view of every sample, as one batch."""
    return next(iter(kdcache.CachedDataset(cache, 4096, shuffle=False, **options)))


@contextmanager
def interrupted(folder, epochs):
    """Ctrl-C for the run in `folder`, once it has finished so many epochs."""

    def interrupt(*_):
        metrics = Path(folder, "metrics.jsonl")
        if metrics.exists() and len(metrics.read_text().splitlines()) >= epochs:
            hook.remove()
            signal.raise_signal(signal.SIGINT)

    hook = register_optimizer_step_post_hook(interrupt)
    with hook, pytest.raises(kdcache.KdcacheError, match="Stopped by a signal"):
        yield


def build(data, out, teacher=TEACHER, **options):
    return kdcache.build_cache(teacher, data, out, **(KNOWN | {"device": "cpu"} | options))


def rows_of(cache, **options):
    """Every row that is served, by file and view: its image, logits and features."""
    dataset = kdcache.CachedDataset(cache, batch_size=50, **options)
    rows = {}
    for view in range(dataset.views):
        for batch in dataset:
            tensors = [batch.images, batch.logits, *batch.features.values()]
            for row, sample in enumerate(batch.sample_ids.tolist()):
                assert (dataset.keys[sample], view) not in rows
                rows[dataset.keys[sample], view] = [t[row] for t in tensors if t is not None]
    return rows


def assert_same_rows(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    for key, tensors in first.items():
        for ours, theirs in zip(tensors, second[key], strict=True):
            assert (ours - theirs).abs().max() <= tolerance, key


def assert_matches_teacher(cache, teacher=None, **options):
    """Returns the number of rows compared."""
    teacher = (teacher or zoo.teacher()).eval()
    rows = list(rows_of(cache, **options).values())
    with torch.no_grad():
        live = teacher(torch.stack([row[0] for row in rows]))
    torch.testing.assert_close(torch.stack([row[1] for row in rows]), live, rtol=1e-3, atol=1e-3)
    return len(rows)


def files_of(folder):
    return {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}


def start_process(function, *arguments):
    """A real process that starts fast, because its server has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    preloaded = ["tests.support", "kdcache.workflows.build", "kdcache.workflows.distill", "zarr"]
    context.set_forkserver_preload(preloaded)
    process = context.Process(target=function, args=arguments)
    process.start()
    return process
