import json

import numpy as np
import pytest
import torch
from PIL import Image

import kdcache
from kdcache import KdcacheError
from kdcache.inputs.batch import Batch
from kdcache.tasks import get_task
from kdcache.tasks.common.base import Outputs, Targets
from tests import zoo
from tests.support import ZOO, build, make_images, make_stripes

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
    return write_masks(tmp_path / "masks")


def write_masks(root, count=12):
    for name, image, mask, _ in scenes(count):
        mask[0] = 255
        palette = Image.fromarray(mask).convert("P")
        for folder, picture in (("images", image), ("masks", palette)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            picture.save(root / folder / name)
    return root


def write_boxes(root, kind, count=12):
    folder = root / ("JPEGImages" if kind == "voc" else "images")
    folder.mkdir(parents=True)
    (root / "Annotations").mkdir()
    names = {1: "a", 2: "b"}
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 10 * i, "name": n} for i, n in names.items()],
    }
    for number, (name, image, _, boxes) in enumerate(scenes(count)):
        image.save(folder / name)
        boxes += [(5, 5, 0, 4, 1)] * (number == 3)
        objects = "".join(
            f"<object><name>{names[c]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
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
    image = data / "JPEGImages/1.png"
    ours, theirs = (
        kdcache.predict(*source, image, **code)["predictions"][0]["objects"][:10]
        for source, code in (([tmp_path / "a.onnx"], {}), ([tmp_path / "run"], {"model": model}))
    )
    assert ours and [x["class"] for x in ours] == [x["class"] for x in theirs]
    for key in ("box", "score"):
        np.testing.assert_allclose([x[key] for x in ours], [x[key] for x in theirs], atol=1e-3)
    with pytest.raises(KdcacheError, match=r"do not line up.*feature losses"):
        kdcache.distill(tmp_path / "cache", f"{ZOO}:other_anchors", tmp_path / "other", loss="kd")


def test_a_detector_learns_from_its_teacher_and_a_wrong_class_order_is_stopped(tmp_path):
    data, model = write_boxes(tmp_path / "data", "voc", 48), f"{ZOO}:retinanet_of_boxes"
    options = {"image_size": SIZE, "augment": "shift", "task": "detection"}
    fitting = {"epochs": 12, "lr": 0.01, "optimizer": "adamw", "batch_size": 8, "val": data}
    teacher = kdcache.train(model, data, tmp_path / "teacher", **options, **fitting)
    assert teacher["epochs"][0]["map50"] < 50 < 80 < teacher["epochs"][-1]["map50"]
    options |= {"weights": tmp_path / "teacher/last.safetensors", "views": 2}
    kdcache.build_cache(model, data, tmp_path / "cache", **options)
    student = kdcache.distill(tmp_path / "cache", model, tmp_path / "run", **fitting)
    assert student["epochs"][-1]["map50"] > 80 and student["map"] > 40

    drawn = kdcache.predict(
        tmp_path / "run",
        data / "JPEGImages/1.png",
        model=model,
        out=tmp_path / "out",
        threshold=0.3,
    )
    [row], [(left, top, width, height, _)] = drawn["predictions"], list(scenes(2))[1][3]
    assert row["objects"][0]["class"] == "b"
    np.testing.assert_allclose(
        row["objects"][0]["box"], [left, top, left + width, top + height], atol=5
    )
    picture, plain = (np.asarray(Image.open(path), int) for path in (row["files"][0], row["image"]))
    assert picture.shape == plain.shape and np.abs(picture - plain).max() > 100

    (tmp_path / "names.txt").write_text("__background__\nb\na")
    with pytest.raises(KdcacheError, match=r"near chance|takes"):
        kdcache.build_cache(
            model, data, tmp_path / "other", teacher_classes=tmp_path / "names.txt", **options
        )


def test_map_equals_pycocotools_on_the_same_file(tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rng, path = np.random.default_rng(0), write_boxes(tmp_path / "data", "coco")
    document = json.loads(path.read_text())
    boxes = [item for item in document["annotations"] if item["bbox"][2]]
    boxes += [
        {"image_id": n, "bbox": [36, 0, 24, 40], "category_id": 10, "iscrowd": 1} for n in range(6)
    ]
    document["annotations"] = [
        {"iscrowd": 0, "id": n + 1, "area": 1} | x for n, x in enumerate(boxes)
    ]
    path.write_text(json.dumps(document | {"info": {}}))
    found = [
        {
            "bbox": box,
            "score": rng.random(),
            "image_id": item["image_id"],
            "category_id": item["category_id"],
        }
        for item in boxes
        for box in ((item["bbox"] + rng.normal(0, 1.5, 4)).tolist(), [44, 10, 10, 10])
    ]
    answers = iter(
        {
            "boxes": torch.tensor([x["bbox"] for x in own])
            .view(-1, 4)
            .view(-1, 2, 2)
            .cumsum(1)
            .flatten(1),
            "labels": torch.tensor([x["category_id"] // 10 for x in own]),
            "scores": torch.tensor([x["score"] for x in own]),
        }
        for own in ([x for x in found if x["image_id"] == image] for image in range(12))
    )

    def detector(num_classes):
        model = zoo.retinanet(num_classes)
        model.postprocess_detections = lambda heads, anchors, sizes: [next(answers) for _ in sizes]
        return model

    run = kdcache.train(detector, path, tmp_path / "run", val=path, task="detection", epochs=1)
    truth = COCO(str(path))
    scorer = COCOeval(truth, truth.loadRes(found), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert 10 < run["map"] < 90 and run["map"] == pytest.approx(100 * scorer.stats[0], abs=1e-3)


def test_a_difficult_object_is_neither_missed_nor_a_false_alarm():
    truth, difficult = (
        torch.tensor([[[0, 0, 10, 10, 1.0]]]),
        torch.tensor([[[20, 20, 40, 40, 1, 0.0]]]),
    )
    batch, task = (
        Batch(truth, truth, torch.arange(1), boxes=truth, ignored_boxes=difficult),
        get_task("detection"),
    )

    def score(other):
        boxes = torch.tensor([other, [0, 0, 10, 10.0]])
        found = {"boxes": boxes, "labels": torch.ones(2), "scores": torch.tensor([0.9, 0.8])}
        return task.score([task.observe([found], batch)], "_a")["map"]

    assert score([20, 20, 40, 40]) == pytest.approx(100)
    assert score([22, 22, 26, 26]) == pytest.approx(50)  # only a crowd forgives a part of itself


def test_a_segmenter_in_another_class_order_is_stopped_and_masks_are_written(tmp_path):
    data, teacher = write_masks(tmp_path / "data", 40), zoo.pixel_colours
    with pytest.raises(KdcacheError, match=r"takes 1 for 2, 2 for 1|near chance"):
        build(data, tmp_path / "cache", teacher((0, 2, 1)), task="segmentation", **DENSE)
    build(data, tmp_path / "cache", teacher(), task="segmentation", **DENSE)
    kdcache.inspect(tmp_path / "cache", html=tmp_path / "page.html")
    assert "the mask, and the teacher" in (tmp_path / "page.html").read_text()
    kdcache.distill(tmp_path / "cache", zoo.Segmenter, tmp_path / "run", epochs=10, lr=0.05)
    _, image, mask, _ = list(scenes(2))[1]
    options = {"model": zoo.Segmenter, "out": tmp_path / "out"}
    rows = kdcache.predict(tmp_path / "run", [image, np.asarray(image)], **options)["predictions"]
    for row in rows:
        assert (np.asarray(Image.open(row["files"][0])) == mask).mean() > 0.95
    with pytest.raises(KdcacheError, match="--overwrite"):
        kdcache.predict(tmp_path / "run", image, **options)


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


def test_embeddings_need_no_logits_or_labels(stripes, tmp_path):
    flat, val = make_stripes(tmp_path / "flat", 300, seed=4, labelled=False), stripes / "data/val"
    options = {"task": "embedding", "views": 4, "augment": "shift", "val": val}
    built = kdcache.build_cache(stripes / "teacher", flat, tmp_path / "cache", **options)
    assert list(built["arrays"]) == ["views", "penultimate:pooled"]
    batch = next(iter(kdcache.CachedDataset(tmp_path / "cache", features=["penultimate"])))
    body = kdcache.load_student(stripes / "teacher")[:-1]
    torch.testing.assert_close(
        batch.features["penultimate:pooled"], body(batch.images), atol=1e-2, rtol=1e-2
    )
    scores = []
    for lr in (1e-9, 0.01):
        kdcache.distill(tmp_path / "cache", "convnet-4", tmp_path / str(lr), epochs=16, lr=lr)
        scores.append(kdcache.evaluate(tmp_path / str(lr), val))
    assert scores[0]["recall_at_1"] + 15 < scores[1]["recall_at_1"]
    assert scores[0]["recall_at_1"] + 15 < scores[1]["teacher"]["recall_at_1"] < 100
    exported = kdcache.export(tmp_path / "0.01", "safetensors", tmp_path / "a.safetensors")
    assert exported["largest_difference"] == 0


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


def test_a_few_masks_weigh_no_more_than_their_share_of_the_batch():
    masks, logits = torch.full((4, 2, 2), 255), torch.zeros(4, 3, 2, 2)
    masks[0] = 1
    batch = Batch(logits, torch.zeros(4), torch.arange(4), masks=masks)
    loss = get_task("segmentation").label_loss(None, Targets(np.zeros(4), None))
    assert loss(Outputs(logits, logits), batch) == pytest.approx(np.log(3) / 4)


def test_a_probe_names_a_rare_class_where_it_is_fairly_likely():
    """Of the patches that look alike, the rare class covers a quarter."""
    shares = torch.tensor([[1.0, 0]] * 99 + [[0.75, 0.25]])
    loss = get_task("segmentation").probe_loss(shares, 2)
    common, rare = (loss(torch.tensor([x]), shares[-1:]) for x in ([1.0, 0], [0, 1.0]))
    assert rare < common
