import json

import numpy as np
import pytest
import torch
from PIL import Image

import kdcache
from kdcache import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.tasks import get_task
from tests import zoo
from tests.support import ZOO, build, make_images

SIZE = (32, 48)
DENSE = {"image_size": SIZE, "views": 2, "augment": "imagenet"}


def scenes(count=12):
    """A black image with a green box (class 1) or a blue one (class 2). The first has none."""
    rng = np.random.default_rng(0)
    for number in range(count):
        mask, (left, top), label = (
            np.zeros((40, 60), np.uint8),
            rng.integers(2, 16, 2).tolist(),
            1 + number % 2,
        )
        mask[top : top + 20, left : left + 24] = label * bool(number)
        pixels = np.array([[0, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)[mask]
        yield (
            f"{number}.png",
            Image.fromarray(pixels),
            mask,
            [(left, top, 24, 20, label)] * bool(number),
        )


@pytest.fixture
def masks(tmp_path):
    root = tmp_path / "masks"
    for name, image, mask, _ in scenes():
        mask[0] = 255
        palette = Image.fromarray(mask).convert("P")
        for folder, picture in (("images", image), ("masks", palette)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            picture.save(root / folder / name)
    return root


def write_boxes(root, kind):
    folder = root / ("JPEGImages" if kind == "voc" else "images")
    folder.mkdir(parents=True)
    (root / "Annotations").mkdir()
    names = {1: "a", 2: "b"}
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 10 * i, "name": n} for i, n in names.items()],
    }
    for number, (name, image, _, boxes) in enumerate(scenes()):
        image.save(folder / name)
        boxes += [(5, 5, 0, 4, 1)] * (number == 3)
        objects = "".join(
            f"<object><name>{names[c]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for x, y, w, h, c in boxes
        )
        (root / "Annotations" / f"{number}.xml").write_text(f"<annotation>{objects}</annotation>")
        coco["images"].append({"id": number, "file_name": name, "width": 60, "height": 40})
        coco["annotations"] += [
            {"image_id": number, "bbox": box[:4], "category_id": 10 * box[4]} for box in boxes
        ]
    (root / "coco.json").write_text(json.dumps(coco))
    return root if kind == "voc" else root / "coco.json"


@pytest.mark.parametrize("embed", [False, True])
def test_segmentation_targets_match_the_teacher_and_masks_match_the_pixels(masks, tmp_path, embed):
    teacher = zoo.Segmenter().eval()
    built = build(
        masks, tmp_path / "cache", teacher, task="segmentation", embed_images=embed, **DENSE
    )
    assert built["arrays"]["logits"]["shape"] == [3, 16, 24]  # the teacher's own stride
    for batch in kdcache.CachedDataset(tmp_path / "cache", 5):
        with torch.no_grad():
            torch.testing.assert_close(
                batch.logits,
                teacher.classifier(teacher.backbone(batch.images)),
                atol=1e-3,
                rtol=1e-3,
            )
        for label in (1, 2):
            assert (batch.masks[batch.images[:, label] > 0.8] == label).all()
            assert (batch.masks[batch.images[:, label] < 0.2] != label).all()


def test_segmentation_end_to_end(masks, tmp_path):
    model, options = f"{ZOO}:Segmenter", {"epochs": 40, "lr": 0.05, "val": masks}
    assert (
        kdcache.train(model, masks, tmp_path / "teacher", task="segmentation", **options)["miou"]
        > 80
    )
    weights = tmp_path / "teacher/last.safetensors"
    built = kdcache.build_cache(
        model, masks, tmp_path / "cache", task="segmentation", weights=weights, val=masks
    )
    assert built["teacher"]["validation"]["miou"] > 80
    run = kdcache.distill(tmp_path / "cache", model, tmp_path / "run", **options)
    assert run["losses"] == ["ce=0.5", "kd=0.5"]
    kdcache.build_cache(model, masks, tmp_path / "cache", weights=weights, recipe="segmentation")
    recipe = kdcache.distill(tmp_path / "cache", model, tmp_path / "recipe", epochs=1)
    assert [term.split("@")[0] for term in recipe["epochs"][0]["terms"]] == ["kd", "at", "sp"]
    assert kdcache.evaluate(tmp_path / "run", masks, model=model)["miou"] == pytest.approx(
        run["miou"], abs=0.1
    )
    assert (
        kdcache.distill(tmp_path / "cache", model, tmp_path / "cwd", loss=["ce", "cwd"], **options)[
            "miou"
        ]
        > 70
    )
    assert (
        kdcache.export(tmp_path / "run", "onnx", tmp_path / "a.onnx", model=model)[
            "largest_difference"
        ]
        < 1e-4
    )
    kdcache.inspect(tmp_path / "cache", html=tmp_path / "page.html")
    with pytest.raises(KdcacheError, match="cannot follow"):
        kdcache.train(model, masks, tmp_path / "strong", task="segmentation", augment="strong")


def test_miou_has_its_stated_value():
    truth, predicted = torch.tensor([[[0, 0, 1, 1, 255]]]), torch.tensor([[[0, 1, 1, 1, 0]]])
    batch = Batch(truth, truth, torch.arange(1), masks=truth)
    logits = torch.nn.functional.one_hot(predicted, 3).permute(0, 3, 1, 2).float()
    task = get_task("segmentation")
    assert task.score([task.observe(logits, batch)], "abc")["miou"] == pytest.approx(
        (50 + 200 / 3) / 2
    )


