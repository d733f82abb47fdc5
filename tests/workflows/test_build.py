import errno
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from PIL import Image

import kdcache
from kdcache import KdcacheError
from tests import victims, zoo
from tests.support import (
    CLASSES,
    STUDENT,
    assert_matches_teacher,
    assert_same_rows,
    build,
    files_of,
    make_images,
    rows_of,
    start_process,
)

OPTIONS = {"views": 3, "feature": "body", "augment": "strong"}


@pytest.fixture(scope="module")
def unbroken(shared, tmp_path_factory):
    """The rows of a build that nothing interrupts, and how often it syncs."""
    out, syncs = tmp_path_factory.mktemp("unbroken") / "cache", []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", syncs.append)
        build(shared / "images", out, **OPTIONS)
    return rows_of(out), len(syncs)


@pytest.mark.parametrize("seed", range(20))
def test_a_killed_build_resumes_to_the_same_rows(shared, unbroken, tmp_path, seed):
    rows, syncs = unbroken
    point = 1 + int((seed + np.random.default_rng(seed).random()) * syncs / 20)
    process = start_process(
        victims.build_killed_at_sync, shared / "images", tmp_path / "cache", OPTIONS, point
    )
    process.join()
    assert process.exitcode == -signal.SIGKILL
    committed = sum(
        path.read_text().count('"logits') for path in tmp_path.glob("cache/commits/*.json")
    )
    resumed = build(shared / "images", tmp_path / "cache", **OPTIONS)
    assert resumed["rows_computed"] == sum([64, 64, 64, 26, 26, 26][committed:])
    assert kdcache.verify(tmp_path / "cache")["ok"]
    assert_same_rows(rows_of(tmp_path / "cache"), rows)


@pytest.mark.parametrize(
    "fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
def test_a_full_disk_or_ctrl_c_loses_one_shard(shared, unbroken, tmp_path, fault):
    def sync(descriptor):
        if (tmp_path / "cache/logits.fp16.values/c.2.0.0.partial").exists():
            raise fault

    with pytest.MonkeyPatch.context() as patch, pytest.raises((KdcacheError, KeyboardInterrupt)):
        patch.setattr(os, "fsync", sync)
        build(shared / "images", tmp_path / "cache", **OPTIONS)
    assert kdcache.inspect(tmp_path / "cache")["complete"] is False
    with pytest.raises(KdcacheError, match="build-cache command again"):
        kdcache.distill(tmp_path / "cache", STUDENT, tmp_path / "run")
    assert build(shared / "images", tmp_path / "cache", **OPTIONS)["rows_computed"] == 270 - 128
    assert_same_rows(rows_of(tmp_path / "cache"), unbroken[0])


def test_readers_carry_on_and_a_second_builder_is_refused_while_it_grows(images, tmp_path):
    cache, flag = tmp_path / "cache", tmp_path / "flag"
    build(images, cache, views=1)
    before, early_reader = rows_of(cache), kdcache.CachedDataset(cache)
    make_images(images, 9, seed=1)
    process = start_process(
        victims.build_waiting_at_first_commit, images, cache, {"views": 2}, flag
    )
    try:
        while process.is_alive() and not flag.exists():
            time.sleep(0.05)
        with pytest.raises(KdcacheError, match="Another kdcache process"):
            build(images, cache)
        assert_same_rows(rows_of(cache), before)
    finally:
        process.kill()
        process.join()
    assert build(images, cache)["views"] == 2
    assert sum(map(len, early_reader)) == 90
    assert assert_matches_teacher(cache) == 198


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teacher": zoo.ColourNet()}, "weights: [0-9a-f]+ in the cache, [0-9a-f]+ now"),
        ({"image_size": 20}, r"\(16, 16\) in the cache, \(20, 20\) now"),
        ({"normalize": "imagenet"}, "0.485"),
        ({"augment": "shift"}, "crop in the cache, shift now"),
        ({"logits": "int8"}, "fp16.*int8"),
        ({"seed": 1}, "0 in the cache, 1 now"),
    ],
)
def test_other_settings_are_refused_with_both_values(shared, tmp_path, change, message):
    cache = shutil.copytree(shared / "cache", tmp_path / "cache")
    before = files_of(cache)
    with pytest.raises(KdcacheError, match=message):
        build(shared / "images", cache, **change)
    assert files_of(cache) == before


