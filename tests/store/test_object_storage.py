"""Against a real S3 server on loopback, with dummy keys."""

import errno
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from torch.utils.data import DataLoader

import kdcache
from kdcache import CachedDataset, KdcacheError
from kdcache.disk import LOCK, is_scratch
from kdcache.store.files import RemoteFiles, digest, open_files
from kdcache.store.local_copy import LocalCopy
from tests import texts
from tests.support import STUDENT, assert_matches_teacher, build, files_of

SECRET = "dummy-secret-key"
URL = "s3://bucket/cache.zarr"


@pytest.fixture
def server(monkeypatch, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "KDCACHE_LOCAL_COPY": str(tmp_path / "copy"),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
            yield process
        finally:
            process.kill()


def test_a_cache_on_s3_is_enough_alone_and_an_outage_is_an_error(server, images, tmp_path, capsys):
    options = {"augment": "strong", "embed_images": True}
    assert build(images, URL, views=1, **options)["rows_computed"] == 90
    assert build(images, URL, views=2, **options)["rows_computed"] == 90
    shutil.rmtree(images)
    assert kdcache.inspect(URL)["complete"] and kdcache.verify(URL)["ok"]
    assert assert_matches_teacher(URL, local_copy=0) == 180
    assert not (tmp_path / "copy").exists()
    loader = DataLoader(
        CachedDataset(URL, 16, local_copy=0),
        None,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert sum(map(len, loader)) == 90
    kdcache.distill(URL, STUDENT, tmp_path / "run", epochs=2)
    manifest = fsspec.filesystem("s3", skip_instance_cache=True).cat_file(f"{URL}/manifest.json")
    assert not any(
        SECRET.encode() in content for content in (manifest, *files_of(tmp_path).values())
    )

    copied, direct = (
        CachedDataset(URL, 16, memory=1 << 16, local_copy=size) for size in ("1GB", 0)
    )
    assert sum(map(len, copied)) == sum(map(len, direct)) == 90
    server.kill()
    server.wait()
    assert sum(map(len, copied)) == 90
    with pytest.raises(KdcacheError, match="Cannot reach"):
        list(direct)
    assert SECRET not in "".join(capsys.readouterr())


def test_an_outage_within_an_epoch_is_an_error(server, images, monkeypatch):
    monkeypatch.setattr("kdcache.stream.base.SLAB_BYTES", 1)
    monkeypatch.setattr("kdcache.store.manifest.MAX_CHUNK_ROWS", 4)
    build(images, URL, views=1, feature="stem")
    batches = iter(CachedDataset(URL, 4, memory=1 << 16, local_copy=0))
    next(batches)
    server.kill()
    server.wait()
    with pytest.raises(KdcacheError, match="Cannot reach"):
        list(batches)


def test_a_url_with_a_password_is_refused_without_repeating_it():
    with pytest.raises(KdcacheError, match="password") as refusal:
        kdcache.inspect(f"memory://user:{SECRET}@bucket/cache")
    assert SECRET not in str(refusal.value)


def test_other_fsspec_urls_work(images, tmp_path):
    build(images, f"memory://{tmp_path.name}", views=1)
    assert assert_matches_teacher(f"memory://{tmp_path.name}", local_copy=0) == 90


def test_a_live_builder_elsewhere_is_respected_and_a_dead_one_is_not(images, tmp_path, monkeypatch):
    monkeypatch.setattr("kdcache.store.lease.SECONDS_BETWEEN_BEATS", 0.2)
    files = open_files(f"memory://{tmp_path.name}")
    with files.lock(), pytest.raises(KdcacheError, match="Another kdcache process"):
        build(images, str(files), views=1)
    files.write(LOCK, b"the last beat of a killed builder")
    assert build(images, str(files), views=1)["complete"]
    assert not any(map(is_scratch, files.top_level()))


def race(url, monkeypatch):
    """What two builders meet when both have looked before either writes."""
    ready, decided, turn = threading.Barrier(2), threading.Barrier(2), threading.Lock()
    create = RemoteFiles.create

    def create_together(*arguments):
        ready.wait(30)
        with turn:  # S3 makes the test and the write one step; moto and memory:// do not
            create(*arguments)

    def contend(_):
        try:
            with open_files(url).lock():
                decided.wait(30)
                return [is_scratch(name) for name in open_files(url).top_level()]
        except KdcacheError as error:
            decided.wait(30)
            return str(error)[:23]

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(RemoteFiles, "create", create_together)
        return sorted(pool.map(contend, range(2)), key=str)


@pytest.fixture(params=["memory", "s3"])
def url(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("server")
        return URL
    return f"memory://{tmp_path}"


def test_one_builder_wins_a_free_cache_and_one_wins_a_dead_builders(url, monkeypatch):
    monkeypatch.setattr("kdcache.store.lease.SECONDS_BETWEEN_BEATS", 0.05)
    files = open_files(url)
    for dead in (None, LOCK, f"{LOCK}.9"):
        if dead:
            files.write(dead, b"the last beat of a killed builder")
        assert race(url, monkeypatch) == ["Another kdcache process", [True]]
        assert files.top_level() == []

    files.create("folder/file", b"first")
    files.create("folder/file", b"second")
    assert files.read_whole("folder/file", 10) == b"first"
    assert [files.names_in(name) for name in ("folder", "absent", "folder/file")] == [
        ["file"],
        [],
        [],
    ]
    assert open_files(f"{url}/folder/file").top_level() == ["file"]


@pytest.mark.parametrize("successor_has_ended", [False, True])
def test_a_builder_that_lost_its_lease_stops_writing(tmp_path, monkeypatch, successor_has_ended):
    first, second = (open_files(f"memory://{tmp_path}") for _ in range(2))
    stalled, successor = first.lock(), second.lock()
    monkeypatch.setattr("kdcache.store.lease.SECONDS_BETWEEN_BEATS", 3600)
    stalled.__enter__()
    time.sleep(0.1)  # its heart is now waiting out the hour
    monkeypatch.setattr("kdcache.store.lease.SECONDS_BETWEEN_BEATS", 0.01)
    successor.__enter__()
    second.write("file", b"second")
    if successor_has_ended:
        successor.__exit__(None, None, None)
    with pytest.raises(KdcacheError, match="took it over"):
        first.write("file", b"first")
    with pytest.raises(KdcacheError, match="took it over"):
        first.remove("file")
    stalled.__exit__(None, None, None)
    if not successor_has_ended:
        time.sleep(0.05)
        second.write("file", b"second")
        successor.__exit__(None, None, None)
    assert second.top_level() == ["file"] and second.read_whole("file", 10) == b"second"


def test_a_builder_that_wakes_during_a_takeover_keeps_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr("kdcache.store.lease.SECONDS_BETWEEN_BEATS", 0.01)
    files, create = open_files(f"memory://{tmp_path}"), RemoteFiles.create
    files.write(LOCK, b"asleep")

    def wake_and_create(*arguments):
        files.write(LOCK, b"awake")
        create(*arguments)

    monkeypatch.setattr(RemoteFiles, "create", wake_and_create)
    with pytest.raises(KdcacheError, match="Another kdcache process"), files.lock():
        pass
    assert files.top_level() == [LOCK]


def test_a_server_without_conditional_writes_can_still_be_locked(tmp_path, monkeypatch):
    backend = fsspec.get_filesystem_class("memory")
    pipe_file = backend.pipe_file

    def unconditional(self, path, value, mode="overwrite"):
        if mode == "create":
            raise OSError(errno.ENOSYS, "NotImplemented")
        pipe_file(self, path, value)

    monkeypatch.setattr(backend, "pipe_file", unconditional)
    files = open_files(f"memory://{tmp_path}")
    with files.lock():
        assert files.top_level() == [LOCK]


def test_local_read_errors_name_the_file(tmp_path, monkeypatch):
    files = open_files(tmp_path)
    files.write("folder/file", b"content")
    assert [files.names_in(name) for name in ("folder", "absent", "folder/file")] == [
        ["file"],
        [],
        [],
    ]
    with pytest.raises(KdcacheError, match=r"Cannot read .*folder"):
        files.read("folder", 0, 1)

    def refuse(*_, **__):  # chmod would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    for call in (lambda: files.read_whole("folder/file", 10), files.top_level):
        with monkeypatch.context() as patch, pytest.raises(KdcacheError, match="Permission denied"):
            patch.setattr(Path, "open", refuse)
            patch.setattr(Path, "iterdir", refuse)
            call()


def test_the_local_copy_keeps_to_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("KDCACHE_LOCAL_COPY", str(tmp_path))
    chunks = [bytes([number]) * 100 for number in range(4)]
    first, second = LocalCopy(250, job=1), LocalCopy(250, job=2)
    for chunk in chunks[:3]:
        first.put(chunk)
    second.put(chunks[3])
    assert [second.get(digest(chunk)) for chunk in chunks] == [None, chunks[1], None, chunks[3]]
    (tmp_path / f"{digest(chunks[1])}.chunk").write_bytes(chunks[0])
    assert second.get(digest(chunks[1])) is None


def test_text_is_cached_and_distilled_without_its_files(server, tmp_path):
    data, model = (
        texts.write_reviews(tmp_path / "data"),
        texts.bert(tmp_path / "model", weights=True),
    )
    options = {"task": "text-embedding", "ignore_labels": True, "max_length": 24}
    for cache in (URL, tmp_path / "local"):
        kdcache.build_cache(model, data, cache, **options)
    shutil.rmtree(data)
    remote, local = (
        kdcache.distill(cache, model, tmp_path / name, student_layers=1, epochs=1)["epochs"][0]
        for cache, name in ((URL, "a"), (tmp_path / "local", "b"))
    )
    assert remote["loss"] == pytest.approx(local["loss"])
