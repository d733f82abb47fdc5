"""From `--loss` options or a recipe to terms with their layers, or a clear refusal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from kdcache.errors import KdcacheError
from kdcache.losses.catalogue import LOSSES, Loss, Share, Term, get_recipe, parse_term
from kdcache.models.stages import find_stages
from kdcache.models.taps import Layer
from kdcache.progress import say
from kdcache.specs import Form
from kdcache.store.manifest import LOGITS, ArraySpec
from kdcache.tasks.common.base import Moments, Network, Targets, Task


@dataclass(frozen=True)
class Supply:
    """What the student, the labels and any cache offer to the losses."""

    task: Task
    student: Network
    targets: Targets
    has_labels: bool = True
    no_logits: str | None = "there is no teacher"  # why its logits cannot be used, if they cannot
    features: Mapping[str, ArraySpec] = field(default_factory=dict)
    teacher_embedding: str | None = None
    # Of a feature in a form. None compares raw features.
    moments: Callable[[str, str], Moments] | None = None

    def array_for(self, loss: Loss, layer: str) -> str | None:
        """The cached form of a teacher's layer that serves `loss` in the least space."""
        for form in loss.takes:
            if f"{layer}:{form}" in self.features:
                return f"{layer}:{form}"
        pooled = self.features.get(f"{layer}:pooled")
        is_vector = pooled is not None and pooled.layout.kind == "vector"
        return f"{layer}:pooled" if is_vector and not loss.needs_positions else None


def resolve_terms(specs: Sequence[Any], recipe: str, supply: Supply) -> list[Term]:
    """The loss on labels comes first. A term without a weight is left to be measured."""
    get_recipe(recipe)
    terms = [_complete(parse_term(x), supply) for x in specs] or _from_recipe(recipe, supply)
    labels = [term.label for term in terms]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise KdcacheError(f"--loss {repeated[0]} is given twice. Give it once, with one weight.")
    if not (terms := [term for term in terms if term.weight != 0]):
        raise KdcacheError(
            "No loss is left to train on. Name one with --loss; for a cache without logits or "
            "labels, build it again with a --feature."
        )
    return sorted(terms, key=lambda term: term.loss.takes != "labels")


def arrays_read(terms: Sequence[Term], supply: Supply) -> list[str]:
    names = (
        LOGITS
        if term.loss.takes == "logits"
        else supply.array_for(term.loss, term.teacher_layer or "")
        for term in terms
        if term.loss.takes != "labels"
    )
    return [name for name in dict.fromkeys(names) if name]


def _shares(recipe: str, supply: Supply) -> Sequence[Share]:
    """A recipe that leaves the classes to `kd` would waste the labels if it lost that term."""
    shares = get_recipe(recipe)
    names = [share.loss for share in shares]
    if not supply.no_logits or "kd" not in names or "ce" in names or _missing(LOSSES["ce"], supply):
        return shares
    say(f"The {recipe} recipe uses ce in place of kd: {supply.no_logits}.")
    return [replace(share, loss="ce") if share.loss == "kd" else share for share in shares]


def _from_recipe(recipe: str, supply: Supply) -> list[Term]:
    terms = []
    for share in _shares(recipe, supply):
        loss = LOSSES[share.loss]
        missing = _missing(loss, supply)
        if share.loss == "embedding" and not supply.array_for(loss, supply.teacher_embedding or ""):
            missing = f"the cache has none (build-cache --recipe {recipe} adds it)"
        if missing:
            say(f"The {recipe} recipe drops {share.loss}: {missing}.")
        elif not loss.is_on_layers:
            terms.append(_complete(Term(share.loss, loss, share=share.share), supply))
        else:
            option = f"--recipe {recipe}"
            pairs = _default_layers(share.loss, loss, supply, share.stages or 1, option)
            terms += [
                Term(share.loss, loss, ours.name, theirs, share=share.share / len(pairs))
                for ours, theirs in pairs
            ]
    return terms


def _missing(loss: Loss, supply: Supply) -> str | None:
    if loss.takes == "logits" and supply.no_logits:
        return supply.no_logits
    if loss.takes == "labels" and not supply.has_labels:
        return "the data has no labels"
    return None if loss.is_on_layers or supply.student.classes else "the student has no logits"


def _complete(term: Term, supply: Supply) -> Term:
    if not term.teacher_layer and term.loss is LOSSES.get(term.name, term.loss):
        own = supply.task.own_form(term.name, term.loss, supply.student, supply.targets)
        term = replace(term, loss=own)
    if term.weight is None and term.loss.is_anchor:
        term = replace(term, weight=term.share)
    if missing := _missing(term.loss, supply):
        raise KdcacheError(f"--loss {term.name} cannot be used: {missing}.")
    if not term.loss.is_on_layers:
        return term
    form = term.loss.takes[0]
    if term.teacher_layer is None or term.student_layer is None:
        option = f"--feature LAYER:{form}"
        [(ours, theirs)] = _default_layers(term.name, term.loss, supply, 1, option)
        return replace(term, student_layer=ours.name, teacher_layer=theirs)
    ours = supply.student.layers[term.student_layer]
    layer, _, named_form = term.teacher_layer.rpartition(":")
    if named_form in get_args(Form):  # an array's name serves for its layer's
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
    stages = find_stages(supply.student.layers)
    if loss.takes[0] != "pooled" and maps and stages:
        return list(zip(stages[::-1], maps[::-1][:count], strict=False))[::-1]
    if usable and not loss.needs_positions and supply.student.embedding:
        theirs = supply.teacher_embedding if supply.teacher_embedding in usable else usable[-1]
        assert theirs
        return [(supply.student.embedding, theirs)]
    if maps:
        raise KdcacheError(f"{name} needs a feature map of the student. See 'kdcache layers'.")
    raise KdcacheError(
        f"{name} needs a layer in the {loss.takes[0]} form, and the cache holds "
        f"{', '.join(supply.features) or 'no features'}. Add one with: build-cache {option}"
    )