def test_other_code_or_other_data_is_refused(shared, tmp_path):
    cache, teacher = shutil.copytree(shared / "cache", tmp_path / "cache"), zoo.teacher()
    teacher.gain = 2.0
    with pytest.raises(KdcacheError, match="teacher's code"):
        build(shared / "images", cache, teacher)
    with pytest.raises(KdcacheError, match="differs from the cache"):
        kdcache.verify(cache, teacher)
    with pytest.raises(KdcacheError, match="no image in common"):
        build(make_images(tmp_path / "other", 9, seed=5), cache)


def test_growth_computes_only_what_is_new(images, tmp_path):
    cache = tmp_path / "cache"
    assert build(images, cache, views=2, augment="strong")["rows_computed"] == 180
    first = rows_of(cache, features=[])
    assert build(images, cache, views=2)["rows_computed"] == 0
    assert build(images, cache, views=3)["rows_computed"] == 90
    assert build(images, cache, feature="body:attention")["rows_computed"] == 270
    make_images(images, 30, seed=1)
    grown = build(images, cache)
    assert (grown["rows_computed"], grown["samples"], grown["views"]) == (90, 120, 3)
    assert assert_matches_teacher(cache) == 360
    assert_same_rows(
        {k: v for k, v in rows_of(cache, features=[]).items() if k in first}, first, 1e-5
    )
    order = next(iter(kdcache.CachedDataset(cache))).sample_ids
    assert 8 <= (order[:60] >= 90).sum() <= 22  # late samples are spread through the epoch
    on_disk = sum(map(len, files_of(cache).values()))
    assert grown["bytes"] == pytest.approx(on_disk, rel=0.03)


def test_removed_images_take_their_mixes_along_and_can_return(images, tmp_path):
    cache = tmp_path / "cache"
    build(images, cache, views=2, augment="strong")
    whole = rows_of(cache)
    (images / "a_red").rename(tmp_path / "away")
    assert build(images, cache)["rows_computed"] == 0
    assert 60 < assert_matches_teacher(cache) < 120
    for batch in kdcache.CachedDataset(cache):
        assert 0 not in batch.labels and 0 not in batch.mix_labels
    (tmp_path / "away").rename(images / "a_red")
    assert build(images, cache)["rows_computed"] == 0
    assert_same_rows(rows_of(cache), whole)
    # Images that miss a view come back as new ones, never with rows of zeros.
    (images / "a_red").rename(tmp_path / "away")
    assert build(images, cache, views=3)["rows_computed"] == 60
    (tmp_path / "away").rename(images / "a_red")
    assert build(images, cache)["rows_computed"] == 90
    assert assert_matches_teacher(cache) > 210


@pytest.mark.parametrize("change", ["edit", "remove"])
def test_a_changed_image_is_named(images, tmp_path, change):
    build(images, tmp_path / "cache", views=1)
    path = images / "b_green" / "0-004.png"
    path.unlink() if change == "remove" else Image.open(path).rotate(180).save(path)
    for attempt in (rows_of, kdcache.verify):
        with pytest.raises(KdcacheError, match=r"0-004\.png"):
            attempt(tmp_path / "cache")
    assert build(images, tmp_path / "cache")["rows_computed"] == (change == "edit")
    assert assert_matches_teacher(tmp_path / "cache") == 89 + (change == "edit")


def test_moved_data_works(tmp_path):
    build(make_images(tmp_path / "project/images", 9), tmp_path / "project/cache", views=1)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert assert_matches_teacher(moved / "cache") == 9
    (moved / "images").rename(tmp_path / "elsewhere")
    with pytest.raises(KdcacheError, match="--data"):
        rows_of(moved / "cache")
    assert assert_matches_teacher(moved / "cache", data=tmp_path / "elsewhere") == 9


