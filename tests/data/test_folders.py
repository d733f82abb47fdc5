import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from kdcache import KdcacheError
from kdcache.inputs.image.decoding import to_canvas
from kdcache.inputs.image.sources.folder import ImageList
from kdcache.inputs.image.sources.opening import open_held_out, open_source
from kdcache.inputs.scan import scan
from kdcache.reading import FORMAT_1_READING, Reading
from kdcache.specs import Canvas
from tests.data.files import held_out, images, named, opened, save, write


@pytest.mark.parametrize(
    ("train", "test"),
    [("seg_train/seg_train", "seg_test"), ("train", "eval"), ("Training Set", "Test Set")],
)
def test_split_folders_are_not_classes(tmp_path, train, test):
    images(tmp_path / train, "a/0.png b/1.png")
    images(tmp_path / test, "b/2.png")
    assert named(opened(tmp_path)) == {"a/0.png": "a", "b/1.png": "b"}
    assert named(held_out(opened(tmp_path))) == {"b/2.png": "b"}


def test_classes_that_only_sound_like_splits(tmp_path):
    images(tmp_path, "bullet_train/0.png test_tube/1.png tench/2.png")
    assert opened(tmp_path).listing.classes == ["bullet_train", "tench", "test_tube"]


def test_outputs_beside_train_are_passed_over_and_other_folders_stop(tmp_path):
    images(tmp_path, "train/a/0.png train/b/1.png run/drawn/0.png")
    write(tmp_path / "run/run.json", "{}")
    write(tmp_path / "cache/zarr.json", "{}")
    assert opened(tmp_path).listing.classes == ["a", "b"]
    images(tmp_path, "extra/2.png")
    with pytest.raises(KdcacheError, match="splits or classes"):
        opened(tmp_path)
    assert opened(tmp_path, labels_as="written").listing.classes == ["extra", "train"]


def test_format_1_folders_keep_their_keys(tmp_path):
    source = open_source(images(tmp_path, "train/a/0.png eval/a/1.png"), "class", FORMAT_1_READING)
    assert named(source) == {"eval/a/1.png": "eval", "train/a/0.png": "train"}


@pytest.mark.parametrize("unsorted", ["val/2.png", "val/images/2.png"])
def test_an_unsorted_validation_folder_is_not_used(tmp_path, unsorted):
    images(tmp_path, f"train/a/0.png train/b/1.png {unsorted}")
    assert opened(tmp_path).validation() is None
    with pytest.raises(KdcacheError, match="no labels"):
        open_held_out(tmp_path, "class")
    assert named(held_out(opened(images(tmp_path, "test/a/3.png")))) == {"a/3.png": "a"}


@pytest.mark.parametrize("labels", ["class", "classes", "numbers", "masks", "boxes"])
def test_a_flat_folder_is_unlabelled(tmp_path, labels):
    samples = scan(opened(images(tmp_path, "0.png 1.png"), labels))
    assert (samples.classes, samples.labels.tolist()) == ([], [-1, -1])


@pytest.mark.parametrize(("name", "kind"), [("a.zip", "zip"), ("a.tar.gz", "tar")])
def test_archives_are_named(tmp_path, name, kind):
    (tmp_path / name).write_bytes(b"\xff\xfe")
    for data in (tmp_path, tmp_path / name):
        with pytest.raises(KdcacheError, match=f"{kind} archive.*Unpack"):
            opened(data)


def test_narrow_16_bit_images_stop_until_their_range_is_given(tmp_path):
    pixels = np.array([[7000, 7180, 7900]], np.uint16)
    save(tmp_path / "0.png", pixels)
    for source in (opened(tmp_path), opened([(Image.fromarray(pixels), 0)])):
        with pytest.raises(KdcacheError, match="--pixel-range 7000,7900"):
            scan(source)
    reading = Reading(pixel_range="7000,7900")
    assert Reading.model_validate_json(reading.model_dump_json()) == reading
    source = ImageList([tmp_path / "0.png", pixels], reading)
    canvas = Canvas(size=(1, 3), channels=1, crop_fraction=None)
    for key in scan(source).keys:
        assert to_canvas(source.read(key), canvas, (7000, 7900)).ravel().tolist() == [0, 51, 255]
    save(tmp_path / "1.png", np.array([[0, 60_000]], np.uint16))
    assert len(scan(opened(tmp_path))) == 2
    assert opened(tmp_path).settled().pixel_range == (0, 65535)
    with pytest.raises(ValidationError, match="LOW"):
        Reading(pixel_range="9,3")


def test_images_in_memory_are_made_upright(tmp_path):
    save(tmp_path / "0.jpg", orientation=6)
    with Image.open(tmp_path / "0.jpg") as photo:
        samples = scan(ImageList([photo, np.zeros((3, 4, 5), np.float32)]))
    assert (samples.keys, samples.sizes.tolist()) == (["image 0", "image 1"], [[20, 10], [4, 5]])


def test_a_datasets_labels_may_be_numbers_or_vectors():
    image = np.zeros((4, 4), np.uint8)
    measured, marked = [(image, 0.5), (image, None)], [(image, np.array([1, 0])), (image, [1, 1])]
    np.testing.assert_equal(opened(measured, "numbers").listing.values, [[0.5], [np.nan]])
    assert opened(marked, "classes").listing.values.tolist() == [[1, 0], [1, 1]]
    for data in (measured, marked):
        with pytest.raises(KdcacheError, match="--task regression"):
            scan(opened(data))


def test_a_built_in_test_split_reopens_as_itself():
    source = opened("demo:few")
    assert held_out(source).read("0").tolist() != source.read("0").tolist()
