"""Tiny Hugging Face models, and texts whose class is the side that most of their words take."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

GOOD, BAD = ["good", "fine", "great", "nice"], ["bad", "poor", "awful", "dull"]
WORDS = [
    *GOOD,
    *BAD,
    *["the", "a", "film", "was", "is", "and", "very", "plot", "user", "assistant"],
]
MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "<end>"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
SHAPE = {"num_attention_heads": 2, "intermediate_size": 64, "max_position_embeddings": 64}


def save_tokenizer(folder, words=WORDS, framed=True, **more):
    vocabulary = {word: number for number, word in enumerate([*MARKS, *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if framed:
        backend.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
        )
    marks = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "<end>"} | more
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **marks)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def bert(folder, width=32, layers=2, words=WORDS, weights=False, **more):
    config = transformers.BertConfig(
        vocab_size=save_tokenizer(folder, words),
        hidden_size=width,
        num_hidden_layers=layers,
        **SHAPE | {"initializer_range": 0.1} | more,
    )
    torch.manual_seed(0)
    (transformers.BertModel(config) if weights else config).save_pretrained(folder)
    return folder


def language_model(folder, family="llama", weights=False, spare=0, words=WORDS, **more):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=save_tokenizer(folder, words, False, chat_template=TEMPLATE) + spare,
        **SHAPE | {"hidden_size": 32, "num_hidden_layers": 2, "num_key_value_heads": 1} | more,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=4,
    )
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(config) if weights else config
    made.save_pretrained(folder)
    return folder


def reviews(count, seed):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        side = int(rng.integers(2))
        words = [*rng.choice([BAD, GOOD][side], 3), *rng.choice(WORDS[8:16], rng.integers(2, 12))]
        words.append(rng.choice([GOOD, BAD][side]))
        rows.append((" ".join(rng.permutation(words)), ["negative", "positive"][side]))
    return rows


def write_reviews(folder):
    folder.mkdir(parents=True)
    for name, rows in (("train", reviews(320, 0)), ("dev", reviews(100, 1))):
        lines = ["text,label", *(",".join(row) for row in rows)]
        (folder / f"{name}.csv").write_text("\n".join(lines))
    return folder


def write_prose(folder):
    """A sentence has 16 equally likely forms in 5 tokens, so the best perplexity is 1.74."""
    folder.mkdir(parents=True)
    for seed, (name, count) in enumerate((("train", 600), ("valid", 100))):
        rng = np.random.default_rng(seed)
        lines = (
            f"the {rng.choice(['film', 'plot'])} {rng.choice(['was', 'is'])} very "
            f"{rng.choice(GOOD)}"
            for _ in range(count)
        )
        (folder / f"{name}.txt").write_text("\n".join(lines))
    return folder


def write_chats(path, chats):
    roles = ("user", "assistant")
    records = (
        {"messages": [{"role": roles[n % 2], "content": x} for n, x in enumerate(turns)]}
        for turns in chats
    )
    path.write_text("\n".join(map(json.dumps, records)))
    return path
