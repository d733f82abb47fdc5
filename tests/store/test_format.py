import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kdcache
from kdcache import KdcacheError
from kdcache.store import manifest as manifests
from kdcache.store.files import digest
from kdcache.store.manifest import Manifest, unseal
from tests.support import build, files_of, rows_of

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"


def resealed(body):
    body = {key: value for key, value in body.items() if key != "checksum"}
    checksum = digest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    return json.dumps(body | {"checksum": checksum})


def edited(cache, tmp_path, change):
    copy = shutil.copytree(cache, tmp_path / "copy")
    body = json.loads((copy / "manifest.json").read_text())
    change(body)
    (copy / "manifest.json").write_text(resealed(body))
    return copy


def test_the_documented_plain_zarr_reader_gives_the_same_rows(cache, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "format.md").read_text(), re.S)[1]
    shutil.copytree(cache, tmp_path / "cache.zarr")
    monkeypatch.chdir(tmp_path)
    read = {}
    exec(code.replace("layer4", "stem"), read)
    expected = rows_of(cache, features=["stem:map"])[read["key"], read["view"]]
    np.testing.assert_array_equal(read["logits"], expected[1])
    np.testing.assert_allclose(read["feature"], expected[2], atol=1e-6)


def test_format_1_still_opens_whole(tmp_path):
    expected = np.load(FORMAT_1 / "expected.npz")
    assert kdcache.verify(FORMAT_1 / "cache.zarr")["ok"]
    rows = [row for _, row in sorted(rows_of(FORMAT_1 / "cache.zarr").items())]
    for number, tensors in enumerate(zip(*rows, strict=True)):
        np.testing.assert_allclose(torch.stack(tensors), expected[f"arr_{number}"], atol=1e-4)
    with torch.no_grad():
        logits = kdcache.load_student(FORMAT_1 / "run")(torch.from_numpy(expected["arr_0"]))
    np.testing.assert_allclose(logits, expected["student"], atol=1e-4)
    assert kdcache.distill(FORMAT_1 / "cache.zarr", "convnet-2", tmp_path / "run", epochs=1)[
        "epochs"
    ]


def test_a_newer_format_is_refused_by_its_version(cache, images, tmp_path):
    copy = edited(cache, tmp_path, lambda body: body.update(format=3, novelty=1))
    before = files_of(copy)
    for attempt in (kdcache.inspect, kdcache.CachedDataset, lambda path: build(images, path)):
        with pytest.raises(KdcacheError, match="format version 3"):
            attempt(copy)
    assert files_of(copy) == before


@pytest.mark.parametrize("kind", ["factory", "folder"])
def test_code_that_a_cache_names_is_not_run(cache, tmp_path, kind):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    named = {"kind": kind, "location": f"{tmp_path}/code.py:make", "relative_location": None}
    with pytest.raises(KdcacheError, match="--data"):
        kdcache.CachedDataset(edited(cache, tmp_path, lambda body: body["data"].update(named)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_code", [True, False])
def test_code_that_a_run_names_is_not_run(tmp_path, is_code):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    body = json.loads((run / "run.json").read_text())
    body["architecture"] |= {"name": f"{tmp_path}/code.py:make", "is_code": is_code}
    (run / "run.json").write_text(json.dumps(body))
    with pytest.raises(KdcacheError, match="--model"):
        kdcache.load_student(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("field", "value"), [("path", "../outside"), ("shape", [10**6, 10**6])])
def test_a_path_that_escapes_or_a_huge_row_is_refused(cache, tmp_path, field, value):
    copy = edited(
        cache, tmp_path, lambda body: body["ready"]["arrays"]["logits"].update({field: value})
    )
    with pytest.raises(KdcacheError, match="is not valid"):
        kdcache.CachedDataset(copy)


def test_a_builder_does_not_write_through_a_link(cache, shared, tmp_path):
    copy, outside = shutil.copytree(cache, tmp_path / "copy"), tmp_path / "outside"
    (copy / "commits").rename(outside)
    (copy / "commits").symlink_to(outside)
    before = files_of(outside)
    with pytest.raises(KdcacheError, match="outside the cache"):
        build(shared / "images", copy, views=3)
    assert files_of(outside) == before


def test_an_oversized_manifest_is_refused_unread(cache, tmp_path):
    copy = shutil.copytree(cache, tmp_path / "copy")
    with (copy / "manifest.json").open("ab") as file:
        file.truncate(manifests.MAX_JSON_BYTES + 1)
    with pytest.raises(KdcacheError, match="over the limit"):
        kdcache.inspect(copy)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data())
def test_the_parser_gives_a_manifest_or_a_clear_error(data):
    body = node = json.loads((FORMAT_1 / "cache.zarr" / "manifest.json").read_text())
    key = data.draw(st.sampled_from(sorted(node)))
    while isinstance(node[key], dict) and node[key] and data.draw(st.integers(0, 3)):
        node = node[key]
        key = data.draw(st.sampled_from(sorted(node)))
    node[key] = data.draw(JSON)
    content = data.draw(
        st.just(resealed(body).encode()) | st.binary() | JSON.map(lambda v: json.dumps(v).encode())
    )
    try:
        assert isinstance(unseal(Manifest, content, "the file"), Manifest)
    except KdcacheError as error:
        assert "the file" in str(error)
