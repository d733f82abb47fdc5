import io
import shutil
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

import kdcache
from kdcache import KdcacheError
from kdcache.config import BuildOptions
from kdcache.inputs.image.decoding import measure, read_orientation, to_canvas
from kdcache.inputs.image.sources.opening import open_source
from kdcache.inputs.scan import scan
from kdcache.inputs.source import UnreadableError
from kdcache.specs import Canvas
from tests.support import CLASSES, build, make_images

CANVAS = Canvas(size=(12, 20), channels=3, crop_fraction=None)
RAMP = np.add.outer(np.arange(24) * 4, np.arange(40) * 3).astype(np.uint8)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def assert_looks_like_the_ramp(content):
    clean = to_canvas(encoded(Image.fromarray(RAMP)), CANVAS)
    assert np.abs(to_canvas(content, CANVAS).astype(int) - clean).mean() < 2
    assert measure(content)[:2] == RAMP.shape


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("P", "PNG"),
        ("LA", "PNG"),
        ("RGBA", "PNG"),
        ("CMYK", "JPEG"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("L", "TIFF"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
    ],
)
def test_every_colour_type_gives_the_same_pixels(mode, kind):
    image = (
        Image.fromarray(RAMP.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(RAMP).convert(mode)
    )
    assert_looks_like_the_ramp(encoded(image, kind))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, kind):
    stored = [
        RAMP,
        RAMP[:, ::-1],
        RAMP[::-1, ::-1],
        RAMP[::-1],
        RAMP.T,
        np.rot90(RAMP),
        RAMP[::-1, ::-1].T,
        np.rot90(RAMP, -1),
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(Image.fromarray(stored[orientation - 1]), kind, exif=exif)
    assert_looks_like_the_ramp(content)
    assert read_orientation(content) == (orientation, RAMP.shape)


def test_transparency_is_white_and_one_pixel_is_enough():
    assert (to_canvas(encoded(Image.new("RGBA", (1, 1), (9, 9, 9, 0))), CANVAS) == 255).all()


def test_a_huge_image_is_refused_from_its_header():
    header = bytearray(encoded(Image.new("L", (1, 1)), "BMP"))
    header[18:26] = struct.pack("<ii", 60_000, 60_000)
    with pytest.raises(UnreadableError, match="over the limit"):
        measure(bytes(header))


def test_a_cluttered_folder_reads_as_a_clean_one(images, tmp_path):
    clean = scan(open_source(images))
    root = tmp_path / "my données"
    train = shutil.copytree(images, root / "train")
    make_images(root / "val", 6, seed=1)
    for name in (
        ".DS_Store",
        "a_red/Thumbs.db",
        "a_red/._0.jpg",
        "__MACOSX/x.png",
        "b_green/.ipynb_checkpoints/x.png",
        "notes/read me.txt",
    ):
        (train / name).parent.mkdir(exist_ok=True)
        (train / name).write_text("clutter")
    (train / "a_red/deeper").mkdir()
    (train / "a_red/0-000.png").rename(train / "a_red/deeper/é 1.JPG")
    (train / "a_red/loop").symlink_to(train)
    shutil.rmtree(train / "c_blue")
    (train / "c_blue").symlink_to(images / "c_blue")
    source = open_source(root)
    found = scan(source)
    assert found.classes == list(CLASSES)
    assert sorted(zip(found.hashes, found.labels, strict=True)) == sorted(
        zip(clean.hashes, clean.labels, strict=True)
    )
    assert len(source.validation().listing.keys) == 6


def test_train_is_a_class_among_other_classes(images):
    (images / "a_red").rename(images / "train")
    assert open_source(images).listing.classes == ["b_green", "c_blue", "train"]


def test_validation_labels_are_matched_by_name(images, tmp_path):
    val = make_images(tmp_path / "val", 12, seed=1)
    shutil.rmtree(val / "a_red")
    (val / "a_red").mkdir()
    for folder, form in ((images, "NFC"), (val, "NFD")):
        (folder / "c_blue").rename(folder / unicodedata.normalize(form, "c_blüe"))
    assert open_source(val).listing.classes == open_source(images).listing.classes[1:]
    (val / "b_green").rename(val / "stranger")
    with pytest.raises(KdcacheError, match="stranger"):
        build(images, tmp_path / "other", val=val)


def test_unreadable_images_are_all_named_first(images, tmp_path):
    (images / "a_red/empty.jpg").touch()
    (images / "b_green/cut.jpg").write_bytes(encoded(Image.fromarray(RAMP), "JPEG")[:-60])
    with pytest.raises(KdcacheError, match=r"(?s)empty\.jpg.*cut\.jpg.*--skip-unreadable"):
        build(images, tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    assert build(images, tmp_path / "cache", views=1, skip_unreadable=True)["samples"] == 90
    assert kdcache.inspect(tmp_path / "cache")["data"]["unreadable"] == [
        "a_red/empty.jpg",
        "b_green/cut.jpg",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/a b.png,cat\nx/c.png,\nx/d.png,dog\n",
        "\ufeffPath;Label\r\nx\\a b.png;cat\r\n;\r\n\r\nx\\c.png;\r\nx\\d.png; dog \r\n",
        "My list, 2026\n\nID,Class Name,File Name\n1,cat,x/a b.png\n2,,x/c.png\n3,dog,x/d.png",
        'sep=,\n"x/a b.png","cat"\nx/c.png\nx/d.png,dog,,\n',
        "x/a b.png\tcat\nx/c.png\t\nx/d.png\tdog\n",
    ],
)
def test_csv_files_as_people_save_them(tmp_path, text):
    (tmp_path / "list.csv").write_text(text, encoding="utf-8", newline="")
    listing = open_source(tmp_path / "list.csv").listing
    assert (listing.keys, listing.classes) == (["x/a b.png", "x/c.png", "x/d.png"], ["cat", "dog"])
    assert listing.labels.tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    "last",
    [
        b"b.png,caf\xe9",
        b"a.png,dog",
        b"b.png,Cat",
        b",cat",
        b"b.png,cat,extra",
        b"Total,2",
        b'b.png,"dog\nc.png,cat',
    ],
)
def test_an_ambiguous_csv_names_its_line(tmp_path, last):
    (tmp_path / "list.csv").write_bytes(b"path,label\na.png,cat\n" + last)
    with pytest.raises(KdcacheError, match=r"line [34]"):
        scan(open_source(tmp_path / "list.csv"))


