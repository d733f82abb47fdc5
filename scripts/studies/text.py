"""Text students, on default settings. Each part prints one line of JSON for each result.

python scripts/studies/text.py PART DATA WORK
"""

import argparse
import json
import math
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

import kdcache
from kdcache.losses import tokens

GPT2 = "openai-community/gpt2"
LM = {"task": "causal-lm"}


def report(name: str, **figures: Any) -> None:
    print(json.dumps({"name": name, **figures}), flush=True)


def sentences(data: Path, work: Path, size: int | None) -> None:
    """DATA holds STS-B's train and dev files."""
    model, cache = "hf:sentence-transformers/all-MiniLM-L6-v2", work / "cache"
    built = kdcache.build_cache(model, data, cache, task="text-embedding")
    report("teacher", **built["teacher"]["validation"])
    kdcache.distill(cache, model, work / "run", student_layers=2)
    report("2 layers", **kdcache.evaluate(work / "run", data))


def sentiment(data: Path, work: Path, size: int | None) -> None:
    """DATA holds SST-2's train.tsv and dev.tsv. SIZE is the number of training sentences."""
    lines = (data / "train.tsv").read_text().splitlines()
    (train := work / "train.tsv").write_text("\n".join(lines[:size]))
    teacher = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    student, cache, dev = "hf:distilbert/distilbert-base-uncased", work / "cache", data / "dev.tsv"
    task: dict[str, Any] = {"task": "text-classification", "max_length": 64}
    built = kdcache.build_cache(
        teacher, train, cache, val=dev, recipe="transformer", feature="penultimate:pooled", **task
    )
    report("teacher", **built["teacher"]["validation"])
    shared: dict[str, Any] = {"student_layers": 2, "epochs": 3, "val": dev}
    alone = kdcache.train(student, train, work / "alone", **shared, **task)
    report("labels alone", top1=alone["epochs"][-1]["top1"])
    for recipe in ("standard", "hidden", "transformer", "classification"):
        result = kdcache.distill(cache, student, work / recipe, recipe=recipe, **shared)
        report(recipe, top1=result["epochs"][-1]["top1"])


def small_student(work: Path) -> Path:
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_positions=512)
    config.save_pretrained(work / "student")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(work / "student")
    return work / "student"


def first_tokens(source: Path, count: int | None, work: Path) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    path = work / source.name
    path.write_text(tokenizer.decode(tokenizer(source.read_text()).input_ids[:count]))
    return path


def renormalised(student: Tensor, teacher: Tensor) -> Tensor:
    """The usual offline loss: the top K as if they were the whole distribution."""
    weights = teacher[:, :-1, 1] / teacher[:, :-1, 1].sum(1, keepdim=True)
    return -(weights * student[:, :-1]).sum(1).mean()


