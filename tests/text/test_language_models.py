import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import kdcache
from kdcache import KdcacheError
from kdcache.inputs.text.encoding import running
from kdcache.losses import sparse_kd, tokens
from kdcache.models.text import head as heads
from kdcache.models.text.tokenizers import fetch
from kdcache.stream.encodings import make_encoding
from tests import texts

LM = {"task": "causal-lm", "max_length": 16}
VOCABULARY = len(texts.MARKS + texts.WORDS)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("language")
    data, untrained = texts.write_prose(root / "data"), texts.language_model(root / "big", spare=5)
    kdcache.train(untrained, data, root / "run", epochs=6, lr=6e-3, optimizer="adamw", **LM)
    kdcache.export(root / "run", "hf", root / "teacher")
    kdcache.build_cache(
        root / "teacher", data, root / "cache", logits="sample6", recipe="transformer", **LM
    )
    return root


def spread(entries, width):
    ids, weights = entries.unbind(-1)
    return torch.zeros(*ids.shape[:-1], width + 1).scatter_add(
        -1, ids.long().clamp(max=width), weights
    )


@pytest.mark.parametrize("sharpness", [0.1, 3, 40])
def test_sampling_is_unbiased_and_keeps_the_heavy_tokens(sharpness):
    shares = (torch.randn(300, generator=torch.Generator().manual_seed(0)) * sharpness).softmax(0)
    offsets = (torch.arange(4000) + 0.5) / 4000
    drawn = spread(tokens.sampled_entries(shares.repeat(4000, 1), 8, offsets), 300)[:, :300]
    assert drawn.mean(0).allclose(shares, atol=5e-5) and drawn.sum(1).allclose(torch.ones(1))
    heavy = shares > 1 / 8
    assert drawn[:, heavy].allclose(shares[heavy])


def test_the_top_entries_and_their_tail_are_best_matched_by_the_teacher_itself():
    logits = torch.randn(5, 50, requires_grad=True)
    entries = tokens.top_entries(logits.detach().softmax(1), 4)
    assert entries[..., 1].sum(1).allclose(torch.ones(1))
    sparse_kd(
        logits.log_softmax(1).gather(1, entries[..., 0].long().clamp(max=49)), entries
    ).backward()
    assert logits.grad.abs().max() < 1e-6