def test_toml_as_windows_saves_it(tmp_path):
    config = tmp_path / "config.toml"
    config.write_bytes(b"\xef\xbb\xbfViews = 3\r\n\r\nimage-size = 16\r\nweights = 'a\\b.pt'\r\n")
    options = BuildOptions.parse({"config": config, "image_size": 8})
    assert (options.views, options.image_size, options.weights) == (3, (8, 8), ("a\\b.pt",))
    for text, message in (
        ('\nweights = "C:\\Users"', "line 2"),
        ('weights = "a\\temp"', "single quotes"),
        ("veiws = 2", "views"),
    ):
        config.write_text(text)
        with pytest.raises(KdcacheError, match=message):
            BuildOptions.parse({"config": config})


def test_a_dataset_with_a_random_transform_or_normalised_pixels_is_refused(tmp_path):
    class Random:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return torch.rand(3, 8, 8), 0

    with pytest.raises(KdcacheError, match="random transforms"):
        build(Random(), tmp_path / "cache")
    with pytest.raises(KdcacheError, match="--normalize"):
        build([(-torch.ones(3, 8, 8), 0)], tmp_path / "cache")


def test_mnist_is_read_with_its_test_split(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split, count in (("train", 20), ("t10k", 10)):
        pixels = np.random.default_rng(count).bytes(count * 784)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 28, 28) + pixels
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(range(10)) * (count // 10)
        )
    run = kdcache.train("convnet-8", f"mnist:{tmp_path}", tmp_path / "run", epochs=1)
    assert (run["parameters"], run["epochs"][0]["samples"]) == (25_146, 20)
    assert kdcache.evaluate(tmp_path / "run", f"mnist:{tmp_path}")["samples"] == 10
