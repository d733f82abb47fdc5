import json
import pickle

import numpy as np
import pytest

from kdcache import KdcacheError
from kdcache.inputs.image.sources.opening import open_held_out, open_source
from kdcache.inputs.scan import scan
from kdcache.reading import FORMAT_1_READING
from tests.data.files import held_out, images, named, opened, write


def listed(tmp_path, labels, heading="label"):
    rows = "".join(f"{number}.png,{label}\n" for number, label in enumerate(labels))
    return write(tmp_path / "list.csv", f"path,{heading}\n{rows}")


@pytest.mark.parametrize(
    ("name", "text", "reading"),
    [
        ("a.csv", "id,label\n01,cat\n02,dog\n", {}),
        ("a.csv", "Pets\r\n\r\nImage ID;Breed\r\n01;cat\r\n02;dog\r\n", {}),
        ("a.csv", ",image_id,label\n0,01.png,cat\n1,02.png,dog\n", {}),
        ("a.csv", "filename, dog, cat\n01.png, 0, 1\n02.png, 1.0, 0\n", {}),
        ("a.csv", "path,dog,cat\n01.png,FALSE,TRUE\n02.png,TRUE,FALSE\n", {}),
        ("a.txt", "\ufeffmy pets/01.png cat\r\nmy pets\\02.png  dog\r\n", {}),
        ("a.csv", "path,label\n01.png,cat\u00a0\npath,label\n02.png,\u200bdog\n", {}),
        ("a.csv", "path,label\n01.png,cat\n02.png,dog\n", {"label_column": "2"}),
        ("a.csv", "k,a,b\n01,x,cat\n02,y,dog\n", {"path_column": "K", "label_column": "b"}),
        ("a.jsonl", '{"image": "01.png", "label": "cat"}\n{"label": "dog", "image": "02.png"}', {}),
    ],
)
def test_every_form_of_list_gives_the_clean_listing(tmp_path, name, text, reading):
    images(tmp_path / "my pets", "01.png 02.png")
    source = opened(write(tmp_path / name, text), **reading)
    assert named(source) == {"my pets/01.png": "cat", "my pets/02.png": "dog"}
    assert scan(source).classes == ["cat", "dog"]


def test_a_name_in_two_folders_goes_by_the_lists_name_or_stops(tmp_path):
    images(tmp_path, "test/1.png train_images/1.png")
    text = "id,label\n1,cat\n"
    assert named(opened(write(tmp_path / "train.csv", text))) == {"train_images/1.png": "cat"}
    with pytest.raises(KdcacheError, match=r"test/1\.png, train_images/1\.png"):
        named(opened(write(tmp_path / "labels.csv", text)))


def test_words_for_no_label_are_no_class(tmp_path):
    source = opened(listed(tmp_path, ["NA", "2", "-1", "10", "#N/A", "-1.0", "nan"]))
    assert source.listing.classes == ["2", "10"]
    assert source.listing.labels.tolist() == [-1, 0, -1, 1, -1, -1, -1]


@pytest.mark.parametrize(
    ("labels", "advice", "tidied", "written"),
    [
        (["-1", "1"], "--labels-as", ["1"], ["-1", "1"]),
        (["EU", "NA"], "--labels-as", ["EU"], ["EU", "NA"]),
        (["Cat", "cat"], "letter case", ["cat"], ["Cat", "cat"]),
        (["0.5", "2"], "--task regression", ["0.5", "2"], ["0.5", "2"]),
        (["a|b", "a"], "--task multi-label", ["a", "a|b"], ["a", "a|b"]),
    ],
)
def test_doubtful_labels_stop_and_the_option_settles_them(
    tmp_path, labels, advice, tidied, written
):
    path = listed(tmp_path, labels)
    with pytest.raises(KdcacheError, match=f"line [23].*{advice}"):
        named(opened(path))
    assert opened(path, labels_as="tidied").listing.classes == tidied
    assert opened(path, labels_as="written").listing.classes == written


def test_whole_measurements_are_not_classes_but_class_numbers_are(tmp_path):
    with pytest.raises(KdcacheError, match="--task regression"):
        named(opened(listed(tmp_path, [*range(18, 60)] * 5, "age")))
    source = opened(listed(tmp_path, range(100)))
    assert len(source.listing.classes) == 100
    few = open_source(listed(tmp_path, range(7, 100, 7)), "class", source.settled())
    assert len(few.listing.classes) == 14


@pytest.mark.parametrize("heading", ["split", "Subset"])
def test_a_split_column_is_obeyed(tmp_path, heading):
    path = listed(tmp_path, ["a,train", "b,Test", "b,Train", "a,val"], f"label,{heading}")
    source = opened(path)
    assert named(source) == {"0.png": "a", "2.png": "b"}
    assert named(held_out(source)) == named(open_held_out(path, "class")) == {"3.png": "a"}
    assert named(open_held_out(f"{path}#test", "class")) == {"1.png": "b"}
    assert len(named(opened(path, split_column="none"))) == 4
    with pytest.raises(KdcacheError, match="test, train, val"):
        named(opened(f"{path}#tset"))
    with pytest.raises(KdcacheError, match=r"line 3.*--split-column none"):
        named(opened(listed(tmp_path, ["a,train", "b,2"], "label,split")))


