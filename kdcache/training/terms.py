"""From `--loss` options or a recipe to terms with their layers and weights, or a clear refusal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kdcache.config import RecipeName
from kdcache.errors import KdcacheError
from kdcache.losses.catalogue import LOSSES, RECIPES, Loss, Term, parse_term
from kdcache.models.taps import Layer, Layers
from kdcache.progress import say
from kdcache.store.manifest import ArraySpec


@dataclass(frozen=True)
class Supply:
    """What the cache and the student offer to the losses."""

    student: Layers
    student_has_logits: bool
    has_labels: bool
    no_logits: str | None  # why the teacher's logits cannot be used, if they cannot
    dense_logits: bool
    features: Mapping[str, ArraySpec]
    teacher_embedding: str | None

    def array_for(self, loss: Loss, layer: str) -> str | None:
        """The cached form of a teacher's layer that serves `loss` in the least space."""
        for form in loss.takes:
            if f"{layer}:{form}" in self.features:
                return f"{layer}:{form}"
        pooled = self.features.get(f"{layer}:pooled")
        is_vector = pooled is not None and pooled.layout.kind == "vector"
        return f"{layer}:pooled" if is_vector and not loss.needs_positions else None


def resolve_terms(
    specs: Sequence[Any], recipe: RecipeName, supply: Supply, batch_size: int
) -> list[Term]:
    if specs:
        terms = [_complete(parse_term(spec), supply, batch_size) for spec in specs]
    else:
        terms = _from_recipe(recipe, supply, batch_size)
    labels = [term.label for term in terms]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise KdcacheError(f"--loss {repeated[0]} is given twice. Give it once, with one weight.")
    if not (terms := [term for term in terms if term.weight]):
        raise KdcacheError(
            "No loss is left to train on. Name one with --loss; for a cache without logits or "
            "labels, build it with --task embedding or a --feature."
        )
    return terms


def _from_recipe(recipe: RecipeName, supply: Supply, batch_size: int) -> list[Term]:
    terms = []
    for share in RECIPES[recipe]:
        loss = LOSSES[share.loss]
        if missing := _missing(loss, supply):
            say(f"The {recipe} recipe drops {share.loss}: {missing}.")
            continue
        weight = share.share * loss.default_weight(batch_size)
        if isinstance(loss.takes, str):
            terms.append(Term(share.loss, loss, weight=weight))
            continue
        pairs = _default_layers(share.loss, loss, supply, share.stages or 1, f"--recipe {recipe}")
        terms += [
            Term(share.loss, loss, ours.name, theirs, weight / len(pairs)) for ours, theirs in pairs
        ]
    return terms


def _missing(loss: Loss, supply: Supply) -> str | None:
    if isinstance(loss.takes, str) and not supply.student_has_logits:
        return "the student has no logits"
    if loss.takes == "labels" and not supply.has_labels:
        return "the data has no labels"
    return supply.no_logits if loss.takes == "logits" else None


def _complete(term: Term, supply: Supply, batch_size: int) -> Term:
    if term.name == "cwd" and supply.dense_logits and not term.teacher_layer:
        term = replace(term, loss=replace(term.loss, takes="logits", adaptor=None))
    if term.weight is None:
        term = replace(term, weight=term.loss.default_weight(batch_size))
    if missing := _missing(term.loss, supply):
        raise KdcacheError(f"--loss {term.name} cannot be used: {missing}.")
    if isinstance(term.loss.takes, str):
        return term
    form = term.loss.takes[0]
    if term.teacher_layer is None or term.student_layer is None:
        [(ours, theirs)] = _default_layers(
            term.name, term.loss, supply, 1, f"--feature LAYER:{form}"
        )
        return replace(term, student_layer=ours.name, teacher_layer=theirs)
    ours = supply.student[term.student_layer]
    layer, _, named_form = term.teacher_layer.rpartition(":")
    if named_form in ("map", "attention", "pooled"):  # an array's name serves for its layer's
        term = replace(term, teacher_layer=layer)
    assert term.teacher_layer
    array = supply.array_for(term.loss, term.teacher_layer)
    if array is None:
        raise KdcacheError(
            f"--loss {term.label} needs {term.teacher_layer}:{form}, and the cache holds "
            f"{', '.join(supply.features) or 'no features'}. Add it with: build-cache --feature "
            f"{term.teacher_layer}:{form}"
        )
    is_flat = "vector" in (ours.layout.kind, supply.features[array].layout.kind)
    if term.loss.needs_positions and is_flat:
        raise KdcacheError(f"--loss {term.label} compares positions, so it needs two feature maps.")
    return term


def _default_layers(
    name: str, loss: Loss, supply: Supply, count: int, option: str
) -> list[tuple[Layer, str]]:
    """The deepest `count` cached layers that serve `loss`, each with a layer of the student."""
    cached = {
        a.layer: a for a in sorted(supply.features.values(), key=lambda a: a.depth) if a.layer
    }
    usable = [layer for layer in cached if supply.array_for(loss, layer)]
    maps = [layer for layer in usable if cached[layer].layout.kind != "vector"]
    stages = supply.student.stages()
    if loss.takes[0] != "pooled" and maps and stages:
        return list(zip(stages[::-1], maps[::-1][:count], strict=False))[::-1]
    if usable and not loss.needs_positions:
        theirs = supply.teacher_embedding if supply.teacher_embedding in usable else usable[-1]
        assert theirs
        return [(supply.student.embedding(supply.student_has_logits), theirs)]
    if maps:
        raise KdcacheError(f"{name} needs a feature map of the student. See 'kdcache layers'.")
    raise KdcacheError(
        f"{name} needs a layer in the {loss.takes[0]} form, and the cache holds "
        f"{', '.join(supply.features) or 'no features'}. Add one with: build-cache {option}"
    )
