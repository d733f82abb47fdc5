import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import kdcache
from kdcache.tasks import get_task
from tests import texts


def save_teacher(folder, mode):
    """As sentence-transformers lays it out. Returns what that library would compute."""
    texts.bert(folder, weights=True, initializer_range=0.1)
    kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
    modules = [
        {"path": f"{n}_{x}" * bool(n), "type": f"sentence_transformers.models.{x}"}
        for n, x in enumerate(kinds)
    ]
    tanh = "torch.nn.modules.activation.Tanh"
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 20},
        "1_Pooling/config.json": {f"pooling_mode_{mode}": True, "pooling_mode_lasttoken": False},
        "2_Dense/config.json": {"out_features": 12, "bias": True, "activation_function": tanh},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    dense = torch.nn.Linear(32, 12)
    safetensors.torch.save_file(
        dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors"
    )
    body, tokenizer = (
        x.from_pretrained(folder) for x in (transformers.AutoModel, transformers.AutoTokenizer)
    )

    @torch.no_grad()
    def embed(text):
        tokens = body(**tokenizer(text, return_tensors="pt"))[0][0]
        pooled = {
            "cls_token": tokens[0],
            "mean_tokens": tokens.mean(0),
            "max_tokens": tokens.amax(0),
        }
        return torch.nn.functional.normalize(dense(pooled[mode]).tanh(), dim=0)

    return embed


@pytest.mark.parametrize("mode", ["cls_token", "max_tokens"])
def test_the_cache_follows_the_teachers_own_pooling(tmp_path, mode):
    embed, lines = save_teacher(tmp_path / "teacher", mode), [x for x, _ in texts.reviews(9, 0)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    built = kdcache.build_cache(
        tmp_path / "teacher", tmp_path / "lines.txt", tmp_path / "cache", task="text-embedding"
    )
    assert built["preprocessing"]["max_length"] == 20
    [batch] = kdcache.CachedDataset(tmp_path / "cache", 9)
    expected = torch.stack([embed(lines[sample]) for sample in batch.sample_ids])
    assert batch.features["output:pooled"].allclose(expected, atol=2e-3)


def test_a_students_vectors_stand_in_for_the_teachers(tmp_path):
    embed, data = save_teacher(tmp_path / "teacher", "mean_tokens"), tmp_path / "data"
    data.mkdir()
    for name, count in (("train", 400), ("dev", 120)):
        lines = [x for x, _ in texts.reviews(count, count)]
        pairs = zip(lines[::2], lines[1::2], strict=True)
        (data / f"{name}.csv").write_text(
            "\n".join(f"{a},{b},{embed(a) @ embed(b):.5f}" for a, b in pairs)
        )
    built = kdcache.build_cache(
        tmp_path / "teacher", data, tmp_path / "cache", task="text-embedding"
    )
    assert built["samples"] == 400 and built["teacher"]["validation"]["spearman"] > 99.9
    student = texts.bert(tmp_path / "small", width=24, layers=1, hidden_dropout_prob=0)
    kdcache.distill(tmp_path / "cache", student, tmp_path / "run", epochs=25, lr=5e-3)
    assert kdcache.evaluate(tmp_path / "run", data)["spearman"] > 60
    rows = kdcache.predict(tmp_path / "run", lines)["predictions"]
    ours, theirs = torch.tensor([x["embedding"] for x in rows]), torch.stack([*map(embed, lines)])
    assert ours.norm(dim=1).allclose(torch.ones(1))
    assert (ours - theirs).square().sum() < 0.5 * (theirs - theirs.mean(0)).square().sum()
    for kind in ("hf", "onnx", "safetensors"):
        assert (
            kdcache.export(tmp_path / "run", kind, tmp_path / f"out.{kind}")["largest_difference"]
            < 1e-4
        )
    assert (tmp_path / "out.hf/2_Dense/model.safetensors").exists()


def test_spearman_gives_ties_their_mean_rank_and_skips_half_pairs():
    angles = np.array([0, 0.9, 0, 0.5, 0, 0.3, 0, 0.1, 0])
    labels = np.array(
        [[0, 1], [0, 1], [1, 2], [1, 2], [2, 2], [2, 2], [3, 5], [3, 5], [4, 0]], float
    )
    seen = {"embeddings": np.stack([np.cos(angles), np.sin(angles)], 1), "labels": labels}
    scores = get_task("text-embedding").score([seen], ())
    assert scores["pairs"] == 4 and scores["spearman"] == pytest.approx(100 * 0.9**0.5)
