import json

import numpy as np
import pytest

from kdcache import KdcacheError
from kdcache.inputs.image.sources.opening import open_source
from kdcache.inputs.scan import scan
from kdcache.reading import FORMAT_1_READING
from kdcache.specs import BOXES, IGNORED_BOXES, MASKS
from tests.data.files import STORED, held_out, images, opened, save, write

SIZE = (10, 20)
MASK = np.zeros(SIZE, np.uint8)
MASK[1:4, 2:8] = 1
EDGES = [0.1, 0.1, 0.4, 0.4]  # of the object in MASK


def first(source, plane):
    return source.annotations(scan(source).keys[0], SIZE)[plane]


def scene(root, mask, name="0"):
    save(root / f"images/{name}.png")
    save(root / f"masks/{name}.png", mask)
    return root


def xml(*objects, size=SIZE):
    """Each object is its name, its difficulty and four edges."""
    tags = ("xmin", "ymin", "xmax", "ymax")
    text = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>"
        + "".join(f"<{tag}>{edge}</{tag}>" for tag, edge in zip(tags, edges, strict=True))
        + "</bndbox></object>"
        for name, difficult, *edges in objects or [("cat", 0, 3, 2, 8, 4)]
    )
    stated = f"<size><height>{size[0]}</height><width>{size[1]}</width></size>"
    return f"<annotation>{stated}{text}</annotation>"


def coco(path, crowds=(0,), number=int):
    save(path.parent / "0.png")
    box = [number(value) for value in (2, 1, 6, 3)]
    document = {
        "images": [{"id": 5, "file_name": "0.png", "height": number(10), "width": number(20)}],
        "categories": [
            {"id": 0, "name": "pets"},
            {"id": 1, "name": "cat", "supercategory": "pets"},
        ],
        "annotations": [
            {"image_id": number(5), "category_id": number(1), "bbox": box, "iscrowd": number(crowd)}
            for crowd in crowds
        ],
    }
    return write(path, json.dumps(document))


@pytest.mark.parametrize(
    ("image", "mask", "values"),
    [
        ("images/a.png", "masks/a.png", MASK * 255),
        ("images/a.png", "masks/A.PNG", MASK.astype(bool)),
        ("images/a.png", "masks/a_mask.png", np.dstack([MASK] * 3)),
        ("a.jpg", "a_mask.png", MASK),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png", MASK),
    ],
)
def test_every_form_of_mask_gives_the_clean_one(tmp_path, image, mask, values):
    save(tmp_path / image)
    save(tmp_path / mask, values)
    source = opened(tmp_path, "masks")
    assert (source.listing.classes, source.numbers_are_meant) == (["0", "1"], True)
    assert source.listing.labels.tolist() == [0]
    np.testing.assert_equal(first(source, MASKS), MASK)
    write(tmp_path / "classes.txt", "\ufeffsky\r\n\r\nred\u00a0car \r\n")
    assert opened(tmp_path, "masks").listing.classes == ["sky", "red car"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_dict.csv", "name,r,g,b\nsky, 0, 0, 9\nVoid,1,1,1\nlane 2,200,0,0\n"),
        ("label_colors.txt", "0 0 9\tsky\n200 0 0\tlane 2\n"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nsky:0,0,9::\nlane 2:200,0,0::\n"),
    ],
)
def test_colours_need_their_table(tmp_path, name, text):
    scene(tmp_path, np.array([(0, 0, 9), (200, 0, 0)], np.uint8)[MASK])
    with pytest.raises(KdcacheError, match=r"colours\.txt"):
        scan(opened(tmp_path, "masks"))
    write(tmp_path / name, text)
    assert opened(tmp_path, "masks").listing.classes == ["sky", "lane 2"]
    np.testing.assert_equal(first(opened(tmp_path, "masks"), MASKS), MASK)


