import json
import sys

import pytest
import torch

import kdcache
from tests import texts, zoo
from tests.support import assert_same_rows, build, make_photos, rows_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [16, 96])
@pytest.mark.parametrize("augment", ["shift-flip", "strong"])
@pytest.mark.parametrize(("built_on", "read_on"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_cache_replays_on_the_other_device(images, tmp_path, built_on, read_on, augment, size):
    options = {
        "views": 2,
        "augment": augment,
        "image_size": size,
        "precision": "fp32",
        "logits": "top2",
    }
    build(images, tmp_path / "cache", device=built_on, feature="body", **options)
    teacher = zoo.teacher().eval().to(read_on)
    for batch in kdcache.CachedDataset(tmp_path / "cache", 16, device=read_on):
        with torch.no_grad():
            maps = teacher.body(teacher.stem(batch.images).relu())
            torch.testing.assert_close(batch.logits, teacher(batch.images), atol=0.05, rtol=0)
        torch.testing.assert_close(batch.features["body:map"], maps, atol=0.02, rtol=0)


@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
def test_mixed_precision_builds_and_trains(images, tmp_path, precision):
    teacher, options = zoo.teacher(), {"device": "cuda", "precision": precision}
    build(images, tmp_path / "cache", teacher, feature="body", **options)
    assert next(teacher.parameters()).is_cpu
    assert kdcache.verify(tmp_path / "cache", teacher, device="cpu")["ok"]
    losses = ["kd", "ce", "fitnet=1", "rkd=1"]
    run = kdcache.distill(
        tmp_path / "cache",
        "convnet-8",
        tmp_path / "run",
        val=images,
        epochs=20,
        loss=losses,
        **options,
    )
    assert run["top1"] > 95


def test_running_out_of_gpu_memory_halves_the_batch(images, tmp_path):
    def allocate(module, inputs):
        if len(inputs[0]) > 10:
            torch.empty(1 << 42, device="cuda")

    teacher = zoo.teacher()
    teacher.register_forward_pre_hook(allocate)
    build(images, tmp_path / "cache", teacher, views=1, device="cuda", precision="fp32")
    assert kdcache.verify(tmp_path / "cache", zoo.teacher())["ok"]


def test_a_step_never_waits_for_the_gpu(images, tmp_path, monkeypatch):
    from kdcache.training.tally import Tally

    check = Tally.check

    def end_watching(tally, position):
        torch.cuda.set_sync_debug_mode("default")
        check(tally, position)

    def watch_from_the_second_step(device, seed, epoch, step, rank):
        torch.cuda.set_sync_debug_mode("error" if step else "default")

    build(images, tmp_path / "cache", augment="strong", feature="body", device="cuda")
    monkeypatch.setattr("kdcache.stream.base.SLAB_BYTES", 1)
    monkeypatch.setattr("kdcache.training.loop.seed_step", watch_from_the_second_step)
    monkeypatch.setattr(Tally, "check", end_watching)
    try:
        losses = ["ce", "dkd", "fitnet", "at", "rkd"]
        run = kdcache.distill(
            tmp_path / "cache",
            "convnet-8",
            tmp_path / "run",
            epochs=2,
            batch_size=8,
            loss=losses,
            device="cuda",
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(run["epochs"]) == 2


def test_images_that_do_not_fit_on_the_gpu_are_kept_on_the_host(cache, monkeypatch):
    from kdcache.inputs.pool import Decoder

    decoded, decode = [], Decoder.decode_for
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (4 * 10_000, 1 << 30))
    monkeypatch.setattr(Decoder, "decode_for", lambda *call: decoded.append(1) or decode(*call))
    on_gpu, on_cpu = (kdcache.CachedDataset(cache, 16, device=x) for x in ("cuda", "cpu"))
    for _ in range(2):
        decoded.clear()
        for ours, theirs in zip(on_gpu, on_cpu, strict=True):
            torch.testing.assert_close(ours.images.cpu(), theirs.images, atol=1e-3, rtol=0)
    assert not decoded


@pytest.mark.parametrize("task", ["text-classification", "text-embedding", "causal-lm"])
def test_text_builds_and_trains_in_mixed_precision(tmp_path, task):
    is_lm, options = task == "causal-lm", {"device": "cuda", "precision": "auto"}
    model = (texts.language_model if is_lm else texts.bert)(tmp_path / "model", weights=True)
    settings = json.loads((model / "config.json").read_text()) | {"attn_implementation": "eager"}
    (model / "config.json").write_text(json.dumps(settings))
    data = (texts.write_prose if is_lm else texts.write_reviews)(tmp_path / "data")
    own = {"head": "probe"} if task == "text-classification" else {"ignore_labels": True}
    own |= {"task": task, "max_length": 24, "recipe": "transformer"}
    kdcache.build_cache(model, data, tmp_path / "cache", **own, **options)
    assert kdcache.verify(tmp_path / "cache", model, device="cpu")["ok"]
    run = kdcache.distill(tmp_path / "cache", model, tmp_path / "run", epochs=3, lr=3e-3, **options)
    assert run["epochs"][-1]["loss"] < run["epochs"][0]["loss"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("embed", [False, True])
def test_a_dataset_serves_each_rank_on_its_own_gpu(images, tmp_path, monkeypatch, embed):
    build(images, tmp_path / "cache", views=1, augment="strong", embed_images=embed)
    monkeypatch.setenv("LOCAL_RANK", "1")
    for batch in kdcache.CachedDataset(tmp_path / "cache", 16, device="cuda"):
        tensors = (batch.images, batch.logits, batch.labels, *batch.features.values())
        assert {tensor.device for tensor in tensors} == {torch.device("cuda:1")}


def test_embedded_photos_build_and_replay_on_a_gpu(tmp_path):
    photos, teacher = make_photos(tmp_path / "photos"), zoo.teacher()
    options = {"image_size": 112, "views": 2, "embed_images": True, "precision": "fp32"}
    built = build(photos, tmp_path / "cache", teacher, device="cuda", **options)
    assert built["arrays"]["pixels"]["encoding"] == "jpeg"
    assert kdcache.verify(tmp_path / "cache", teacher, device="cuda")["largest_difference"] < 0.01


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_processes_decode_what_threads_do(tmp_path, monkeypatch):
    from kdcache.processes import Crew

    photos, filled, fill = make_photos(tmp_path / "photos", 150, size=(120, 130)), [], Crew.fill
    options = {"image_size": 112, "views": 2, "embed_images": True, "precision": "fp32"}
    build(photos, tmp_path / "threads", zoo.teacher(), device="cuda", **options)
    monkeypatch.setattr("kdcache.inputs.pool._SAMPLES_TO_FORK_FOR", 1)
    monkeypatch.setattr("kdcache.processes._FEWEST_CORES", 1)
    monkeypatch.setattr(Crew, "fill", lambda *call: filled.append(fill(*call)) or filled[-1])
    build(photos, tmp_path / "processes", zoo.teacher(), device="cuda", **options)
    assert filled and all(filled)
    assert_same_rows(rows_of(tmp_path / "threads"), rows_of(tmp_path / "processes"), 1e-3)


def test_a_student_is_pruned_and_trained_for_int8_in_mixed_precision(stripes, tmp_path):
    options = {"prune": 0.3, "quantize": "int8", "epochs": 3, "batch_size": 32, "device": "cuda"}
    run = kdcache.distill(stripes / "cache", stripes / "teacher", tmp_path / "run", **options)
    for device in ("cuda", "cpu"):
        score = kdcache.evaluate(tmp_path / "run", stripes / "data", device=device)["top1"]
        assert 60 < score == pytest.approx(run["top1"], abs=3)
