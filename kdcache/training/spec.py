"""Every setting of a run, resolved, with digests of all that it depends on. It is config.json."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from kdcache.config import DistillOptions, FitOptions, Optimizer, TrainOptions
from kdcache.losses.catalogue import LOSSES, Term
from kdcache.specs import AnyPreprocessing, Spec, Tokenizing
from kdcache.upgrade import upgrade_run_settings

# What a run learns does not depend on these, or depends on them through another field.
_FREE = {
    *("device", "overwrite", "tensorboard", "local_copy", "allow_few_views", "skip_unreadable"),
    *("image_size", "normalize", "max_length", "weights", "recipe"),
    *("given", "races", "loss", "depends_on", "takes_bf16"),
}


def _in_brief(own: AnyPreprocessing) -> AnyPreprocessing:
    """run.json holds the tokenizer itself."""
    return own.model_copy(update={"files": ""}) if isinstance(own, Tokenizing) else own


class Race(Spec):
    lr: float
    strength: float  # of the losses on layers
    steps: int
    loss: float | None  # on held-back rows; None if it diverged


class RunSpec(DistillOptions, TrainOptions):
    task: str
    batch_size: int
    epochs: int
    lr: float
    optimizer: Optimizer
    weight_decay: float
    temperature: float = 1.0
    loss: tuple[str, ...]
    preprocessing: Annotated[AnyPreprocessing, AfterValidator(_in_brief)]
    given: dict[str, Any]  # the options that the user set
    depends_on: dict[str, str]
    races: tuple[Race, ...] = Field(())
    takes_bf16: bool = False  # a trial chose it for --precision auto on a CPU

    @staticmethod
    def read(body: dict[str, Any]) -> "RunSpec":
        body = body if "given" in body else upgrade_run_settings(body)
        return RunSpec.model_validate({k: v for k, v in body.items() if k in RunSpec.model_fields})

    @property
    def starts_trained(self) -> bool:
        return bool(self.pretrained or self.weights or self.student_layers)

    @property
    def as_options(self) -> dict[str, Any]:
        """What a resumed run takes for the options that are left out. Stored text runs no code."""
        settled = self.model_dump(exclude=_FREE | {"lr"}, mode="json")
        names = [spec.partition("@")[0].partition("=")[0] for spec in self.given.get("loss", ())]
        names_code = not all(name in LOSSES for name in names)
        return settled | {k: v for k, v in self.given.items() if k != "loss" or not names_code}

    def weighted(self, terms: Sequence[Term]) -> list[Term]:
        """`terms`, with this run's weights for those that have none."""
        weights = {
            label: float(w) for label, _, w in (x.rpartition("=") for x in self.loss) if label
        }
        return [replace(t, weight=weights.get(t.label)) if t.weight is None else t for t in terms]

    def changes(self, now: "RunSpec", terms: Sequence[Term]) -> list[str]:
        """How `now`, which is not yet tuned, differs from this run."""
        free = _FREE | ({"lr"} if "lr" not in now.given else set())
        old, new = (spec.model_dump(exclude=free, mode="json") for spec in (self, now))
        old["loss"], new["loss"] = list(self.loss), [str(term) for term in self.weighted(terms)]
        changes = [
            f"{key} was {old[key]} and is now {new[key]}" for key in old if old[key] != new[key]
        ]
        return changes + [
            f"{what} changed, from {before} to {now.depends_on.get(what)}"
            for what, before in self.depends_on.items()
            if now.depends_on.get(what) != before
        ]

    @property
    def identity(self) -> str:
        """Equal for two runs that would learn the same."""
        return json.dumps(self.model_dump(exclude=_FREE - {"loss", "depends_on"}, mode="json"))


def as_given(options: FitOptions) -> dict[str, Any]:
    given = options.model_dump(
        exclude_unset=True, exclude={"loss", "overwrite", "device"}, mode="json"
    )
    specs = getattr(options, "loss", ())
    return given | ({"loss": [getattr(x, "__name__", str(x)) for x in specs]} if specs else {})
