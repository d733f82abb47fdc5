import numpy as np
import pytest
import torch
from torch import nn

import kdcache
from kdcache.inputs.scan import is_held_out
from kdcache.stream.cache import Cache
from tests.support import ZOO, build, make_images, rows_of

BACKBONE = f"{ZOO}:backbone"


def write_list(path, images, labels):
    names = [image.relative_to(path.parent) for image in images]
    path.write_text("".join(f"{name},{label}\n" for name, label in zip(names, labels, strict=True)))
    return path


def test_a_probe_labels_the_unlabelled_and_refits_without_the_teacher(tmp_path):
    images = sorted(make_images(tmp_path / "images", 90, labelled=False).iterdir())
    labels = ["rgb"[i % 3] if i < 60 else "" for i in range(90)]
    listing, cache = write_list(tmp_path / "list.csv", images, labels), tmp_path / "cache"
    with pytest.raises(kdcache.KdcacheError, match="--head probe"):
        build(listing, cache, BACKBONE)
    assert (
        build(listing, cache, BACKBONE, head="probe", views=2, val=listing)["rows_computed"] == 180
    )
    early = kdcache.CachedDataset(cache)
    for names in ("rgb", "xay"):
        write_list(listing, images, [label and names["rgb".index(label)] for label in labels])
        refit = build(listing, cache, BACKBONE, val=listing)
        assert (refit["rows_computed"], refit["teacher"]["validation"]["top1"]) == (0, 100)
        dataset = kdcache.CachedDataset(cache)
        batch = next(iter(dataset))
        assert [dataset.classes[i] for i in batch.logits.argmax(1)] == [
            names[i % 3] for i in batch.sample_ids
        ]
    assert sum(map(len, early)) == 90
    assert kdcache.verify(cache, BACKBONE)["ok"]


def test_no_image_gets_logits_from_a_head_that_saw_its_label(tmp_path):
    """These embeddings could memorise any labels, and these labels are noise."""
    images = sorted(make_images(tmp_path / "images", 150, labelled=False).iterdir())
    labels = np.random.default_rng(0).permutation(150) % 3
    listing, cache = write_list(tmp_path / "list.csv", images, labels), tmp_path / "cache"
    built = build(listing, cache, nn.Flatten(), head="probe", augment="none")
    assert built["teacher"]["training"]["top1"] < 47
    assert built["teacher"]["training"]["confidence"] < 50

    before, held = rows_of(cache), is_held_out(Cache.open(cache).table.hashes)
    assert held.any()
    build(
        write_list(listing, images, np.where(held, (labels + 1) % 3, labels)), cache, nn.Flatten()
    )
    assert all(torch.equal(row[1], before[key][1]) for key, row in rows_of(cache).items())
