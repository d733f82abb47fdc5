import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import kdcache
from kdcache import KdcacheError
from tests import texts


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Data, a trained teacher as a plain Hugging Face folder, and its cache."""
    root = tmp_path_factory.mktemp("classifiers")
    data, task = texts.write_reviews(root / "data"), {"task": "text-classification"}
    untrained = texts.bert(root / "big", layers=4, num_attention_heads=4)
    kdcache.train(untrained, data, root / "run", epochs=8, lr=2e-3, optimizer="adamw", **task)
    kdcache.export(root / "run", "hf", root / "teacher")
    kdcache.build_cache(
        root / "teacher", data, root / "cache", recipe="transformer", max_length=24, **task
    )
    return root


def test_cached_targets_are_the_live_teachers_at_any_batch_size_and_padding(made):
    teacher = transformers.AutoModelForSequenceClassification.from_pretrained(
        made / "teacher", attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(made / "teacher")
    assert teacher.config.id2label == {0: "negative", 1: "positive"}
    dataset, rows = kdcache.CachedDataset(made / "cache", 5, shuffle=False), texts.reviews(320, 0)
    batch = next(iter(dataset))
    assert batch.attention_mask[:, -1].any() and not batch.attention_mask.all()
    for row, sample in enumerate(batch.sample_ids.tolist()):
        text, label = rows[int(dataset.keys[sample].split()[-1]) - 2]
        alone = tokenizer(text, return_tensors="pt")
        live = teacher(**alone, output_hidden_states=True, output_attentions=True)
        length = alone.input_ids.shape[1]
        assert dataset.classes[batch.labels[row]] == label
        assert batch.input_ids[row, :length].equal(alone.input_ids[0])
        assert batch.logits[row].allclose(live.logits[0], atol=5e-3)
        hidden = batch.features["bert.encoder.layer.1:map"][row]
        assert hidden[:length].allclose(live.hidden_states[2][0], atol=5e-3)
        attention = batch.features["bert.encoder.layer.3:distribution"][row]
        assert attention[:length, :length].allclose(live.attentions[3][0].mean(0), atol=1e-3)
        assert not hidden[length:].any() and not attention[length:].any()
    assert kdcache.verify(made / "cache", made / "teacher")["largest_difference"] < 0.01


def test_a_student_of_another_depth_width_and_head_count_learns_and_ships(made, tmp_path):
    run, student = tmp_path / "run", texts.bert(tmp_path / "small", width=16)
    result = kdcache.distill(made / "cache", student, run, epochs=14, lr=1e-2)
    first, last = result["epochs"][0], result["epochs"][-1]
    assert {name.partition("@")[0] for name in last["terms"]} == {
        "ce",
        "kd",
        "fitnet",
        "attention_kl",
    }
    assert last["loss"] < first["loss"] and last["top1"] > 90
    assert kdcache.evaluate(run, made / "data")["teacher"]["top1"] > 90

    given = ["the film was good fine and very nice", "awful dull bad"]
    predictions = kdcache.predict(run, given)["predictions"]
    assert [(x["text"], x["class"]) for x in predictions] == [
        *zip(given, ["positive", "negative"], strict=True)
    ]
    kdcache.export(run, "hf", tmp_path / "hf")
    plain = transformers.pipeline("text-classification", str(tmp_path / "hf"), device="cpu")(given)
    shares = [x["top"][0]["probability"] for x in predictions]
    assert [x["label"] for x in plain] == ["positive", "negative"]
    assert [x["score"] for x in plain] == pytest.approx(shares, abs=1e-4)

    cost = kdcache.export(run, "onnx", tmp_path / "s.onnx", quantize="int8", margin=3)[
        "quantization"
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(given, padding=True)
    session = onnxruntime.InferenceSession(tmp_path / "s.onnx")
    [logits] = session.run(None, {x: np.array(inputs[x]) for x in ("input_ids", "attention_mask")})
    assert logits.argmax(1).tolist() == [1, 0] and cost["layers_in_int8"]


def test_padding_never_enters_a_loss(made, tmp_path):
    dataset = kdcache.CachedDataset(made / "cache", 6)
    config = transformers.AutoConfig.from_pretrained(texts.bert(tmp_path, width=16))
    student, batch = transformers.BertModel(config).eval(), next(iter(dataset))
    named = {"embedding": "1:map", "fitnet": "1:map", "attention_kl": "3:distribution"}
    for name, feature in named.items():
        loss = kdcache.LayerLoss(
            dataset, student, "encoder.layer.1", f"bert.encoder.layer.{feature}", name
        )
        values = []
        for filler in (0, 7):
            student(batch.inputs.masked_fill(batch.inputs < 0, filler), batch.attention_mask)
            values.append(loss(batch).item())
        assert values[0] > 0 and values[0] == pytest.approx(values[1], rel=1e-5)
        loss.remove()


def test_another_tokenizer_serves_whole_texts_and_not_tokens(made, tmp_path):
    student = texts.bert(tmp_path / "other", words=texts.WORDS[::-1])
    with pytest.raises(KdcacheError, match="another tokenizer"):
        kdcache.distill(made / "cache", student, tmp_path / "refused")
    result = kdcache.distill(
        made / "cache", student, tmp_path / "run", loss="kd", epochs=8, lr=2e-3
    )
    assert (
        result["epochs"][-1]["top1"] > 90
    )  # with the teacher's ids, good would mean something else


def test_student_layers_keeps_the_first_and_the_last(made, tmp_path):
    kdcache.distill(made / "cache", made / "teacher", tmp_path, student_layers=2, epochs=1, lr=1e-9)
    teacher = transformers.AutoModel.from_pretrained(made / "teacher").encoder.layer
    kept = kdcache.load_student(tmp_path).bert.encoder.layer
    assert len(kept) == 2
    for ours, theirs in zip(kept, (teacher[0], teacher[3]), strict=True):
        assert torch.allclose(ours.output.dense.weight, theirs.output.dense.weight, atol=1e-6)


def test_a_probe_labels_unlabelled_text_and_the_cache_grows(made, tmp_path):
    rows, data, cache = texts.reviews(200, 5), tmp_path / "texts.jsonl", tmp_path / "cache"
    records = [{"text": x, "label": label if n % 2 else None} for n, (x, label) in enumerate(rows)]
    data.write_text("\n".join(map(json.dumps, records[:150])))
    options = {"task": "text-classification", "head": "probe", "max_length": 12}
    assert (
        kdcache.build_cache(made / "teacher", data, cache, dry_run=True, **options)[
            "rows_to_compute"
        ]
        == 150
    )
    kdcache.build_cache(made / "teacher", data, cache, **options)
    data.write_text("\n".join(map(json.dumps, records[::-1])))
    grown = kdcache.build_cache(made / "teacher", data, cache)
    assert grown["rows_computed"] == 50
    assert grown["data"]["truncated"] == sum(len(x.split()) > 10 for x, _ in rows) > 0
    dataset = kdcache.CachedDataset(cache, 200)
    [batch] = dataset
    truth = [rows[200 - int(dataset.keys[sample].split()[-1])][1] for sample in batch.sample_ids]
    said = [dataset.classes[answer] for answer in batch.logits.argmax(1)]
    assert np.mean(np.equal(truth, said)) > 0.85 and (batch.labels < 0).sum() == 100


def test_the_page_and_a_sweep(made, tmp_path):
    kdcache.inspect(made / "cache", html=tmp_path / "page.html")
    assert "[CLS] " in (tmp_path / "page.html").read_text()
    student = texts.bert(tmp_path / "small", layers=1)
    swept = kdcache.sweep(made / "cache", str(student), tmp_path / "sweep", loss="kd", epochs=1)
    assert len(swept["ranking"]) == 2 and swept["metric"] == "top1"


@pytest.mark.parametrize("option", [{"image_size": 32}, {"augment": "crop"}, {"max_length": 65}])
def test_options_that_cannot_apply_are_refused(made, tmp_path, option):
    with pytest.raises(KdcacheError, match="--" + next(iter(option)).replace("_", "-")):
        kdcache.build_cache(
            made / "teacher", made / "data", tmp_path, task="text-classification", **option
        )


def test_an_epoch_serves_every_text_once_with_little_padding(made):
    dataset = kdcache.CachedDataset(made / "cache", 16, features=[])
    first, second = list(dataset), list(dataset)
    orders = [torch.cat([batch.sample_ids for batch in one]).tolist() for one in (first, second)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(320)) and orders[0] != orders[1]
    assert torch.cat([batch.attention_mask.flatten() for batch in first]).float().mean() > 0.87
