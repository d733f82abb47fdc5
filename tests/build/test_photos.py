"""Photos that a cache holds as JPEGs."""

import io
import shutil

import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from torch import nn

import kdcache
from kdcache import KdcacheError
from kdcache.inputs.image import jpeg
from kdcache.specs import Canvas
from kdcache.stream.cache import Cache
from tests.support import assert_same_rows, build, make_photos, rows_of

SIDE = 96
OPTIONS = {"image_size": SIDE, "augment": "imagenet", "views": 2, "logits": "fp32"}


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


def teacher(channels=3):
    """Every pixel counts, so a JPEG's artefacts would show."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(channels, 4, SIDE), nn.Flatten()).eval()


def assert_teacher_saw_what_is_served(cache, channels=3, **options):
    rows = rows_of(cache, features=[], **options).values()
    images, logits = map(torch.stack, zip(*rows, strict=True))
    torch.testing.assert_close(logits, teacher(channels)(images), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("augment", "mode"), [("imagenet", "RGB"), ("strong", "RGB"), ("crop=0.1,shift=0.5", "L")]
)
def test_the_teacher_sees_the_jpeg_that_is_stored(tmp_path, augment, mode):
    photos, cache = make_photos(tmp_path / "photos", mode=mode), tmp_path / "cache"
    model = teacher(len(mode))
    built = build(photos, cache, model, embed_images=True, **OPTIONS | {"augment": augment})
    assert built["arrays"]["pixels"]["encoding"] == "jpeg"
    shutil.rmtree(photos)
    assert_teacher_saw_what_is_served(cache, len(mode), memory="1MB")
    assert kdcache.verify(cache, model)["largest_difference"] < 1e-4


@pytest.mark.parametrize("augment", ["imagenet", "strong", "crop=0.1,shift=0.5"])
def test_lines_that_are_left_undecoded_never_show(photos, tmp_path, monkeypatch, augment):
    options = OPTIONS | {"augment": augment, "views": 8}
    build(photos, tmp_path / "cache", teacher(), embed_images=True, **options)
    unpack, spoilt = jpeg.unpack, []

    def spoiling(row, pixels, lines=None):
        unpack(row, pixels, lines)
        if lines:
            pixels[lines:] = 255
            spoilt.append(len(pixels) - lines)
        return pixels

    monkeypatch.setattr(jpeg, "unpack", spoiling)
    assert_teacher_saw_what_is_served(tmp_path / "cache", memory="1MB")
    assert any(spoilt)


def test_even_noise_takes_at_most_45_kb_and_opens_without_kdcache(tmp_path):
    photos, cache = make_photos(tmp_path / "photos", 2, size=(500, 500)), tmp_path / "cache"
    model = nn.Sequential(nn.Conv2d(3, 2, 224), nn.Flatten())
    built = build(photos, cache, model, embed_images=True, **OPTIONS | {"image_size": 224})
    assert 30_000 < built["arrays"]["pixels"]["bytes_per_row"] <= 45_000
    opened = Cache.open(cache)
    row = zarr.open_array(cache / "pixels.jpeg.values")[0, opened.table.slots[0]]
    assert np.array_equal(Image.open(io.BytesIO(row.tobytes())), opened.content(np.array([0]))[0])


@pytest.mark.parametrize("kind", ["lossless", "tiny", "16-bit"])
def test_what_is_no_photo_stays_exact(tmp_path, kind):
    suffix, size = (".jpg", (64, 64)) if kind == "tiny" else (".png", (200, 240))
    data = make_photos(tmp_path / "data", suffix=suffix, size=size)
    for path in data.iterdir() if kind == "16-bit" else ():
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 257).save(path)
    model = teacher(1 if kind == "16-bit" else 3)
    built = build(data, tmp_path / "embedded", model, embed_images=True, **OPTIONS)
    build(data, tmp_path / "plain", model, **OPTIONS)
    assert built["arrays"]["pixels"]["encoding"] == "raw"
    assert_same_rows(rows_of(tmp_path / "embedded"), rows_of(tmp_path / "plain"))


def test_the_masks_of_photos_stay_exact(tmp_path):
    (tmp_path / "data/masks").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for path in make_photos(tmp_path / "data/images", 3).iterdir():
        mask = Image.fromarray(rng.integers(0, 3, (200, 240), np.uint8))
        mask.save(tmp_path / f"data/masks/{path.stem}.png")
    model, masks = nn.Conv2d(3, 3, 8, 8), []
    options = {"task": "segmentation", "image_size": 160, "augment": "flip", "views": 1}
    for name, embed in (("embedded", True), ("plain", False)):
        build(tmp_path / "data", tmp_path / name, model, embed_images=embed, **options)
        masks += [batch.masks for batch in kdcache.CachedDataset(tmp_path / name, shuffle=False)]
    assert Cache.open(tmp_path / "embedded").arrays["pixels"].encoding == "jpeg"
    assert torch.equal(*masks)


def test_photos_embedded_later_are_the_ones_that_the_teacher_saw(photos, tmp_path):
    build(photos, tmp_path / "cache", teacher(), **OPTIONS)
    built = build(photos, tmp_path / "cache", teacher(), embed_images=True, **OPTIONS)
    assert (built["rows_computed"], built["arrays"]["pixels"]["encoding"]) == (0, "raw")
    assert_teacher_saw_what_is_served(tmp_path / "cache")


def test_photos_that_do_not_fit_are_held_unasked_and_their_data_still_counts(
    photos, tmp_path, capsys
):
    cache = tmp_path / "cache"
    built = build(photos, cache, teacher(), memory="200kB", **OPTIONS)
    assert built["arrays"]["pixels"]["encoding"] == "jpeg"
    assert "--no-embed-images" in capsys.readouterr().err
    before = rows_of(cache)
    shutil.copy(photos / "0-0.jpg", photos / "0-1.jpg")
    assert_same_rows(rows_of(cache), before)
    with pytest.raises(KdcacheError, match=r"0-1\.jpg has changed"):
        kdcache.verify(cache)
    (photos / "0-1.jpg").unlink()
    make_photos(photos, 2, seed=1)
    assert build(photos, cache, teacher(), **OPTIONS | {"views": 3})["rows_computed"] == 5 + 3 * 2
    assert_teacher_saw_what_is_served(cache)


@pytest.mark.parametrize(("suffix", "options"), [(".png", {}), (".jpg", {"embed_images": False})])
def test_other_images_that_do_not_fit_are_told_of_the_option(tmp_path, capsys, suffix, options):
    data = make_photos(tmp_path / "data", suffix=suffix)
    built = build(data, tmp_path / "cache", teacher(), memory="200kB", **OPTIONS, **options)
    assert "pixels" not in built["arrays"]
    assert "; --embed-images avoids" in capsys.readouterr().err


def test_lost_view_parameters_are_repaired_beside_the_jpegs(photos, tmp_path):
    build(photos, tmp_path / "cache", teacher(), embed_images=True, **OPTIONS)
    before = rows_of(tmp_path / "cache")
    (tmp_path / "cache/views.fp32.values/c.0.0.0").unlink()
    assert build(photos, tmp_path / "cache", teacher(), **OPTIONS)["rows_computed"] == 6
    assert_same_rows(rows_of(tmp_path / "cache"), before)


def test_a_jpeg_library_that_differs_by_one_level_is_refused(photos, tmp_path, monkeypatch):
    build(photos, tmp_path / "cache", teacher(), embed_images=True, **OPTIONS)
    unpack = jpeg.unpack
    monkeypatch.setattr(jpeg, "unpack", lambda *given: unpack(*given).__ior__(1))
    with pytest.raises(KdcacheError, match="now gives other pixels"):
        kdcache.CachedDataset(tmp_path / "cache")
    with pytest.raises(KdcacheError, match="now gives other pixels"):
        build(photos, tmp_path / "cache", teacher(), **OPTIONS | {"views": 3})


def test_a_stored_row_that_is_no_jpeg_of_the_canvas_is_refused():
    canvas = Canvas(size=(16, 16), channels=3, crop_fraction=None)
    wider = jpeg.pack(np.zeros((16, 64, 3), np.uint8), 2000)
    cut = jpeg.pack(np.zeros(canvas.shape, np.uint8), 2000)[:200]
    for row in (wider, cut, np.zeros(2000, np.uint8), wider[:161]):
        with pytest.raises(KdcacheError, match="not a JPEG of the cache's canvas"):
            jpeg.unpack(row, np.empty(canvas.shape, np.uint8))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_part_of_a_jpeg_has_the_pixels_that_pillow_reads(channels):
    canvas = Canvas(size=(50, 37), channels=channels, crop_fraction=None)
    row = jpeg.pack(np.random.default_rng(0).integers(0, 256, canvas.shape, np.uint8), 4000)
    whole = np.asarray(Image.open(io.BytesIO(row.tobytes()))).reshape(canvas.shape)
    for bottom in range(1, 51):
        part = jpeg.unpack(row, np.empty_like(whole), bottom)
        assert np.array_equal(part[:bottom], whole[:bottom])
