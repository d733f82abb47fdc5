"""The table of losses and recipes, and the syntax of `--loss`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from kdcache import losses, usercode
from kdcache.config import RecipeName
from kdcache.errors import KdcacheError, unknown
from kdcache.specs import Form

REFERENCE_BATCH = 64


@dataclass(frozen=True)
class Loss:
    function: Callable[..., Tensor]
    # What it compares: labels, logits, or a layer in the first of these forms that is cached.
    takes: Literal["labels", "logits"] | tuple[Form, ...]
    base_weight: float = 1.0
    adaptor: Literal["project", "transformer"] | None = None
    shrinks_with_batch: bool = False
    needs_positions: bool = False

    def default_weight(self, batch_size: int) -> float:
        return self.base_weight * (batch_size / REFERENCE_BATCH if self.shrinks_with_batch else 1)


_POOLED: tuple[Form, ...] = ("pooled", "map")
LOSSES = {
    "ce": Loss(losses.ce, "labels"),
    "kd": Loss(losses.kd, "logits"),
    "soft_ce": Loss(losses.soft_ce, "logits"),
    "dkd": Loss(losses.dkd, "logits"),
    "dist": Loss(losses.dist, "logits", 2),
    "cwd": Loss(losses.cwd, ("map",), 5, "project", needs_positions=True),
    "fitnet": Loss(losses.fitnet, ("map",), 100, "project"),
    "feature_mse": Loss(losses.feature_mse, ("map",), 1, "project"),
    "cosine": Loss(losses.cosine, _POOLED, 1, "project"),
    "at": Loss(losses.at, ("attention", "map"), 1000, needs_positions=True),
    "sp": Loss(losses.sp, ("map",), 3000, shrinks_with_batch=True),
    "rkd": Loss(losses.rkd, _POOLED, 25),
    "pkt": Loss(losses.pkt, _POOLED, 30000, shrinks_with_batch=True),
    "pkdt": Loss(losses.pkdt, _POOLED, 30000, "transformer", shrinks_with_batch=True),
}


@dataclass(frozen=True)
class Share:
    """One loss of a recipe. The share is divided among the model's last `stages` stages."""

    loss: str
    share: float
    stages: int = 0


RECIPES: dict[RecipeName, tuple[Share, ...]] = {
    "classification": (Share("kd", 0.5), Share("ce", 0.5)),
    "features": (Share("ce", 0.7), Share("kd", 0.3), Share("feature_mse", 0.5, stages=3)),
    "face": (Share("kd", 0.4), Share("rkd", 0.6)),
    "few-shot": (Share("ce", 0.3), Share("rkd", 0.4), Share("sp", 0.3, stages=1)),
    "segmentation": (Share("kd", 0.2), Share("at", 0.4, stages=1), Share("sp", 0.4, stages=1)),
    "detection": (Share("kd", 0.3), Share("ce", 0.3), Share("at", 0.4, stages=2)),
}


@dataclass(frozen=True)
class Term:
    """One `--loss`. Layers and weight are None until they are given or chosen."""

    name: str
    loss: Loss
    student_layer: str | None = None
    teacher_layer: str | None = None
    weight: float | None = None

    @property
    def label(self) -> str:
        layers = f"@{self.student_layer}:{self.teacher_layer}" if self.teacher_layer else ""
        return self.name + layers

    def __str__(self) -> str:
        return self.label if self.weight is None else f"{self.label}={self.weight:g}"


def parse_term(spec: Any) -> Term:
    """`NAME[@STUDENT_LAYER:TEACHER_LAYER][=WEIGHT]`, or a function of two sets of logits."""
    if callable(spec):
        return Term(getattr(spec, "__name__", "custom"), Loss(spec, "logits"))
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
        if teacher_layer and isinstance(loss.takes, str):
            raise KdcacheError(
                f"{name} compares {loss.takes}, so it takes no layers: --loss {name}"
            )
    elif usercode.names_code(name):
        loss = Loss(usercode.load_function(name), "logits")
        if teacher_layer:
            loss = replace(loss, takes=("map", "pooled", "attention"))
    else:
        raise unknown("loss", name, LOSSES, "Your own is file.py:function.")
    return Term(name, loss, student_layer, teacher_layer, weight)