def test_corrected_labels_need_no_teacher_pass(images, tmp_path):
    wrong = (images / "a_red/0-000.png").rename(images / "c_blue/0-000.png")
    assert build(images, tmp_path / "cache", views=1)["teacher"]["training"]["top1"] < 100
    wrong.rename(images / "a_red/0-000.png")
    fixed = build(images, tmp_path / "cache")
    assert (fixed["rows_computed"], fixed["teacher"]["training"]["top1"]) == (0, 100)

    listing = tmp_path / "list.csv"
    listing.write_text(
        "".join(f"images/{CLASSES[i % 3]}/0-00{i}.png,{CLASSES[i % 3]}\n" for i in range(9))
    )
    build(listing, tmp_path / "listed", views=1)
    listing.write_text(listing.read_text().replace("000.png,a_red", "000.png,c_blue"))
    with pytest.raises(KdcacheError, match="was a_red and is now c_blue"):
        rows_of(tmp_path / "listed")
    assert build(listing, tmp_path / "listed")["rows_computed"] == 0
    batch = next(iter(kdcache.CachedDataset(tmp_path / "listed")))
    assert batch.labels[batch.sample_ids == 0] == 2


@pytest.mark.parametrize(
    ("order", "message"), [((1, 2, 0), "near chance"), ((1, 0, 2), "near chance|takes")]
)
def test_a_teacher_with_another_class_order_is_stopped(images, tmp_path, order, message):
    teacher = zoo.ColourNet(order=order)
    with pytest.raises(KdcacheError, match=f"({message}).*--allow-low-accuracy"):
        build(images, tmp_path / "cache", teacher)
    assert not (tmp_path / "cache").exists()
    (tmp_path / "names.txt").write_text("\n".join(CLASSES[i] for i in order))
    named = build(
        images, tmp_path / "cache", teacher, views=1, teacher_classes=tmp_path / "names.txt"
    )
    assert named["teacher"]["training"]["top1"] == 100
    assert build(images, tmp_path / "anyway", teacher, views=1, allow_low_accuracy=True)["complete"]


def test_labels_that_do_not_match_are_never_used_as_numbers(images, tmp_path):
    teacher = zoo.ColourNet(5)
    with pytest.raises(KdcacheError, match="--head probe"):
        build(images, tmp_path / "cache", teacher)
    assert (
        build(images, tmp_path / "cache", teacher, views=1, ignore_labels=True)["data"]["labelled"]
        == 0
    )
    (tmp_path / "names.txt").write_text("A Red\nb-green\nc_blue\nx\ny")
    build(
        images,
        tmp_path / "subset",
        teacher,
        views=1,
        head="subset",
        teacher_classes=tmp_path / "names.txt",
    )
    batch = next(iter(kdcache.CachedDataset(tmp_path / "subset")))
    torch.testing.assert_close(batch.logits, teacher.eval()(batch.images)[:, :3], atol=0.02, rtol=0)
    assert build(images, tmp_path / "subset", teacher, views=2)["rows_computed"] == 90


@pytest.mark.parametrize(
    ("gain", "message"), [(float("nan"), r"non-finite.*\.png"), (1e5, "--logits fp32")]
)
def test_values_that_cannot_be_stored_are_refused(images, tmp_path, gain, message):
    with pytest.raises(KdcacheError, match=message):
        build(images, tmp_path / "cache", zoo.ColourNet(gain=gain))
    assert not (tmp_path / "cache").exists()


