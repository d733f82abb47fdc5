"""Language models. A model's pass gives hidden states, and its head is applied in pieces."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdcache.errors import KdcacheError, unknown
from kdcache.inputs.base import Prepared
from kdcache.inputs.batch import Batch
from kdcache.losses import tokens
from kdcache.losses.catalogue import LOSSES, Loss
from kdcache.models.placement import evaluating
from kdcache.models.taps import OUTPUT, Layers
from kdcache.models.text.head import Head, hidden_states
from kdcache.models.text.tokenizers import restore
from kdcache.padding import PAD, widened
from kdcache.specs import Layout, Tokenizing
from kdcache.tasks.common.base import (
    LabelLoss,
    Network,
    Outputs,
    Predictor,
    Scores,
    Shown,
    Targets,
    refuse_balance,
)
from kdcache.tasks.common.evidence import Evidence
from kdcache.tasks.common.text import TextTask, keywords

_MOST_ENTRIES = 1024
_LEAST_ACCURACY = 0.02  # the commonest word alone does better
_PRIME = 2**31 - 1


@dataclass(frozen=True)
class Prediction:
    inputs: Tensor
    hidden: Tensor
    head: Head


class CausalLm(TextTask):
    name = "causal-lm"
    model_kind = "language model"
    labels = "tokens"
    metric, lower_is_better = "perplexity", True
    recipe, temperature, batch_size = "classification", 1.0, 8
    fewest_classes, labels_are_placed = 0, True
    layout, activation = Layout(kind="sequence"), None
    heads, scored = ("teacher",), "predictor"
    unnamed_logits = OUTPUT
    has_onnx = False

    def call(self, module: nn.Module, inputs: Tensor) -> Tensor:
        return hidden_states(module, **keywords(module, inputs))

    def inference_batch(self, preprocessing: Tokenizing, device: torch.device) -> int:
        """Its rows are full."""
        return max((1 << 10 if device.type == "cpu" else 1 << 14) // preprocessing.max_length, 2)

    def candidates(self, output: Any) -> dict[str, Tensor]:
        return {OUTPUT: output}

    def logits(self, output: Any, classes: int) -> None:
        return None

    def trace(self, prepared: Prepared) -> Layers:
        layers = super().trace(prepared)
        changed = layers.inputs.clone()
        changed[0, -1] = changed[0, 0]
        with evaluating(layers.module):
            later = self.call(layers.module, changed)
        if not later[0, :-1].allclose(layers.output[0, :-1], 1e-3, 1e-3):
            raise KdcacheError(
                f"{prepared.model.name} looks at later tokens. Choose a causal model."
            )
        return layers

    def class_count(self, preprocessing: Tokenizing, classes: int) -> int:
        return preprocessing.vocabulary

    def network(self, prepared: Prepared, classes: int) -> Network:
        return Network(
            prepared.model.module, self.trace(prepared), prepared.preprocessing.vocabulary, None
        )

    # The teacher's targets

    def logits_encoding(self, chosen: str | None) -> str:
        found = re.fullmatch(r"(sample|top)([1-9]\d*)", chosen or "sample52")
        if not found or int(found[2]) > _MOST_ENTRIES:
            choices = ["sampleK (such as sample52)", f"topK, with K up to {_MOST_ENTRIES}", "none"]
            raise unknown(f"--logits for {self.name}", str(chosen), choices)
        return f"{found[1]}{found[2]}-entries"

    def stored_logits(
        self, prepared: Prepared, inputs: Tensor, values: Tensor, chosen: str | None
    ) -> Tensor:
        """From hidden states to (N, L, K, 2) entries."""
        encoding, vocabulary = self.logits_encoding(chosen), prepared.preprocessing.vocabulary
        count, is_top = min(int(re.findall(r"\d+", encoding)[0]), vocabulary), "top" in encoding
        inputs = widened(inputs - PAD, (values.shape[1],)) + PAD
        mask = inputs != PAD
        offsets, entries = _offsets(inputs)[mask], []
        for rows, logits in Head.of(prepared.model.module, vocabulary).pieces(values[mask]):
            shares = logits.softmax(1)
            entries.append(
                tokens.top_entries(shares, count)
                if is_top
                else tokens.sampled_entries(shares, count, offsets[rows])
            )
        stored = values.new_zeros(*mask.shape, count + is_top, 2)
        stored[mask] = torch.cat(entries)
        return stored

    def mean_logits(self, logits: list[Tensor]) -> Tensor:
        raise KdcacheError(f"{self.name} takes one --teacher.")

    def judge(self, layers: Layers) -> Callable[[Tensor, Batch], Evidence]:
        def evidence(entries: Tensor, batch: Batch) -> Evidence:
            following = _following(batch)
            samples = batch.sample_ids[:, None].expand_as(following)
            return Evidence(samples.flatten(), following.flatten(), _likeliest(entries).flatten())

        return evidence

    def doubt(self, evidence: Evidence, classes: Sequence[str]) -> str | None:
        accuracy = (evidence.labels == evidence.predicted).float().mean().item()
        return (
            f"predicts only {accuracy:.1%} of the next tokens"
            if accuracy < _LEAST_ACCURACY
            else None
        )

    def statistics(self, batches: Iterable[Batch], classes: Sequence[str]) -> Scores:
        rows = right = taught = 0
        for batch in batches:
            assert batch.logits is not None
            following, rows = _following(batch), rows + len(batch)
            right += int((_likeliest(batch.logits) == following).sum())
            taught += int((following != PAD).sum())
        return {"rows": rows, "tokens": taught, "top1": 100 * right / max(taught, 1)}

    def caption(self, logits: Tensor, classes: Sequence[str]) -> list[str]:
        return []

    # Training

    def step(self, network: Network, batch: Batch) -> Outputs:
        """Its `logits` are the log-probabilities of the teacher's entries, at the taught tokens."""
        hidden, following = self.call(network.module, batch.inputs), _following(batch)
        taught = following != PAD
        ids = following[taught][:, None]
        if batch.logits is not None:
            ids = torch.cat(
                [ids, batch.logits[taught][..., 0].long().clamp(max=network.classes - 1)], 1
            )
        logs = Head.of(network.module, network.classes).log_probabilities(hidden[taught], ids)
        return Outputs(hidden, logs[:, 1:], -logs[:, 0].sum() / max(len(logs), 1))

    def label_loss(self, network: Network, targets: Targets) -> LabelLoss:
        refuse_balance(targets, self)
        if targets.smoothing:
            raise KdcacheError(f"Label smoothing needs every logit, so it is not for {self.name}.")

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            assert outputs.own_loss is not None
            return outputs.own_loss

        return loss

    def own_form(self, name: str, loss: Loss, network: Network, targets: Targets) -> Loss:
        if loss.takes != "logits":
            return loss
        if name in LOSSES and name not in ("kd", "soft_ce"):
            raise KdcacheError(
                f"--loss {name} needs every logit, so it is not for {self.name}. Use kd."
            )
        function = tokens.sparse_kd if name in LOSSES else loss.function

        def on_taught(
            student: Tensor, teacher: Tensor, next_tokens: Tensor, temperature: float
        ) -> Tensor:
            if temperature != 1:
                raise ValueError("the cache holds targets for --temperature 1 only")
            return function(student, teacher[next_tokens != PAD])

        return replace(loss, function=on_taught, options=("temperature",), reads=("next_tokens",))

    # Using a trained model

    def predictor(self, network: Network) -> Predictor:
        def predict(inputs: Tensor) -> Prediction:
            hidden = self.call(network.module, inputs).detach()
            return Prediction(inputs, hidden, Head.of(network.module, network.classes))

        return predict

    def exported(
        self, network: Network, predict: Predictor
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        def outputs(inputs: Tensor) -> dict[str, Tensor]:
            return {"logits": network.module(**keywords(network.module, inputs)).logits}

        return outputs

    @torch.no_grad()
    def observe(self, prediction: Prediction, batch: Batch) -> Any:
        following = _following(batch)
        wanted, sums = following[following != PAD], np.zeros(3)
        for rows, logits in prediction.head.pieces(prediction.hidden[following != PAD].float()):
            surprise = nn.functional.cross_entropy(logits, wanted[rows], reduction="sum")
            sums += len(logits), surprise.item(), (logits.argmax(1) == wanted[rows]).sum().item()
        return sums

    def score(self, observations: list[Any], classes: Sequence[str]) -> Scores:
        count, surprise, right = np.sum(observations, 0).tolist()
        if not count:
            return {}
        perplexity = math.exp(min(surprise / count, 700))
        return {"perplexity": perplexity, "top1": 100 * right / count, "tokens": int(count)}

    def describe(self, prediction: Prediction, shown: Shown) -> list[Scores]:
        """The likeliest next tokens."""
        last, tokenizer = (prediction.inputs != PAD).sum(1) - 1, restore(shown.preprocessing)
        rows = []
        for _, logits in prediction.head.pieces(prediction.hidden[torch.arange(len(last)), last]):
            top = logits.softmax(1).topk(5)
            for ids, shares in zip(top.indices.tolist(), top.values.tolist(), strict=True):
                pairs = [
                    (tokenizer.decode([i]), share) for i, share in zip(ids, shares, strict=True)
                ]
                rows.append(
                    {
                        "top": [{"token": token, "probability": share} for token, share in pairs],
                        "summary": ", ".join(
                            f"{token!r} {share:.1%}" for token, share in pairs[:3]
                        ),
                    }
                )
        return rows


def _following(batch: Batch) -> Tensor:
    assert batch.next_tokens is not None
    return batch.next_tokens


def _likeliest(entries: Tensor) -> Tensor:
    ids, weights = entries.unbind(-1)
    best = weights.masked_fill(ids == tokens.TAIL, 0).argmax(-1, keepdim=True)
    return ids.gather(-1, best)[..., 0].long()


def _offsets(inputs: Tensor) -> Tensor:
    """A number in [0, 1) for each token, from its row's ids alone, so that every build agrees."""
    places = torch.arange(1, inputs.shape[1] + 1, device=inputs.device)
    mixed = ((inputs + 1) * places * 7919 % _PRIME).square().remainder(_PRIME).sum(1, keepdim=True)
    mixed = (mixed + places * 2654435761) % _PRIME
    for factor in (48271, 69621):
        mixed = (mixed ^ mixed >> 15) * factor % _PRIME
    return (mixed >> 7).float() / 2**24


TASK = CausalLm()