def test_the_training_masks_settle_what_255_means(tmp_path):
    scene(tmp_path / "train", np.where(MASK, 255, np.eye(*SIZE)).astype(np.uint8))
    scene(tmp_path / "val", MASK * 255)
    np.testing.assert_equal(first(held_out(opened(tmp_path, "masks")), MASKS), MASK * 255)
    old = open_source(tmp_path / "val", "masks", FORMAT_1_READING)
    np.testing.assert_equal(first(old, MASKS), MASK * 255)
    assert old.annotation_hashes(["0.png"]) != opened(old.location, "masks").annotation_hashes(
        ["0.png"]
    )


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([MASK, MASK * 255], "--mask-255 class"),
        ([MASK * 128, MASK * 255], "shades of grey"),
        ([np.full(SIZE, 255, np.uint8)], "nothing to learn"),
        ([MASK[:, :10]], "mask of 10x10"),
    ],
)
def test_doubtful_masks_stop(tmp_path, masks, message):
    for number, mask in enumerate(masks):
        scene(tmp_path, mask, number)
    with pytest.raises(KdcacheError, match=message):
        scan(opened(tmp_path, "masks"))


def test_splits_inside_a_layout_of_masks(tmp_path):
    for name in ("training/a", "validation/b"):
        source = opened(scene(tmp_path / "one", MASK, name), "masks")
    assert (source.listing.keys, held_out(source).listing.keys) == (
        ["training/a.png"],
        ["validation/b.png"],
    )
    for name, split in (("a", "train"), ("b", "val")):
        write(scene(tmp_path / "two", MASK, name) / f"ImageSets/Segmentation/{split}.txt", name)
    source = opened(tmp_path / "two", "masks")
    assert (source.listing.keys, held_out(source).listing.keys) == (["a.png"], ["b.png"])


def test_masks_in_an_unknown_place_are_not_taken_for_no_masks(tmp_path):
    with pytest.raises(KdcacheError, match="train_masks looks like masks"):
        scan(opened(images(tmp_path, "train/0.png test/1.png train_masks/0.png"), "masks"))