@pytest.mark.parametrize("kind", ["voc", "coco"])
def test_detection_targets_match_the_teacher_and_boxes_match_the_pixels(tmp_path, kind, capsys):
    teacher, data = zoo.retinanet(3).eval(), write_boxes(tmp_path / "data", kind)
    build(data, tmp_path / "cache", teacher, task="detection", logits="top20", **DENSE)
    assert "Dropped 1 boxes with no area" in capsys.readouterr().err
    batch, compared = next(iter(kdcache.CachedDataset(tmp_path / "cache"))), 0
    with torch.no_grad():
        live = teacher.head([teacher.backbone(batch.images)])["cls_logits"]
    torch.testing.assert_close(
        *(x[..., 1:].amax(2).topk(20).values for x in (batch.logits, live)), atol=3e-3, rtol=0
    )
    assert (batch.boxes[batch.sample_ids == 0][..., 4] == -1).all()
    for image, [[*corners, label]] in zip(batch.images, batch.boxes.tolist(), strict=True):
        if label > 0:
            ys, xs = torch.where(image[int(label)] > 0.5)
            np.testing.assert_allclose(
                corners, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.01
            )
            compared += 1
    assert compared > 5


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd"])
def test_detection_end_to_end(tmp_path, name):
    data, model = write_boxes(tmp_path / "data", "voc"), f"{ZOO}:{name}"
    options = {"task": "detection", "image_size": SIZE}
    kdcache.train(model, data, tmp_path / "teacher", epochs=4, **options)
    kdcache.build_cache(
        model,
        data,
        tmp_path / "cache",
        weights=tmp_path / "teacher/last.safetensors",
        views=1,
        **options,
    )
    run = kdcache.distill(tmp_path / "cache", model, tmp_path / "run", epochs=6)
    assert [term.split("@")[0] for term in run["epochs"][0]["terms"]] == ["ce", "kd", "at", "at"]
    assert run["epochs"][-1]["loss"] < run["epochs"][0]["loss"]
    assert [
        row["class"] for row in kdcache.evaluate(tmp_path / "run", data, model=model)["by_class"]
    ] == ["a", "b"]
    assert (
        "objects"
        in kdcache.predict(tmp_path / "run", data / "JPEGImages/1.png", model=model)["predictions"][
            0
        ]
    )
    assert (
        kdcache.export(tmp_path / "run", "onnx", tmp_path / "a.onnx", model=model)[
            "largest_difference"
        ]
        < 1e-4
    )
    with pytest.raises(KdcacheError, match=r"do not line up.*feature losses"):
        kdcache.distill(tmp_path / "cache", f"{ZOO}:other_anchors", tmp_path / "other", loss="kd")


def test_map_has_its_stated_value():
    truth = torch.tensor([[[0, 0, 10, 10, 1], [20, 20, 30, 30, 2.0]]])
    found = {
        "boxes": torch.tensor([[0, 0, 10, 10], [20, 20, 30, 27.2]]),
        "labels": torch.tensor([1, 2]),
        "scores": torch.ones(2),
    }
    task = get_task("detection")
    scores = task.score(
        [task.observe([found], Batch(truth, truth, torch.arange(1), boxes=truth))], "_ab"
    )
    assert (scores["map"], scores["map50"]) == pytest.approx(
        (75, 100)
    )  # IoU 0.72 passes 5 of 10 thresholds


def test_embeddings_need_no_logits_or_labels_and_are_scored_on_unseen_classes(images, tmp_path):
    teacher, flat = (
        zoo.backbone().eval(),
        make_images(tmp_path / "flat", 60, seed=4, labelled=False),
    )
    built = build(flat, tmp_path / "cache", teacher, task="embedding", views=2, val=images)
    assert list(built["arrays"]) == ["views", "output:pooled"]
    batch = next(iter(kdcache.CachedDataset(tmp_path / "cache")))
    torch.testing.assert_close(
        batch.features["output:pooled"], teacher(batch.images), atol=1e-3, rtol=1e-3
    )
    kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / "run", epochs=10)
    result = kdcache.evaluate(tmp_path / "run", images)
    assert min(result[key] for key in ("recall_at_1", "verification", "3_way_1_shot")) > 90
    assert result["teacher"]["recall_at_1"] == 100
    assert (
        kdcache.export(tmp_path / "run", "safetensors", tmp_path / "a.safetensors")[
            "largest_difference"
        ]
        == 0
    )


def test_embedding_scores_are_at_chance_for_noise():
    torch.manual_seed(0)
    batch, task = (
        Batch(torch.empty(0), torch.arange(1000) % 5, torch.arange(1000)),
        get_task("embedding"),
    )
    scores = task.score([task.observe(torch.randn(1000, 16), batch)], [])
    assert [
        scores[key] for key in ("recall_at_1", "verification", "5_way_5_shot")
    ] == pytest.approx([20, 50, 20], abs=4)


def test_100000_classes_work_with_top_k(tmp_path):
    teacher, flat = (
        zoo.ColourNet(100_000).eval(),
        make_images(tmp_path / "flat", 20, labelled=False),
    )
    built = build(flat, tmp_path / "cache", teacher, task="embedding", logits="top32", views=1)
    assert built["classes"] == 100_000 and built["arrays"]["logits"]["bytes_per_row"] < 250
    batch = next(iter(kdcache.CachedDataset(tmp_path / "cache")))
    assert torch.equal(batch.logits.argmax(1), teacher(batch.images).argmax(1))
    assert (
        len(kdcache.distill(tmp_path / "cache", "convnet-1", tmp_path / "run", epochs=1)["losses"])
        == 2
    )
