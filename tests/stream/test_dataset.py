import pickle
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import kdcache
from kdcache import CachedDataset, KdcacheError
from kdcache.inputs.image import witness
from tests import zoo
from tests.support import assert_matches_teacher, assert_same_rows, build, rows_of


@pytest.mark.parametrize("augment", ["none", "shift", "shift-flip", "crop", "imagenet", "strong"])
def test_the_student_sees_what_the_teacher_saw(images, tmp_path, augment):
    build(
        images, tmp_path / "cache", augment=augment, views=2, batch_size=7, allow_low_accuracy=True
    )
    assert assert_matches_teacher(tmp_path / "cache") == 90 * (1 if augment == "none" else 2)


@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [
        (0, None, False),
        (3, "fork", False),
        (2, "fork", True),
        (2, "forkserver", True),
        (2, "spawn", True),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_each_row_comes_once_and_views_advance_by_themselves(
    images, tmp_path, workers, context, persistent
):
    build(images, tmp_path / "cache", augment="strong", views=3, feature="stem", batch_size=7)
    dataset, teacher = CachedDataset(tmp_path / "cache", batch_size=11), zoo.teacher().eval()
    loader = DataLoader(
        dataset,
        None,
        num_workers=workers,
        multiprocessing_context=context,
        persistent_workers=persistent,
    )
    for chosen, view in [(None, 0), (None, 1), (None, 2), (None, 0), (7, 1), (7, 1), (None, 2)]:
        if chosen:
            dataset.set_epoch(chosen)
        batches = list(loader)
        assert len(batches) == len(dataset) and {batch.view for batch in batches} == {view}
        assert sorted(torch.cat([batch.sample_ids for batch in batches]).tolist()) == list(
            range(90)
        )
        for batch in batches:
            with torch.no_grad():
                torch.testing.assert_close(
                    batch.logits, teacher(batch.images), rtol=1e-3, atol=1e-3
                )
                # The in-place ReLU after this layer must not have reached the cache.
                torch.testing.assert_close(
                    batch.features["stem:map"], teacher.stem(batch.images), rtol=0, atol=0.01
                )


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, each worker has its own")
@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_workers_share_decoded_images(images, tmp_path, context):
    build(images, tmp_path / "cache", views=1)
    dataset = CachedDataset(tmp_path / "cache", batch_size=45, shuffle=False)
    expected = next(iter(CachedDataset(tmp_path / "cache", batch_size=90, shuffle=False))).images
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=context)
    assert torch.equal(torch.cat([batch.images for batch in loader]), expected)
    shutil.rmtree(images)
    for served in (dataset, loader):
        assert torch.equal(torch.cat([batch.images for batch in served]), expected)


@pytest.mark.parametrize("embed", [False, True])
def test_a_small_memory_budget_serves_the_same_rows(images, tmp_path, embed):
    build(images, tmp_path / "cache", augment="strong", views=2, feature="stem", embed_images=embed)
    assert_same_rows(rows_of(tmp_path / "cache", memory=1 << 16), rows_of(tmp_path / "cache"), 1e-5)


def test_labels_follow_their_files_and_epochs_differ_in_order(cache):
    dataset = CachedDataset(cache, batch_size=90)
    first, second = next(iter(dataset)), next(iter(dataset))
    assert [dataset.classes[label] for label in first.labels] == [
        dataset.keys[i].split("/")[0] for i in first.sample_ids
    ]
    assert first.sample_ids.tolist() != second.sample_ids.tolist()
    assert first.images.is_contiguous()


def test_the_student_may_have_its_own_preprocessing(cache):
    teacher = next(iter(CachedDataset(cache)))
    own = next(iter(CachedDataset(cache, image_size=8, mean=0.5, std=(0.25, 0.25, 0.25))))
    expected = F.interpolate(teacher.images, 8, mode="bilinear", antialias=True)
    assert (own.images * 0.25 + 0.5 - expected).abs().mean() < 0.01
    assert torch.equal(own.logits, teacher.logits)


def test_ranks_get_disjoint_rows(cache):
    shares = [list(CachedDataset(cache, 11, rank=rank, world_size=4)) for rank in range(4)]
    assert {len(share) for share in shares} == {2}
    assert sorted(
        i for share in shares for batch in share for i in batch.sample_ids.tolist()
    ) == list(range(90))


def test_a_pickled_dataset_goes_on_from_the_same_epoch(cache):
    dataset = CachedDataset(cache)
    list(dataset)
    copied = next(iter(pickle.loads(pickle.dumps(dataset))))
    assert copied.view == 1 and torch.equal(copied.images, next(iter(dataset)).images)


def test_a_dataset_object_is_embedded_and_a_factory_is_asked_for(tmp_path):
    build(zoo.dataset(), tmp_path / "object", teacher=zoo.teacher(), views=2)
    assert assert_matches_teacher(tmp_path / "object") == 120
    build(f"{zoo.__file__}:dataset", tmp_path / "factory", views=2)
    with pytest.raises(KdcacheError, match="--data"):
        CachedDataset(tmp_path / "factory")
    assert assert_matches_teacher(tmp_path / "factory", data=zoo.dataset()) == 120


def test_a_renderer_that_draws_other_pixels_is_refused(cache, monkeypatch):
    render = witness.render
    monkeypatch.setattr(witness, "render", lambda *inputs: render(*inputs).roll(1, 3))
    with pytest.raises(KdcacheError, match="renders differently"):
        kdcache.CachedDataset(cache)
