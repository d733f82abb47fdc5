import shutil

import numpy as np
import pytest
import torch
import zarr

import kdcache
from kdcache import KdcacheError
from kdcache.stream.cache import Cache
from tests.support import ZOO, build, files_of, make_folders, make_images, rows_of
from tests.zoo import Channels


def test_validation_images_that_were_trained_on_are_left_out_and_counted(tmp_path):
    data = tmp_path / "data"
    make_images(data / "train", 45)
    make_images(data / "val", 12, seed=1)
    for path in sorted(data.glob("train/a_red/*"))[:5]:
        shutil.copy(path, data / "val/c_blue" / f"copy-{path.name}")  # and wrongly labelled
    scored = build(data, tmp_path / "cache", Channels(), views=1)["teacher"]["validation"]
    assert (scored["samples"], scored["left_out"], scored["top1"]) == (12, 5, 100)
    options = {"epochs": 8, "lr": 0.02, "batch_size": 8}
    for run in (
        kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "distilled", **options),
        kdcache.train("convnet-4", data, tmp_path / "trained", **options),
    ):
        result = kdcache.evaluate(run["run"], data)
        assert (result["samples"], result["left_out"], result["top1"], run["top1"]) == (
            12,
            5,
            100,
            100,
        )
        assert kdcache.evaluate(run["run"], data / "train")["samples"] == 45


def test_no_head_that_saw_a_mix_partners_label_gives_that_rows_logits(tmp_path, monkeypatch):
    """One image's label changes, with its fold and the choice of strength and scale held still."""
    from kdcache.build import probe

    images = sorted(make_images(tmp_path / "images", 60, labelled=False).iterdir())
    monkeypatch.setattr(probe, "folds_of", lambda cache: np.arange(60) % 5)
    monkeypatch.setattr(probe, "STRENGTHS", (0.01,))
    found = []
    for first in "rg":
        labels = [first, *("rgb"[number % 3] for number in range(1, 60))]
        (tmp_path / "list.csv").write_text(
            "".join(f"{a},{b}\n" for a, b in zip(images, labels, strict=True))
        )
        build(
            tmp_path / "list.csv",
            tmp_path / "cache",
            f"{ZOO}:backbone",
            head="probe",
            augment="mixup",
            views=12,
        )
        dataset = kdcache.CachedDataset(tmp_path / "cache", 60, shuffle=False)
        found.append([next(iter(dataset)) for _ in range(12)])
    shows = torch.cat([(b.sample_ids == 0) | (b.mix_ids == 0) for b in found[0]])
    assert shows.sum() > 12
    before, after = (torch.nn.functional.normalize(torch.cat([b.logits for b in x])) for x in found)
    changes = (before - after).norm(dim=1)
    assert (
        changes[shows].max() < 0.03 * 1 and changes[~shows].median() > 2 * changes[shows].median()
    )


def test_a_removed_images_pixels_leave_the_cache_and_can_return(images, tmp_path):
    cache, path = tmp_path / "cache", images / "a_red/0-000.png"
    build(images, cache, views=1, embed_images=True)
    before, slot = rows_of(cache), Cache.open(cache).table.slots[0]
    assert zarr.open_array(cache / "pixels.raw.values")[0, slot].any()
    away = path.rename(tmp_path / path.name)
    assert build(images, cache)["rows_computed"] == 0
    assert not zarr.open_array(cache / "pixels.raw.values")[0, slot].any()
    away.rename(path)
    assert build(images, cache)["rows_computed"] == 0
    assert all(torch.equal(row[0], before[key][0]) for key, row in rows_of(cache).items())


def test_superseded_files_are_removed_and_the_users_own_stay(images, tmp_path):
    cache = tmp_path / "cache"
    build(images, cache, head="probe", views=1)
    (cache / "notes.txt").write_text("mine")
    count = len(files_of(cache))
    for path in sorted(images.glob("a_red/*"))[:3]:
        path.rename(images / "b_green" / path.name)
        build(images, cache)
        assert len(list(cache.glob("logits*"))) == 2  # a reader may still have the last fit open
    build(images, cache)
    assert len(files_of(cache)) == count and (cache / "notes.txt").exists()
    assert (cache / "commits/0.json").read_text().count("logits") == 1


def test_a_probe_is_not_ruled_by_the_large_classes(tmp_path):
    rng = np.random.default_rng(0)
    centres = np.array([[90, 128, 128], [166, 128, 128], [128, 110, 128], [128, 146, 128]])

    def data(counts):
        labels = np.repeat(range(4), counts)
        colours = (centres[labels] + rng.normal(0, 9, (len(labels), 3))).astype(np.uint8)
        return [
            (np.tile(colour, (4, 4, 1)), int(label))
            for colour, label in zip(colours, labels, strict=True)
        ]

    options = {"head": "probe", "augment": "none", "val": data([50] * 4)}
    built = build(data([60, 60, 3, 3]), tmp_path / "cache", Channels(), **options)
    assert built["teacher"]["validation"]["top1"] > 80


def test_a_copied_project_reads_its_own_files(tmp_path):
    first = tmp_path / "first"
    make_folders(first / "train", {"a": 0, "b": 1, "c": 2})
    make_folders(first / "held", {"a": 0, "b": 1, "c": 2}, 2, seed=1)
    build(first / "train", first / "cache", Channels(), views=1, val=first / "held")
    copy = shutil.copytree(first, tmp_path / "copy")
    (copy / "held/a").rename(copy / "held/stranger")
    with pytest.raises(KdcacheError, match=r"copy.held has classes that the model lacks"):
        kdcache.distill(copy / "cache", "convnet-2", copy / "run", epochs=1)
    (copy / "train/a/0-0.png").unlink()
    with pytest.raises(KdcacheError, match=r"copy.train.a.0-0\.png"):
        rows_of(copy / "cache")
