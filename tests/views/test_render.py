import hashlib
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.v2.functional import gaussian_blur

from kdcache.inputs.image.views import geometry
from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.augment import OPERATIONS, parse_augment
from kdcache.inputs.image.views.draw import draw, partner_offsets, partner_shares
from kdcache.inputs.image.views.render import render
from kdcache.inputs.image.views.tensors import split_product
from kdcache.specs import Canvas, Preprocessing

EVERYTHING = ",".join(name for name in OPERATIONS if name != "randaugment")
# From version 0.1.0: the width, a digest of the rows, the generator's next number, and two random
# projections of the pixels.
RELEASED = {
    "none": (5, "9f7a54b89f4c5259", 842275, [-40111.47, -245.07]),
    "shift": (5, "2c37d2c7c5d7099f", 660942, [-51228.29, 3333.76]),
    "shift-flip": (5, "635531e30a800999", 853947, [-54022.59, 18215.3]),
    "crop": (5, "b461687e4d960d52", 928413, [-41226.15, -2209.95]),
    "imagenet": (5, "c504e1c9ae3c72b1", 45539, [-56370.59, -991.9]),
    "strong": (40, "b9304128a70de0c2", 684362, [-58976.45, -11667.88]),
}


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
        expected = expected[:, ::-1] if row[p.ORIENTATION] else expected
        assert np.abs(view.permute(1, 2, 0).numpy() - expected).max() <= 1.01
    assert torch.equal(pixels, before)


@pytest.mark.parametrize("augment", ["strong", EVERYTHING])
def test_a_row_does_not_depend_on_its_batch(augment):
    pixels, rows = drawn(augment, (20, 20), 64)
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
    rows[:, np.r_[5:17, 28:40]] = 0  # the appearance of both images
    pixels = torch.cat(
        [torch.zeros(64, 64, 64, 3), torch.full((mixed.sum(), 64, 64, 3), 255)]
    ).byte()
    shown = render(pixels, rows, levels((64, 64))).mean((1, 2, 3)) / 255
    np.testing.assert_allclose(shown, partner_shares(rows), atol=0.025)


@pytest.mark.parametrize("preset", ["shift-flip", "imagenet", "crop,shift,vflip,rot90"])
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


def with_partners(pixels, rows):
    offsets = partner_offsets(rows)
    return torch.cat([pixels, pixels[(np.arange(len(rows)) + offsets)[offsets != 0]]])


@pytest.mark.parametrize("preset", ["shift-flip", "imagenet", "strong", EVERYTHING])
def test_layouts_and_channel_orders_hold_the_same_values(preset):
    pixels, rows = drawn(preset, (20, 24))
    pixels = with_partners(pixels, rows)
    rgb = Preprocessing(size=(16, 16), mean=(0.1, 0.2, 0.3), std=(0.4, 0.5, 0.6))
    bgr = Preprocessing(size=(16, 16), mean=rgb.mean[::-1], std=rgb.std[::-1], bgr=True)
    expected = render(pixels, rows, rgb)
    for layout in (torch.contiguous_format, torch.channels_last):
        for preprocessing, wanted in ((rgb, expected), (bgr, expected.flip(1))):
            images = render(pixels, rows, preprocessing, layout)
            assert images.is_contiguous(memory_format=layout) and torch.equal(images, wanted)


@pytest.mark.parametrize("preset", RELEASED)
def test_presets_draw_and_render_as_released(preset):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(0, 256, (160, 40, 30, 3), dtype=np.uint8))
    canvas = Canvas(size=(40, 30), channels=3, crop_fraction=None)
    rows = draw(parse_augment(preset), rng, canvas, np.linspace(0.6, 1.6, 80))
    digest = hashlib.sha256((rows + 0).tobytes()).hexdigest()[:16]  # adding 0 turns -0 into 0
    assert (rows.shape[1], digest, rng.integers(10**6)) == RELEASED[preset][:3]
    views = render(pixels[: 80 + np.count_nonzero(partner_offsets(rows))], rows, levels((16, 20)))
    projections = np.random.default_rng(1).normal(size=(2, views.numel())) @ views.flatten().numpy()
    assert projections.tolist() == pytest.approx(RELEASED[preset][3], abs=0.25)