def test_format_1_lists_keep_their_keys_and_classes(tmp_path):
    path = listed(tmp_path, ["NA,train", "-1,test", "0.5,test"], "label,split")
    source = open_source(path, "class", FORMAT_1_READING)
    assert named(source) == {"0.png": "NA", "1.png": "-1", "2.png": "0.5"}


@pytest.mark.parametrize(
    ("heading", "labels"),
    [
        ("labels", ["b | a", "b", ""]),
        ("a,b", ["1,1", "0,1", ","]),
        ("a,b", ["1,1", ",1", ","]),
        ("tags", ["a|b|", "b", "NA"]),
    ],
)
def test_several_classes_a_row(tmp_path, heading, labels):
    images(tmp_path, "0.png 1.png 2.png")
    samples = scan(opened(listed(tmp_path, labels, heading), "classes"))
    assert (samples.classes, samples.labels.tolist()) == (["a", "b"], [0, 0, -1])
    np.testing.assert_equal(samples.values, [[1, 1], [0, 1], [np.nan, np.nan]])
    assert samples.subset(np.array([False, True, False])).values.tolist() == [[0, 1]]


@pytest.mark.parametrize("cell", ["a b", '"a,b"', "\"['a']\""])
def test_classes_joined_by_something_else_stop(tmp_path, cell):
    with pytest.raises(KdcacheError, match=r"line 3.*Join them"):
        named(opened(listed(tmp_path, ["a", cell]), "classes"))


def test_numbers_as_excel_saves_them(tmp_path):
    text = "Path;Age;Depth\r\n0.png;1,5;-1\r\n1.png;;2E+03\r\n2.png;NA;\r\n"
    listing = opened(write(tmp_path / "a.csv", text), "numbers").listing
    assert (listing.classes, listing.labels.tolist()) == (["Age", "Depth"], [0, 0, -1])
    np.testing.assert_equal(listing.values, [[1.5, -1], [np.nan, 2000], [np.nan, np.nan]])
    for cell in ('"1,234"', "12%", "inf"):
        with pytest.raises(KdcacheError, match="line 2"):
            named(opened(listed(tmp_path, [cell]), "numbers"))


def test_a_folders_own_list_is_found(tmp_path):
    for split in ("train", "valid"):
        images(tmp_path / "a" / split, "0.png 1.png")
        write(tmp_path / "a" / split / "_classes.csv", "filename, x, y\n0.png, 1, 0\n1.png, 0, 1")
    assert named(opened(tmp_path / "a")) == {"0.png": "x", "1.png": "y"}
    assert named(held_out(opened(tmp_path / "a"))) == {"0.png": "x", "1.png": "y"}
    root = images(tmp_path / "b", "train/0.png test/1.png")
    write(root / "metadata.csv", "file_name,label\ntrain/0.png,x\ntest/1.png,y")
    assert named(opened(root)) == {"train/0.png": "x"}
    assert named(held_out(opened(root))) == {"test/1.png": "y"}
    root = images(tmp_path / "c", "x/0.png y/1.png")
    write(root / "metadata.csv", "file_name,camera\nx/0.png,p\ny/1.png,q")
    assert opened(root).listing.classes == ["x", "y"]


def test_parquet_shards_with_image_bytes(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    content = (images(tmp_path, "0.png") / "0.png").read_bytes()
    features = {"info": {"features": {"label": {"names": ["dog", "cat"]}}}}
    root = tmp_path / "set"
    (root / "data").mkdir(parents=True)
    for name, labels in (("train-0-of-2", [1, 0]), ("train-1-of-2", [-1]), ("test-0-of-1", [1])):
        columns = {"img": [{"bytes": content, "path": None}] * len(labels), "label": labels}
        table = arrow.table(columns, metadata={"huggingface": json.dumps(features)})
        parquet.write_table(table, root / "data" / f"{name}.parquet")
    source = opened(root)
    samples = scan(source)
    assert (samples.classes, samples.labels.tolist()) == (["dog", "cat"], [1, 0, -1])
    assert pickle.loads(pickle.dumps(source)).read(samples.keys[2]) == content
    assert list(named(held_out(source)).values()) == ["cat"]
    parquet.write_table(arrow.table({"path": ["0.png"], "y": [0.25]}), tmp_path / "a.parquet")
    assert scan(opened(tmp_path / "a.parquet", "numbers")).values.tolist() == [[0.25]]
    with pytest.raises(KdcacheError, match="not a whole Parquet"):
        opened(write(tmp_path / "cut.parquet", "PAR1"))


def test_a_list_that_is_all_test_rows_is_scored_on_and_not_trained_on(tmp_path):
    path = listed(tmp_path, ["a,test", "b,test"], "label,split")
    assert named(open_held_out(path, "class")) == {"0.png": "a", "1.png": "b"}
    with pytest.raises(KdcacheError, match="no training split"):
        named(opened(path))


def test_an_id_is_not_a_number_to_learn(tmp_path):
    path = listed(tmp_path, ["7,1.5"], "patient_id,age")
    with pytest.raises(KdcacheError, match=r"patient_id.*--label-column"):
        named(opened(path, "numbers"))
    assert opened(path, "numbers", label_column="age").listing.values.tolist() == [[1.5]]
