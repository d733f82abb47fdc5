"""The table of losses and recipes, and the syntax of `--loss`."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from kdcache import losses, usercode
from kdcache.errors import KdcacheError, unknown
from kdcache.specs import Form

LABEL_FIELDS = ("labels", "mix_labels", "mix_weights")


@dataclass(frozen=True)
class Loss:
    function: Callable[..., Tensor]
    # What it compares: labels, logits, or a layer in the first of these forms that is cached.
    takes: Literal["labels", "logits"] | tuple[Form, ...]
    options: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()  # fields of the batch that it is also given
    adaptor: Literal["project", "linear", "transformer"] | None = None
    # An anchor's share is its weight. The others' gradients are measured against the anchors'.
    is_anchor: bool = False
    strength: float = 1.0  # of its measured weight, the part that it gets
    needs_positions: bool = False
    needs_softmax: bool = False

    @property
    def is_on_layers(self) -> bool:
        return not isinstance(self.takes, str)

    @property
    def is_standardised(self) -> bool:
        """An adaptor could match a raw feature's mean by itself, and leave the student idle."""
        return self.adaptor in ("project", "linear")


def _on_softmax(function: Callable[..., Tensor], *options: str, **fields: Any) -> Loss:
    return Loss(function, "logits", ("temperature", *options), needs_softmax=True, **fields)


_POOLED: tuple[Form, ...] = ("pooled", "map")
LOSSES = {
    "ce": Loss(losses.ce, "labels", ("label_smoothing",), is_anchor=True),
    "kd": _on_softmax(losses.kd, "standardize", is_anchor=True),
    "soft_ce": _on_softmax(losses.soft_ce, is_anchor=True),
    "dkd": _on_softmax(losses.dkd, "alpha", "beta", reads=LABEL_FIELDS),
    "dist": _on_softmax(losses.dist, "inter_weight", "intra_weight"),
    "cwd": Loss(losses.cwd, ("map",), ("temperature",), adaptor="project", needs_positions=True),
    "embedding": Loss(losses.fitnet, _POOLED, adaptor="linear"),
    "fitnet": Loss(losses.fitnet, ("map",), adaptor="project"),
    "feature_mse": Loss(losses.feature_mse, ("map",), adaptor="project"),
    "cosine": Loss(losses.cosine, _POOLED, adaptor="project"),
    "at": Loss(losses.at, ("attention", "map"), needs_positions=True),
    "attention_kl": Loss(losses.attention_kl, ("distribution",), needs_positions=True),
    "vector": Loss(losses.vector, _POOLED),
    "sp": Loss(losses.sp, ("map",)),
    "rkd": Loss(losses.rkd, _POOLED, ("distance_weight", "angle_weight")),
    # At full strength these cost a small student more than they teach it.
    "pkt": Loss(losses.pkt, _POOLED, strength=0.1),
    "pkdt": Loss(losses.pkdt, _POOLED, adaptor="transformer", strength=0.1),
}


@dataclass(frozen=True)
class Share:
    """One loss of a recipe. The share is divided among the model's last `stages` stages."""

    loss: str
    share: float
    stages: int = 0


_LABELS_AND_LOGITS = (Share("kd", 0.5), Share("ce", 0.5))
RECIPES: dict[str, tuple[Share, ...]] = {
    "standard": (*_LABELS_AND_LOGITS, Share("embedding", 1)),
    # Lighter, since a general teacher's embedding also holds what the labels say to ignore.
    "embedding": (*_LABELS_AND_LOGITS, Share("embedding", 0.2)),
    "dense": _LABELS_AND_LOGITS,
    "classification": _LABELS_AND_LOGITS,
    "features": (Share("ce", 0.7), Share("kd", 0.3), Share("feature_mse", 0.5, stages=3)),
    "vectors": (Share("vector", 1),),
    "hidden": (*_LABELS_AND_LOGITS, Share("fitnet", 1, stages=2)),
    "transformer": (
        *_LABELS_AND_LOGITS,
        Share("fitnet", 1, stages=2),
        Share("attention_kl", 0.5, stages=2),
    ),
    "face": (Share("kd", 0.4), Share("rkd", 0.6)),
    "few-shot": (Share("ce", 0.3), Share("rkd", 0.4), Share("sp", 0.3, stages=1)),
    "segmentation": (Share("kd", 0.2), Share("at", 0.4, stages=1), Share("sp", 0.4, stages=1)),
    "detection": (Share("kd", 0.3), Share("ce", 0.3), Share("at", 0.4, stages=2)),
}


def get_recipe(name: str) -> tuple[Share, ...]:
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name]


@dataclass(frozen=True)
class Term:
    """One `--loss`. Layers and weight are None until they are given or chosen."""

    name: str
    loss: Loss
    student_layer: str | None = None
    teacher_layer: str | None = None
    weight: float | None = None
    share: float = 1.0  # without a weight: the size of its gradient, as a share of the anchors'

    @property
    def label(self) -> str:
        layers = f"@{self.student_layer}:{self.teacher_layer}" if self.teacher_layer else ""
        return self.name + layers

    def __str__(self) -> str:
        return self.label if self.weight is None else f"{self.label}={self.weight:.12g}"


def _users_own(function: Callable[..., Tensor]) -> Loss:
    """It declares what it reads by the names of its parameters."""
    try:
        names = list(inspect.signature(function).parameters)[2:]
    except ValueError:  # a built-in function has no signature
        names = []
    options = tuple(name for name in names if name not in LABEL_FIELDS)
    return Loss(function, "logits", options, tuple(name for name in names if name in LABEL_FIELDS))


def parse_term(spec: Any) -> Term:
    """`NAME[@STUDENT_LAYER:TEACHER_LAYER][=WEIGHT]`, or a function of two sets of logits."""
    if isinstance(spec, Term):
        return spec
    if callable(spec):
        return Term(getattr(spec, "__name__", "custom"), _users_own(spec))
    match = re.fullmatch(r"([^@=]+)(?:@([^:=]+):([^=]+))?(?:=(.+))?", str(spec).strip())
    try:
        weight = float(match[4]) if match and match[4] else None
    except ValueError:
        match = weight = None
    if not match or (weight is not None and not 0 <= weight < math.inf):
        raise KdcacheError(
            f"Cannot read --loss {spec}. Write NAME[@STUDENT_LAYER:TEACHER_LAYER][=WEIGHT], with a "
            "weight of 0 or more, such as kd=0.7 or at@stage3:layer4."
        )
    name, student_layer, teacher_layer = match.groups()[:3]
    if name in LOSSES:
        loss = LOSSES[name]
        if teacher_layer and not loss.is_on_layers:
            raise KdcacheError(
                f"{name} compares {loss.takes}, so it takes no layers: --loss {name}"
            )
    elif usercode.names_code(name):
        loss = _users_own(usercode.load_function(name))
        if teacher_layer:
            loss = replace(loss, takes=("map", "pooled", "attention", "distribution"))
    else:
        raise unknown("loss", name, LOSSES, "Your own is file.py:function.")
    return Term(name, loss, student_layer, teacher_layer, weight)