def test_a_foreign_folder_and_missing_data_are_refused(images, tmp_path):
    before = files_of(images)
    (tmp_path / "empty").mkdir()
    for data, out, message in (
        (images, images, "not a kdcache cache"),
        (images, images / "a_red/0-000.png", "not a kdcache cache"),
        (tmp_path / "nowhere", tmp_path / "cache", "no data at"),
        (tmp_path / "empty", tmp_path / "cache", "no images"),
    ):
        with pytest.raises(KdcacheError, match=message):
            build(data, out)
    assert files_of(images) == before and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "options",
    [{}, {"feature": ["stem", "body:attention"], "augment": "strong", "embed_images": True}],
)
def test_a_dry_run_writes_nothing_and_foresees_the_size(images, tmp_path, options):
    plan = build(images, tmp_path / "cache", dry_run=True, **options)
    with pytest.raises(KdcacheError, match="over --max-bytes"):
        build(images, tmp_path / "cache", max_bytes=plan["bytes"] // 2, **options)
    assert not (tmp_path / "cache").exists()
    build(images, tmp_path / "cache", **options)
    assert plan["bytes"] == pytest.approx(
        sum(map(len, files_of(tmp_path / "cache").values())), rel=0.15
    )


def test_the_size_foreseen_counts_a_probes_validation_embeddings(images, tmp_path):
    layers = (torch.nn.Flatten(), torch.nn.Linear(768, 256))
    options = {"head": "probe", "views": 1, "val": make_images(tmp_path / "val", 150, seed=1)}
    options |= {"teacher": torch.nn.Sequential(*layers), "embedding_layer": "output"}
    plan = build(images, tmp_path / "cache", dry_run=True, **options)
    built = build(images, tmp_path / "cache", **options)
    assert plan["bytes"] == pytest.approx(built["bytes"], rel=0.1)


def test_running_out_of_memory_halves_the_batch(images, tmp_path):
    def limit(module, inputs):
        if len(inputs[0]) > 10:
            raise torch.OutOfMemoryError

    teacher = zoo.teacher()
    teacher.register_forward_pre_hook(limit)
    build(images, tmp_path / "cache", teacher, views=1, feature="stem")
    assert assert_matches_teacher(tmp_path / "cache") == 90


def test_wide_rows_are_split_over_shards(images, tmp_path, monkeypatch):
    monkeypatch.setattr("kdcache.store.manifest.SHARD_BYTES", 8000)
    monkeypatch.setattr("kdcache.store.manifest.CHUNK_BYTES", 3000)
    build(images, tmp_path / "cache", views=1, feature="stem", batch_size=9)
    assert len(list(tmp_path.glob("cache/stem*values/c.*"))) == 12
    assert kdcache.verify(tmp_path / "cache", zoo.teacher(), rows=200)["largest_difference"] < 0.01


def test_large_outputs_shrink_the_batch_to_fit_the_memory_budget(shared, tmp_path):
    largest = {}
    for memory in ("4GB", "1MB"):
        teacher, sizes = zoo.teacher(), []
        teacher.register_forward_pre_hook(lambda _, inputs, to=sizes: to.append(len(inputs[0])))
        options = {"feature": "stem", "image_size": 32, "views": 1, "memory": memory}
        build(shared / "images", tmp_path / memory, teacher, **options)
        largest[memory] = max(sizes)
    row = 6 * 16 * 16  # values, each held several times as a float and in waiting batches
    assert largest["1MB"] * row * 26 <= 1e6 / 2 < largest["4GB"] * row * 26


def test_embedded_images_do_not_crowd_the_teacher_out_of_the_trial(images, tmp_path, monkeypatch):
    monkeypatch.setattr("kdcache.build.trial._MOST_BYTES", 40 * 16 * 16 * 3)  # under one block's
    options = {"embed_images": True, "augment": "none", "batch_size": 8}
    assert build(images, tmp_path / "cache", dry_run=True, **options)["seconds"] > 0
    teacher = zoo.teacher()
    teacher.register_forward_hook(lambda module, inputs, logits: logits.roll(1, 1))
    with pytest.raises(KdcacheError, match="--allow-low-accuracy"):
        build(images, tmp_path / "cache", teacher, **options)
    assert not (tmp_path / "cache").exists()
