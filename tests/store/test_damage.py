"""Every kind of damage to every file: an error or the right rows, and then a repair."""

import shutil

import numpy as np
import pytest

import kdcache
from kdcache import KdcacheError
from tests.support import TEACHER, assert_same_rows, build, files_of, make_images, rows_of

OPTIONS = {"views": 2, "feature": "body", "augment": "strong", "embed_images": True}


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 1 << position % 8
    path.write_bytes(content)


def swap(path, others):
    """Put there the most similar file that differs."""
    different = [other for other in others if other.read_bytes() != path.read_bytes()]
    shutil.copy(
        max(different, key=lambda o: (o.name == path.name == "zarr.json", o.parent == path.parent)),
        path,
    )


DAMAGE = {
    "bit": lambda path, others, rng: flip(path, int(rng.integers(1 << 30))),
    "last bit": lambda path, others, rng: flip(path, -1),
    "truncated": lambda path, others, rng: path.write_bytes(path.read_bytes()[:-3]),
    "longer": lambda path, others, rng: path.write_bytes(path.read_bytes() + b"\0"),
    "empty": lambda path, others, rng: path.write_bytes(b""),
    "missing": lambda path, others, rng: path.unlink(),
    "swapped": lambda path, others, rng: swap(path, others),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    home = tmp_path_factory.mktemp("whole")
    build(make_images(home / "images", 70), home / "cache", **OPTIONS)
    return home, rows_of(home / "cache")


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_never_silent(whole, tmp_path, kind):
    cache, rng = shutil.copytree(whole[0] / "cache", tmp_path / "cache"), np.random.default_rng(0)
    files = files_of(cache)
    assert len(files) > 30
    for path, content in files.items():
        DAMAGE[kind](path, list(files), rng)
        with pytest.raises(KdcacheError):
            kdcache.verify(cache)
        if path.is_relative_to(cache / "backup") or path == cache / "zarr.json":
            assert_same_rows(rows_of(cache), whole[1])
        else:
            with pytest.raises(KdcacheError):
                rows_of(cache)
        path.write_bytes(content)
    assert kdcache.verify(cache, TEACHER)["rows_rerun"] == 64


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("logits.fp16.values/c.1.0.0", 64),
        ("body-map.int8.range/c.0.1.0.0.0", 6),
        ("views.fp32.values/c.1.1.0", 6),
        ("pixels.raw.values/c.0.0.0.0.0", 0),
        ("commits/1.json", 12),
        ("manifest.json", 0),
        ("backup/manifest.json", 0),
        ("samples-*/c.0.0", 0),
        ("logits.fp16.values/zarr.json", 0),
    ],
)
def test_building_again_recomputes_only_what_is_damaged(whole, tmp_path, name, rows):
    cache = shutil.copytree(whole[0] / "cache", tmp_path / "cache")
    flip(next(cache.glob(name)), 101)
    assert build(whole[0] / "images", cache, **OPTIONS)["rows_computed"] == rows
    assert kdcache.verify(cache)["ok"]
    assert_same_rows(rows_of(cache), whole[1])
