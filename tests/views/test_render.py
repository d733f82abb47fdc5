import numpy as np
import pytest
import torch
from PIL import Image

import kdcache
from kdcache.inputs.image.views import geometry
from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.draw import draw, parse_augment, partner_offsets, partner_shares
from kdcache.inputs.image.views.render import render
from kdcache.specs import Canvas, Preprocessing
from tests.support import build


def levels(size):
    return Preprocessing(size=size, mean=(0, 0, 0), std=(1 / 255,) * 3)


def drawn(preset, canvas, count=24):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(0, 256, (count, *canvas, 3), dtype=np.uint8))
    return pixels, draw(
        parse_augment(preset),
        rng,
        Canvas(size=canvas, channels=3, crop_fraction=None),
        np.ones(count),
    )


@pytest.mark.parametrize("preset", ["none", "shift-flip", "imagenet"])
@pytest.mark.parametrize(
    ("canvas", "size"), [((24, 32), (24, 32)), ((40, 30), (16, 20)), ((110, 120), (96, 80))]
)
def test_geometry_equals_pillows(preset, canvas, size):
    pixels, rows = drawn(preset, canvas)
    before = pixels.clone()
    for image, row, view in zip(pixels, rows, render(pixels, rows, levels(size)), strict=True):
        top, left, height, width = (row[p.BOX] * (canvas * 2)).round()
        expected = Image.fromarray(image.numpy()).crop((left, top, left + width, top + height))
        expected = np.asarray(expected.resize(size[::-1], Image.Resampling.BILINEAR))
        expected = expected[:, ::-1] if row[p.FLIP] else expected
        assert np.abs(view.permute(1, 2, 0).numpy() - expected).max() <= 1.01
    assert torch.equal(pixels, before)


def test_a_row_does_not_depend_on_its_batch():
    pixels, rows = drawn("strong", (20, 20), 64)
    offsets = partner_offsets(rows)
    partners = np.arange(64) + offsets
    together = render(torch.cat([pixels, pixels[partners[offsets != 0]]]), rows, levels((16, 16)))
    for row in range(64):
        own = pixels[[row, partners[row]] if offsets[row] else [row]]
        torch.testing.assert_close(
            render(own, rows[[row]], levels((16, 16)))[0], together[row], atol=1e-3, rtol=0
        )


def test_the_mix_weight_is_the_partners_share_of_the_pixels():
    _, rows = drawn("strong", (64, 64), 64)
    mixed = partner_offsets(rows) != 0
    assert 16 < mixed.sum() < 48
    for image in (rows[:, : p.IMAGE_WIDTH], rows[:, p.PARTNER_IMAGE]):
        image[:, p.GEOMETRY_WIDTH :] = 0
    pixels = torch.cat(
        [torch.zeros(64, 64, 64, 3), torch.full((mixed.sum(), 64, 64, 3), 255)]
    ).byte()
    shown = render(pixels, rows, levels((64, 64))).mean((1, 2, 3)) / 255
    np.testing.assert_allclose(shown, partner_shares(rows), atol=0.025)


@pytest.mark.parametrize("preset", ["shift-flip", "imagenet"])
def test_masks_and_boxes_follow_the_pixels(preset):
    canvas = size = (60, 80)
    pixels, rows = drawn(preset, canvas, 64)
    pixels.zero_()[:, 20:45, 10:40] = 255
    bright = render(pixels, rows, levels(size))[:, 0]
    masks = geometry.cut_masks(pixels[..., 0] // 255, rows, size)
    assert (masks[bright > 200] == 1).all() and (masks[bright < 55] != 1).all()
    box = torch.tensor([10 / 80, 20 / 60, 40 / 80, 45 / 60, 1]).expand(64, 1, 5)
    moved = geometry.cut_boxes(box, rows, size)[:, 0]
    assert (moved[:, 4] == 1).sum() > 32
    for image, (*corners, label) in zip(bright, moved.tolist(), strict=True):
        if label == 1:
            ys, xs = torch.where(image > 127)
            np.testing.assert_allclose(
                corners, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.01
            )


@pytest.mark.parametrize("preset", ["shift-flip", "imagenet", "strong"])
def test_both_memory_layouts_hold_the_same_values(shared, tmp_path, preset):
    build(shared / "images", tmp_path / "cache", augment=preset, views=1, normalize="0.4/0.3")
    planar, interleaved = (
        next(iter(kdcache.CachedDataset(tmp_path / "cache", channels_last=last))).images
        for last in (False, True)
    )
    assert planar.is_contiguous()
    assert interleaved.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(planar, interleaved)