@pytest.mark.parametrize("frame", ["stored", "upright"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_annotations_follow_the_exif_rotation(tmp_path, orientation, frame):
    drawn = np.ascontiguousarray(STORED[orientation](MASK)) if frame == "stored" else MASK
    save(tmp_path / "images/0.jpg", np.ascontiguousarray(STORED[orientation](MASK)), orientation)
    save(tmp_path / "masks/0.png", drawn)
    rows, columns = np.nonzero(drawn)
    edges = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) + 1
    write(tmp_path / "annotations/0.xml", xml(("cat", 0, *edges), size=drawn.shape))
    reading = {}
    if orientation < 5:  # the size is the same either way
        with pytest.raises(KdcacheError, match="--annotation-frame"):
            scan(opened(tmp_path, "boxes"))
        reading = {"annotation_frame": frame}
    np.testing.assert_equal(first(opened(tmp_path, "masks", **reading), MASKS), MASK)
    np.testing.assert_allclose(
        first(opened(tmp_path, "boxes", **reading), BOXES), [[*EDGES, 1]], 1e-6
    )


@pytest.mark.parametrize(
    ("image", "note"),
    [("a.png", "a.xml"), ("images/a.png", "annotations/A.XML"), ("train/a.png", "train/a.xml")],
)
def test_voc_layouts_with_a_difficult_object(tmp_path, image, note):
    save(tmp_path / image)
    write(tmp_path / note, xml(("cat", 0, "3.0", 2, 8, 4), ("dog", 1, 1, 1, 20, 10)))
    source = opened(tmp_path, "boxes")
    np.testing.assert_allclose(first(source, BOXES), [[*EDGES, 1]], 1e-6)
    assert first(source, IGNORED_BOXES).tolist() == [[0, 0, 1, 1, 2, 0]]


def test_a_missing_annotation_is_not_an_empty_one(tmp_path):
    write(images(tmp_path, "a.png b.png") / "a.xml", xml())
    with pytest.raises(KdcacheError, match=r"b\.png.*--missing-annotations"):
        scan(opened(tmp_path, "boxes"))
    for meaning, label in (("empty", 0), ("unlabelled", -1)):
        source = opened(tmp_path, "boxes", missing_annotations=meaning)
        assert scan(source).labels.tolist() == [0, label]
        assert source.annotations("b.png", SIZE)[IGNORED_BOXES].tolist() == [[-1] * 6]
    before = source.annotation_hashes(["a.png"])
    write(tmp_path / "a.xml", xml(("cat", 0, 3, 2, 9, 4)))
    assert (
        opened(tmp_path, "boxes", missing_annotations="empty").annotation_hashes(["a.png"])
        != before
    )


def test_trainval_is_validated_by_test(tmp_path):
    for name, split in (("a", "trainval"), ("a", "val"), ("b", "test")):
        save(tmp_path / f"JPEGImages/{name}.png")
        write(tmp_path / f"Annotations/{name}.xml", xml())
        chosen = write(tmp_path / f"ImageSets/Main/{split}.txt", name)
    assert opened(tmp_path, "boxes").listing.keys == ["a.png"]
    assert held_out(opened(tmp_path, "boxes")).listing.keys == ["b.png"]
    assert opened(chosen, "boxes").listing.keys == ["b.png"]


@pytest.mark.parametrize("number", [int, str, float])
def test_a_roboflow_export_with_a_crowd(tmp_path, number):
    for split in ("train", "valid"):
        path = coco(tmp_path / split / "_annotations.coco.json", (0, 1), number)
    for source in (opened(tmp_path, "boxes"), held_out(opened(tmp_path, "boxes"))):
        assert source.listing.classes == ["__background__", "cat"]
        np.testing.assert_allclose(first(source, BOXES), [[*EDGES, 1]], 1e-6)
        np.testing.assert_allclose(first(source, IGNORED_BOXES), [[*EDGES, 1, 1]], 1e-6)
    assert open_source(path, "boxes", FORMAT_1_READING).listing.classes[1:] == ["pets", "cat"]


def test_boxes_that_are_all_crowds_stop(tmp_path):
    with pytest.raises(KdcacheError, match="iscrowd"):
        scan(opened(coco(tmp_path / "a.json", (1,)), "boxes"))


@pytest.mark.parametrize(
    ("settings", "folder", "line"),
    [
        ("path: /elsewhere\ntrain: images/t\nval: images/v", "{kind}/{split}", "1 .25 .25 .3 .3"),
        (
            "train: ../t/images\nval: ../v/images\ntest: ../x",
            "{split}/{kind}",
            "1 .1 .1 .4 .2 .3 .4",
        ),
    ],
)
def test_yolo(tmp_path, settings, folder, line):
    for split in "tv":
        save(tmp_path / folder.format(kind="images", split=split) / "a.b.png")
        note = write(tmp_path / folder.format(kind="labels", split=split) / "a.b.txt", line)
    with pytest.raises(KdcacheError, match=r"data\.yaml"):
        opened(tmp_path, "boxes")
    write(tmp_path / "data.yaml", f"{settings}\nnames: [yes, no]")
    for source in (opened(tmp_path, "boxes"), held_out(opened(tmp_path / "data.yaml", "boxes"))):
        assert source.listing.classes == ["__background__", "yes", "no"]
        np.testing.assert_allclose(first(source, BOXES), [[*EDGES, 2]], 1e-6)
    for bad in ("2 .5 .5 .1 .1", "0 50 50 10 10", "0 .5 .5", "cat .5 .5 .1 .1"):
        write(note, f"\n{bad}")
        with pytest.raises(KdcacheError, match="line 2"):
            opened(tmp_path, "boxes").validation()


def test_a_few_yolo_images_may_lack_a_file_but_not_many(tmp_path):
    for name in "abc":
        write(images(tmp_path, f"images/{name}.png") / f"labels/{name}.txt", "0 .5 .5 .2 .2")
    write(images(tmp_path, "images/d.png") / "data.yaml", "train: images\nnames: {0: cat}")
    assert opened(tmp_path, "boxes").listing.labels.tolist() == [0, 0, 0, 0]
    with pytest.raises(KdcacheError, match="--missing-annotations"):
        scan(opened(images(tmp_path, "images/e.png"), "boxes"))