@pytest.mark.parametrize("size", [(12, 12), (8, 12), (12, 8)])
def test_flips_and_quarter_turns_equal_pillows(size):
    pixels, rows = drawn("none", size, 5)
    before = pixels.clone()
    rows[:, p.ORIENTATION] = [0, 5, 3, 6, 2]
    views = render(pixels, rows, levels(size)).permute(0, 2, 3, 1)
    for quarters in range(4):
        expected = Image.fromarray(pixels[quarters].numpy()).rotate(90 * quarters)
        np.testing.assert_allclose(views[quarters], np.asarray(expected), atol=1e-3)
    np.testing.assert_allclose(views[4], pixels[4].flip(0), atol=1e-3)
    assert torch.equal(pixels, before)


def test_greyscale_and_blur_equal_the_usual_ones():
    pixels, rows = drawn("greyscale=1", (20, 24), 2)
    grey = np.asarray(Image.fromarray(pixels[0].numpy()).convert("L"))
    assert np.abs(render(pixels, rows, levels((20, 24)))[0].numpy() - grey).max() < 0.51
    pixels, rows = drawn("blur", (20, 24), 2)
    rows[:, p.BLUR] = 1
    expected = gaussian_blur(pixels.permute(0, 3, 1, 2).float(), [7, 7], [1.0, 1.0])
    difference = render(pixels, rows, levels((20, 24))) - expected
    assert difference[..., 3:-3, 3:-3].abs().max() < 1e-3  # they differ in how they pad


def test_erasing_hides_masks_and_boxes_and_further_columns_are_carried():
    _, rows = drawn("erase", (20, 20), 1)
    rows[:, p.ERASE] = [0, 0, 0.5, 0.5]
    masks = geometry.cut_masks(torch.ones(1, 20, 20, dtype=torch.uint8), rows, (20, 20))
    assert (masks[0, :10, :10] == 255).all() and (masks == 1).sum() == 300
    boxes = torch.tensor([[[0.1, 0.1, 0.55, 0.5, 3, 7], [0.25, 0.25, 0.75, 0.75, 4, 8]]])
    assert geometry.cut_boxes(boxes, rows, (20, 20))[0].tolist() == [
        [2, 2, 11, 10, -1, 7],
        [5, 5, 15, 15, 4, 8],
    ]


@contextmanager
def products_in(precision, backend):
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, precision
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before


class Coarse(TorchDispatchMode):
    """Rounds the factors of float32 matrix products as TF32 does, and counts operations."""

    operations = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.operations += 1
        if function.__name__.split(".")[0].endswith("mm") and arguments[0].dtype == torch.float32:
            arguments = [(a.view(torch.int32) & -(1 << 13)).view(torch.float32) for a in arguments]
        return function(*arguments, **options or {})


def test_rendering_keeps_its_precision_when_torch_is_asked_for_less():
    pixels, rows = drawn(EVERYTHING, (20, 24))
    pixels, grey = with_partners(pixels, rows), Preprocessing(size=(16, 16), mean=(0,), std=(1,))
    exact = render(pixels, rows, grey)
    with Coarse():
        assert (render(pixels, rows, grey) - exact).abs().max() > 1e-4
        with products_in("bf16", torch.backends.mkldnn):
            assert (render(pixels, rows, grey) - exact).abs().max() < 2e-6
        left, right = torch.rand(9, 30) / 15, torch.rand(30, 9) * 255
        assert (split_product(left, right) - left.double() @ right.double()).abs().max() < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["crop", "imagenet"])
@pytest.mark.parametrize(("canvas", "size"), [((300, 90), (16, 20)), ((110, 120), (96, 80))])
def test_a_gpu_resizes_as_the_cpu_does_in_floats(preset, canvas, size, monkeypatch):
    pixels, rows = drawn(preset, canvas)
    monkeypatch.setattr(geometry, "_LARGE_SIDE", 1000)
    difference = render(pixels.cuda(), rows, levels(size)).cpu() - render(
        pixels, rows, levels(size)
    )
    assert difference.abs().max() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("augment", ["strong", EVERYTHING])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_gpu_renders_the_same_in_few_operations(augment, precision):
    operations = []
    for count in (64, 256):
        pixels, rows = drawn(augment, (20, 24), count)
        pixels = with_partners(pixels, rows)
        with products_in(precision, torch.backends.cuda):
            images = render(pixels.cuda(), rows, levels((16, 20)))
        assert (images.cpu() - render(pixels, rows, levels((16, 20)))).abs().max() < 0.01
        with products_in(precision, torch.backends.cuda), Coarse() as counter:
            render(pixels.cuda(), rows, levels((16, 20)))
        operations.append(counter.operations)
    assert operations[1] == operations[0]
