"""Which logit a class is stays settled, and is checked as the data changes."""

import pytest
import torch
from torch import nn

import kdcache
from kdcache import KdcacheError
from kdcache.tasks.common.evidence import Evidence, doubt_votes
from tests.support import build, everything, files_of, make_folders
from tests.zoo import Channels


def agreement(cache):
    batch = everything(cache)
    return (batch.logits.argmax(1) == batch.labels).float().mean().item()


def test_options_that_are_left_out_keep_their_values(tmp_path):
    images = make_folders(tmp_path / "images", {"Red": 0, "Green": 1, "Blue": 2})
    (images / "Red/broken.png").touch()
    (tmp_path / "names.txt").write_text("red\n\ngreen\nblue")
    torch.save(Channels().state_dict(), tmp_path / "weights.pt")
    first = {"weights": tmp_path / "weights.pt", "teacher_classes": tmp_path / "names.txt"}
    first |= {
        "image_size": 12,
        "normalize": "0.1/0.5",
        "skip_unreadable": True,
        "augment": "crop,vflip",
    }
    for name, options in {"a": {}, "b": {"ignore_labels": True}, "c": {"logits": "none"}}.items():
        before = build(images, tmp_path / name, Channels([2, 1, 0]), views=1, **first | options)
        after = kdcache.build_cache(
            Channels([2, 1, 0]), images, tmp_path / name, views=2, device="cpu"
        )
        assert after["rows_computed"] == 36 and after["arrays"].keys() == before["arrays"].keys()
        assert all(after[key] == before[key] for key in ("preprocessing", "data", "augment"))
    assert agreement(tmp_path / "a") == 1
    kdcache.build_cache(Channels(), images, tmp_path / "b", ignore_labels=False, device="cpu")
    assert agreement(tmp_path / "b") == 1


def test_a_renamed_class_keeps_its_logit(tmp_path):
    images, cache = (
        make_folders(tmp_path / "images", {"ant": 0, "bee": 1, "cat": 2}),
        tmp_path / "cache",
    )
    build(images, cache, Channels(), views=1)
    (images / "ant").rename(images / "wasp")
    assert build(images, cache, Channels())["rows_computed"] == 0
    assert kdcache.CachedDataset(cache).classes == ["wasp", "bee", "cat"] and agreement(cache) == 1


def test_the_accuracy_is_checked_again_as_the_data_grows_or_is_relabelled(tmp_path):
    images, cache = (
        make_folders(tmp_path / "images", {"a": 1, "b": 2, "c": 0}, 3),
        tmp_path / "cache",
    )
    build(images, cache, Channels(), views=1)  # too few to judge
    make_folders(images, {"a": 1, "b": 2, "c": 0}, seed=1)
    with pytest.raises(KdcacheError, match="near chance"):
        build(images, cache, Channels())
    (tmp_path / "names.txt").write_text("c\na\nb")
    assert (
        build(images, cache, Channels(), teacher_classes=tmp_path / "names.txt")["rows_computed"]
        == 0
    )
    before = files_of(cache)
    for old, new in ("ax", "ba", "xb"):
        (images / old).rename(images / new)
    with pytest.raises(KdcacheError, match=r"near chance|takes"):
        build(images, cache, Channels())
    assert files_of(cache) == before


class Levels(nn.Module):
    """Reads the class from the image's grey level, and gives its logits in the order `names`."""

    def __init__(self, names):
        super().__init__()
        self.register_buffer("levels", torch.tensor([int(name) for name in names]))

    def forward(self, images):
        return -(images.mean((1, 2, 3))[:, None] * 255 - self.levels).abs()


@pytest.mark.parametrize("count", [11, 30, 120])
@pytest.mark.parametrize("key", [str, int])
def test_numbered_folders_find_the_teachers_order(tmp_path, count, key):
    from PIL import Image

    for number in range(count):
        (tmp_path / f"images/{number}").mkdir(parents=True)
        Image.new("RGB", (4, 4), (number,) * 3).save(tmp_path / f"images/{number}/0.png")
    names = sorted(map(str, range(count)), key=key)
    build(tmp_path / "images", tmp_path / "cache", Levels(names), augment="none")
    assert kdcache.CachedDataset(tmp_path / "cache").classes == names
    with pytest.raises(KdcacheError, match="--teacher-classes"):
        build(tmp_path / "images", tmp_path / "other", Levels(["999"] * count))


def test_swapped_classes_are_told_from_hard_ones():
    labels = torch.arange(200) % 10

    def doubt(*moves):
        predicted = torch.tensor([dict(moves).get(label, label) for label in labels.tolist()])
        return doubt_votes(Evidence(torch.arange(200), labels, predicted), "abcdefghij")

    assert doubt((0, 1)) is None and doubt((0, 1), (1, 2)) is None
    assert "takes a for b, b for a" in doubt((0, 1), (1, 0))