FAMILIES = {
    "gpt2": {},
    "phi": {},  # its head has a bias
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 16},
    "granite": {"logits_scaling": 0.25},
    "cohere": {"logit_scale": 3.0},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_head_in_pieces_gives_the_models_own_values_and_gradients(
    tmp_path, monkeypatch, family
):
    monkeypatch.setitem(heads._LOGITS_AT_ONCE, "cpu", 100)
    folder = texts.language_model(
        tmp_path, family, True, 3, initializer_range=0.3, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids, picked, pull = torch.randint(5, 20, (2, 9)), torch.randint(20, (18, 3)), torch.randn(18, 3)
    hidden = heads.hidden_states(model, input_ids=ids).flatten(0, 1)
    ours = heads.Head.of(model, VOCABULARY).log_probabilities(hidden, picked)
    theirs = model(ids).logits.flatten(0, 1)[:, :VOCABULARY].log_softmax(1).gather(1, picked)
    assert ours.allclose(theirs, atol=1e-4)
    gradients = (
        torch.autograd.grad((x * pull).sum(), [*model.parameters()]) for x in (ours, theirs)
    )
    assert all(a.allclose(b, atol=1e-3, rtol=1e-3) for a, b in zip(*gradients, strict=True))


def test_running_text_is_packed_whole_and_its_targets_are_the_teachers(made):
    [batch] = kdcache.CachedDataset(made / "cache", 1000)
    order = batch.sample_ids.argsort()
    ids, following = (x[order][x[order] >= 0].tolist() for x in (batch.inputs, batch.next_tokens))
    tokenizer = transformers.AutoTokenizer.from_pretrained(made / "teacher")
    assert (
        ids == tokenizer((made / "data/train.txt").read_text()).input_ids and following == ids[1:]
    )
    teacher = transformers.AutoModelForCausalLM.from_pretrained(made / "teacher")
    live = teacher(batch.input_ids).logits[..., :VOCABULARY].softmax(-1)[batch.inputs >= 0]
    cached = spread(batch.logits, VOCABULARY)[batch.inputs >= 0][:, :-1]
    heavy = live > 1 / 6
    assert cached[heavy].allclose(live[heavy], atol=2e-3)
    assert (cached * ~heavy).sum(0).allclose((live * ~heavy).sum(0), rtol=0.15, atol=0.15)
    assert kdcache.verify(made / "cache", made / "teacher")["largest_difference"] < 0.01


class Largest(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] in [
            (VOCABULARY,),
            (VOCABULARY + 5,),
        ]:
            is_logits = result.is_floating_point() and 32 not in result.shape
            self.rows = max(self.rows, result.shape[:-1].numel() * is_logits)
        return result


def test_neither_stage_holds_the_logits_of_a_whole_batch(made, tmp_path, monkeypatch):
    monkeypatch.setitem(heads._LOGITS_AT_ONCE, "cpu", 20 * VOCABULARY)
    options = {"batch_size": 6, "fraction": 0.2, "epochs": 1, "lr": 1e-3}
    with Largest() as seen:
        kdcache.build_cache(
            made / "teacher",
            made / "data/valid.txt",
            tmp_path / "c",
            batch_size=6,
            logits="top3",
            **LM,
        )
        kdcache.distill(made / "cache", made / "big", tmp_path / "run", loss="kd", **options)
    assert seen.rows == 20


def test_a_student_with_other_padding_learns_from_the_teacher_alone(made, tmp_path):
    student = texts.language_model(tmp_path / "small", "gpt2", hidden_size=24, resid_pdrop=0)
    losses = ["kd", "fitnet", "attention_kl"]
    kdcache.distill(made / "cache", student, tmp_path / "run", loss=losses, epochs=8, lr=1e-2)
    scores = kdcache.evaluate(tmp_path / "run", made / "data")
    assert 1.7 < scores["teacher"]["perplexity"] < 2 and scores["perplexity"] < 2.3
    [row] = kdcache.predict(tmp_path / "run", "the film was")["predictions"]
    assert row["top"][0]["token"] == "very"
    kdcache.export(tmp_path / "run", "hf", tmp_path / "hf")
    generate = transformers.pipeline("text-generation", str(tmp_path / "hf"), device="cpu")
    [said] = generate("the film was", max_new_tokens=1, do_sample=False)
    assert said["generated_text"].endswith("very")


def test_chats_teach_only_their_answers_and_a_row_may_teach_nothing(made, tmp_path):
    chats = [["a", "a good film", "and", "bad"], ["very " * 20, "dull"], ["plot"], ["film"], ["is"]]
    data = texts.write_chats(tmp_path / "chats.jsonl", chats)
    built = kdcache.build_cache(made / "teacher", data, tmp_path / "cache", logits="top3", **LM)
    assert built["data"]["truncated"] == 1
    [batch] = kdcache.CachedDataset(tmp_path / "cache", 8)
    tokenizer, order = (
        transformers.AutoTokenizer.from_pretrained(made / "teacher"),
        batch.sample_ids.argsort(),
    )
    seen, taught = (
        [tokenizer.decode(x[x >= 0]) for x in rows[order]]
        for rows in (batch.inputs, batch.next_tokens)
    )
    assert seen[0] == "user a <end> assistant a good film <end> user and <end> assistant bad <end>"
    assert taught == ["a good film <end> bad <end>", "", "", "", ""]
    result = kdcache.distill(
        tmp_path / "cache", made / "big", tmp_path / "run", batch_size=2, epochs=2
    )
    assert all(0 < epoch["loss"] < 10 for epoch in result["epochs"])


def test_what_would_be_wrong_is_refused(made, tmp_path):
    other = texts.language_model(tmp_path / "other", words=texts.WORDS[::-1])
    with pytest.raises(KdcacheError, match="another tokenizer"):
        kdcache.distill(made / "cache", other, tmp_path / "run")
    with pytest.raises(KdcacheError, match="--temperature 1"):
        kdcache.distill(made / "cache", made / "big", tmp_path / "run", loss="kd", temperature=2)
    with pytest.raises(KdcacheError, match="--format hf"):
        kdcache.export(made / "run", "onnx", tmp_path / "x.onnx")
    with pytest.raises(KdcacheError, match="looks at later tokens"):
        kdcache.train(texts.bert(tmp_path / "bert"), made / "data", tmp_path / "run", **LM)
    broken = tmp_path / "chats.jsonl"
    broken.write_text('{"messages": [{"role": "user", "content": "a"}]}\n{"messages": "hello"}')
    with pytest.raises(KdcacheError, match="line 2 is not a list of messages"):
        kdcache.build_cache(made / "teacher", broken, tmp_path / "cache", **LM)


def test_entries_survive_their_encoding_past_16_bit_ids():
    shares = (torch.randn(6, 150_000) * 4).softmax(1)
    for entries in (
        tokens.top_entries(shares, 9),
        tokens.sampled_entries(shares, 10, torch.rand(6)),
    ):
        encoding = make_encoding("sample10-entries", (6, 10, 2), -1)
        [again] = encoding.decode(encoding.encode(entries[None]))
        assert again[..., 0].equal(entries[..., 0]) and again[..., 0].max() > 1 << 16
        assert again[..., 1].allclose(entries[..., 1], rtol=1e-3)


@pytest.mark.parametrize(("end", "expected"), [("<end>", [5, 4, 9]), (None, [5, 9])])
def test_documents_are_parted_by_the_end_mark_if_there_is_one(tmp_path, end, expected):
    texts.save_tokenizer(tmp_path, framed=False, eos_token=end)
    assert running(["good", "bad"], fetch(str(tmp_path), 0)).tolist() == expected