def language(data: Path, work: Path, size: int | None) -> None:
    """DATA holds WikiText-2's valid.txt and test.txt. SIZE is the number of training tokens."""
    train = first_tokens(data / "valid.txt", size, work)
    test = first_tokens(data / "test.txt", size and size // 4, work)
    student, task = small_student(work), LM | {"max_length": 64}
    shared: dict[str, Any] = {"epochs": 4, "lr": 6e-3, "batch_size": 4, "optimizer": "adamw"}

    def score(name: str) -> None:
        report(name, perplexity=kdcache.evaluate(work / name, test)["perplexity"])

    built = kdcache.build_cache(f"hf:{GPT2}", train, work / "sampled", **task)
    count = sum(int(b.attention_mask.sum()) for b in kdcache.CachedDataset(work / "sampled"))
    report("sample52", tokens=count, bytes_a_token=built["arrays"]["logits"]["bytes"] / count)
    kdcache.train(student, train, work / "alone", **shared, **task)
    score("alone")
    kdcache.distill(work / "sampled", student, work / "default", **shared)
    score("default")
    kdcache.build_cache(f"hf:{GPT2}", train, work / "top", logits="top32", **task)
    losses = ["ce=0.5", f"{__file__}:renormalised=0.5"]
    kdcache.distill(work / "top", student, work / "renormalised", loss=losses, **shared)
    score("renormalised")
    report("live", perplexity=live(work / "sampled", work / "default", student, test))


def live(cache: Path, like: Path, student: Path, test: Path) -> float:
    """The full distribution in a plain loop, with the batches and settings of the run `like`."""
    settings = json.loads((like / "config.json").read_text())
    teacher, remembered = transformers.AutoModelForCausalLM.from_pretrained(GPT2), {}
    torch.manual_seed(settings["seed"])
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(student)
    )
    decayed = [x for name, x in model.named_parameters() if x.dim() > 1]
    groups = [
        {"params": decayed},
        {"params": [x for x in model.parameters() if x.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings["weight_decay"], fused=True)
    dataset = kdcache.CachedDataset(cache, settings["batch_size"], logits=False)
    steps, warmup = settings["epochs"] * len(dataset), settings["warmup"]
    for step, batch in enumerate(b for _ in range(settings["epochs"]) for b in dataset):
        done = (step + 0.5) / steps
        cosine = (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = settings["lr"] * (done / warmup if done < warmup else cosine)
        taught = batch.next_tokens >= 0
        with torch.no_grad():  # the body gives the same each epoch, so only the head runs again
            for row, sample in enumerate(batch.sample_ids.tolist()):
                if sample not in remembered:
                    remembered[sample] = teacher.transformer(batch.input_ids[row, None])[0][
                        0, taught[row]
                    ]
            hidden = torch.cat([remembered[sample] for sample in batch.sample_ids.tolist()])
            targets = teacher.lm_head(hidden).softmax(1).mul_(0.5)
            targets[torch.arange(len(targets)), batch.next_tokens[taught]] += 0.5
        F.cross_entropy(model(batch.input_ids).logits[taught], targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    ids = transformers.AutoTokenizer.from_pretrained(GPT2)(
        test.read_text(), return_tensors="pt"
    ).input_ids[0]
    with torch.no_grad():
        rows = zip(ids[:-1].split(64), ids[1:].split(64), strict=True)
        total = sum(
            F.cross_entropy(model.eval()(x[None]).logits[0], y, reduction="sum") for x, y in rows
        )
    return math.exp(total / (len(ids) - 1))


def angles(data: Path, work: Path, size: int | None) -> None:
    """Between DistilGPT-2's gradient from stored targets and from GPT-2's whole distribution."""
    text = first_tokens(data / "valid.txt", 1024, work)
    teacher, student = map(
        transformers.AutoModelForCausalLM.from_pretrained, (GPT2, "distilbert/distilgpt2")
    )
    kdcache.build_cache(f"hf:{GPT2}", text, work / "cache", max_length=256, **LM)
    [batch] = kdcache.CachedDataset(work / "cache", 8, shuffle=False)
    real = batch.inputs >= 0
    with torch.no_grad():
        whole = teacher(batch.input_ids).logits[real].softmax(1)
    logs = student(batch.input_ids).logits[real].log_softmax(1)

    def gradient(loss: Tensor) -> Tensor:
        found = torch.autograd.grad(loss, [*student.parameters()], retain_graph=True)
        return torch.cat([x.flatten() for x in found]).double()

    exact, top = gradient(-(whole * logs).sum(1).mean()), tokens.top_entries(whole, 128)
    for name, entries, loss in (
        ("sample52", batch.logits[real], tokens.sparse_kd),
        ("top32", tokens.top_entries(whole, 32), tokens.sparse_kd),
        ("top128, renormalised", top, renormalised),
    ):
        picked = logs.gather(1, entries[..., 0].long().clamp(max=logs.shape[1] - 1))
        report(
            name,
            degrees=math.degrees(
                F.cosine_similarity(gradient(loss(picked, entries)), exact, 0).acos()
            ),
        )


def _contest(name: str, work: Path) -> dict[str, float]:
    """The second epoch's rate, and the process's peak."""
    if name == "kdcache":
        run = kdcache.distill(
            work / "cache", work / "student", work / "run", epochs=2, lr=1e-3, overwrite=True
        )
        seconds = run["epochs"][-1]["seconds"]
    else:
        config = transformers.AutoConfig.from_pretrained(work / "student")
        model = transformers.AutoModelForCausalLM.from_config(config)
        teacher = (
            transformers.AutoModelForCausalLM.from_pretrained(GPT2) if name == "live" else None
        )
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        [batch] = kdcache.CachedDataset(work / "cache", 8, logits=False)
        for _ in range(2):
            started = time.perf_counter()
            output = model(batch.input_ids, labels=batch.input_ids)
            loss = output.loss
            if teacher:
                with torch.no_grad():
                    targets = teacher(batch.input_ids).logits.softmax(-1).flatten(0, 1)
                logs = output.logits.log_softmax(-1).flatten(0, 1)
                loss = (loss + F.kl_div(logs, targets, reduction="batchmean")) / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds, output = time.perf_counter() - started, None
    return {
        "tokens_a_second": 4096 / seconds,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def speed(data: Path, work: Path, size: int | None) -> None:
    """One batch of 8 x 512 tokens, each contestant in its own process."""
    small_student(work)
    text = first_tokens(data / "valid.txt", 4096, work)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        pool.submit(kdcache.build_cache, f"hf:{GPT2}", text, work / "cache", **LM).result()
        for name in ("kdcache", "live", "no teacher"):
            report(name, **pool.submit(_contest, name, work).result())


def scale(data: Path, work: Path, size: int | None) -> None:
    """A random teacher of 150,000 tokens, whose ids compress worst and whose body costs nothing."""
    words, count = [f"w{number}" for number in range(150_000)], size or 4096
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(work / "teacher")
    config = transformers.GPT2Config(
        vocab_size=len(words), n_embd=64, n_layer=1, n_head=2, initializer_range=0.5
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(work / "teacher")
    (work / "text.txt").write_text(" ".join(words[n] for n in torch.randint(len(words), (count,))))
    built = kdcache.build_cache(
        work / "teacher", work / "text.txt", work / "cache", allow_low_accuracy=True, **LM
    )
    stored = sum(array["bytes"] for array in built["arrays"].values())
    report(
        "150,000 tokens",
        tokens=count,
        bytes_a_token=stored / count,
        ms_a_token=1000 * built["seconds"] / count,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sentences, sentiment, language, angles, speed, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", type=int)
    given = parser.parse_args()
    kdcache.keep_freed_memory()
    (given.work / given.part).mkdir(parents=True, exist_ok=True)
    parts[given.part](given.data, given.work / given.part, given.size)
