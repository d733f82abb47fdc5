import numpy as np
import pytest

from kdcache import KdcacheError
from kdcache.inputs.image.views import parameters as p
from kdcache.inputs.image.views.augment import OPERATIONS, PRESETS, parse_augment
from kdcache.inputs.image.views.draw import choose_canvas, draw, jitter, partner_shares
from kdcache.specs import Canvas, Preprocessing

CANVAS = Canvas(size=(64, 32), channels=3, crop_fraction=None)


def rows_of(text, count=2048):
    return draw(parse_augment(text), np.random.default_rng(0), CANVAS, np.ones(count))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        *((name, name) for name in PRESETS),
        ("crop,vflip,rot90,colour=0.3", "crop,vflip,rot90,colour=0.3"),
        (" Color = .30, rot90=1,crop, vflip", "crop,vflip,rot90,colour=0.3"),
        ("flip,crop=0.08", "imagenet"),
        ("crop,crop=-0", "none"),
        ("imagenet,flip=0", "crop=0.08"),
        ("crop=0.2:0.8,grayscale", "crop=0.2:0.8,greyscale"),
        ("crop=0.6:1", "crop"),
        ("strong,cutmix=0,mixup=0", "strong,mixup=0,cutmix=0"),
        ("strong,rotate=0,shear=0,colour=0,solarize=0", "imagenet,erase,mixup,cutmix"),
    ],
)
def test_equal_lists_have_one_text_that_parses_back(text, canonical):
    assert str(parse_augment(text)) == canonical
    assert parse_augment(canonical) == parse_augment(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Unknown"),
        ("stong", "one preset.*strong"),
        ("flip,imagenet", "one preset"),
        ("colour=2", "from 0 .* to 1"),
        ("rotate=nan", "degrees"),
        ("blur=", "pixels"),
        ("flip=0.1:0.2", "share of views"),
        ("crop=0.8:0.2", "range"),
        ("colour,color=0.1", "twice"),
        ("strong,mixup=1", "add up"),
        ("crop,randaugment", "picks among"),
    ],
)
def test_bad_lists_are_explained(text, message):
    with pytest.raises(KdcacheError, match=message):
        parse_augment(text)


@pytest.mark.parametrize(
    ("labels", "refused"),
    [
        ("class", []),
        ("classes", []),
        ("numbers", ["mixup", "cutmix"]),
        ("masks", ["mixup", "cutmix"]),
        ("boxes", ["rotate", "shear", "mixup", "cutmix"]),
    ],
)
def test_what_labels_cannot_follow_is_named_with_a_list_that_works(labels, refused):
    everything = parse_augment(",".join(OPERATIONS))
    if refused:
        with pytest.raises(KdcacheError, match=f"follow {', '.join(refused)}:") as refusal:
            everything.check_followed_by(labels)
        everything = parse_augment(str(refusal.value).split()[-1])
    everything.check_followed_by(labels)
    assert [name for name in OPERATIONS if not getattr(everything, name)] == refused


@pytest.mark.parametrize(
    ("text", "width", "varying"),
    [
        ("none", 5, []),
        ("flip=1,greyscale=1", 18, []),
        ("crop", 5, [0, 1, 2, 3]),
        ("shift", 5, [0, 1]),
        ("vflip", 5, [4]),
        ("rot90", 5, [4]),
        ("rotate", 18, [5]),
        ("shear", 18, [6, 7]),
        ("colour", 18, [8, 9, 10, 11]),
        ("greyscale", 18, [10]),
        ("solarise", 18, [12]),
        ("erase", 18, [13, 14, 15, 16]),
        ("blur", 18, [17]),
        ("mixup", 40, [17, 18, 25, 26]),
        ("cutmix,blur", 42, [17, 19, 20, 21, 22, 25, 26, 40, 41]),
    ],
)
def test_each_operation_varies_its_own_columns(text, width, varying):
    rows, augment = rows_of(text), parse_augment(text)
    assert rows.shape[1] == augment.width == width
    assert np.flatnonzero(np.ptp(rows, axis=0)).tolist() == varying
    assert augment.varies == bool(varying)
    assert partner_shares(rows).any() == augment.mixes


def test_values_set_ranges_and_chances():
    rows = rows_of("crop=0.2:0.4,vflip=0.1,rotate=10,mixup=0.1,cutmix=0.6")
    areas = rows[:, 2] * rows[:, 3]
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 0.4), abs=0.02)
    assert np.degrees(np.abs(rows[:, 5]).max()) == pytest.approx(10, abs=0.1)
    shares = [(rows[:, column] > 0).mean() for column in (p.ORIENTATION, p.MIXUP, 21)]
    assert shares == pytest.approx([0.1, 0.1, 0.6], abs=0.03)
    assert not rows_of("strong,rotate=0")[:, 5].any()
    assert set(rows_of("rot90")[:, p.ORIENTATION]) == {0, 5, 3, 6}
    assert len(set(rows_of("flip,rot90")[:, p.ORIENTATION])) == 8


def test_only_a_crop_gets_a_larger_canvas():
    model = Preprocessing(size=(28, 28), mean=(0,), std=(1,))
    sizes = [choose_canvas(parse_augment(t), model, (99, 99)).size for t in ("rot90", "rot90,crop")]
    assert sizes == [(28, 28), (36, 36)]


@pytest.mark.parametrize("text", ["none", "shift-flip", "strong"])
def test_jitter_moves_boxes_by_a_few_whole_pixels(text):
    rows = rows_of(text)
    moved = jitter(rows, np.random.default_rng(1), CANVAS)
    assert np.array_equal(rows, rows_of(text)) and np.array_equal(moved[:, 2:], rows[:, 2:])
    corners, sides = moved[:, :2] * CANVAS.size, rows[:, 2:4] * CANVAS.size
    steps = corners - rows[:, :2] * CANVAS.size
    assert (steps == steps.round()).all() and (np.abs(steps) <= sides / 16).all()
    assert steps.any(axis=1).mean() > 0.5
    if text == "strong":
        assert ((corners >= 0) & (corners + sides <= CANVAS.size))[sides < CANVAS.size].all()
    else:
        assert steps.max(axis=0).tolist() == (-steps.min(axis=0)).tolist() == [4, 2]
