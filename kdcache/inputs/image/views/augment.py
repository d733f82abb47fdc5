"""The operations that `--augment` lists, and the presets that name some lists.

Caches store the text of a list, so the values that a name stands for never change.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from kdcache.errors import KdcacheError, unknown
from kdcache.inputs.image.views import parameters as p
from kdcache.reading import LabelKind


class Operation(NamedTuple):
    default: float
    largest: float
    meaning: str


_CHANCE = "the share of views that get it"
OPERATIONS = {
    "crop": Operation(0.6, 1, "the smallest share of the area, or a range such as 0.2:0.8"),
    "shift": Operation(1 / 14, 0.5, "the largest shift, as a share of the side"),
    "flip": Operation(0.5, 1, _CHANCE),
    "vflip": Operation(0.5, 1, _CHANCE),
    "rot90": Operation(1, 1, _CHANCE),
    "rotate": Operation(30, 180, "the largest angle in degrees"),
    "shear": Operation(0.3, 0.5, "the largest slope"),
    "colour": Operation(0.2, 1, "the largest relative change"),
    "greyscale": Operation(0.2, 1, _CHANCE),
    "solarise": Operation(0.4, 0.5, "the largest share of the range that is folded down"),
    "randaugment": Operation(0.5, 1, "the chance that a picked change is made"),
    "blur": Operation(1, 10, "the largest standard deviation in pixels"),
    "erase": Operation(0.25, 1, _CHANCE),
    "mixup": Operation(0.25, 1, _CHANCE),
    "cutmix": Operation(0.25, 1, _CHANCE),
}
_SPELLINGS = {
    "hflip": "flip",
    "rotation": "rotate",
    "color": "colour",
    "grayscale": "greyscale",
    "solarize": "solarise",
    "erasing": "erase",
}
_MIXING = ("mixup", "cutmix")
_PICKED = ("rotate", "shear", "colour", "solarise")  # what randaugment picks from
_APPEARANCE = (*_PICKED, "greyscale", "blur", "erase")
_CANNOT_FOLLOW: dict[LabelKind, tuple[tuple[str, ...], str]] = {
    "numbers": (_MIXING, "a mix of two images has no known value"),
    "masks": (_MIXING, "a mask describes one image"),
    "boxes": (("rotate", "shear", *_MIXING), "a box fits one upright object of one image"),
}


@dataclass(frozen=True)
class Augment:
    """The value of each of OPERATIONS. One that is 0 is off."""

    crop: float = 0
    largest_crop: float = 1
    shift: float = 0
    flip: float = 0
    vflip: float = 0
    rot90: float = 0
    rotate: float = 0
    shear: float = 0
    colour: float = 0
    greyscale: float = 0
    solarise: float = 0
    randaugment: float = 0
    blur: float = 0
    erase: float = 0
    mixup: float = 0
    cutmix: float = 0

    @property
    def mixes(self) -> bool:
        return bool(self.among(_MIXING))

    @property
    def varies(self) -> bool:
        """False when every view of an image is the same."""
        return self != Augment(
            flip=self.flip == 1, vflip=self.vflip == 1, greyscale=self.greyscale == 1
        )

    @property
    def width(self) -> int:
        if self.mixes:
            return p.MIXED_BLUR_WIDTH if self.blur else p.MIXED_WIDTH
        return p.IMAGE_WIDTH if self.among(_APPEARANCE) else p.GEOMETRY_WIDTH

    def among(self, names: tuple[str, ...]) -> list[str]:
        """Those of the named operations that are on."""
        return [name for name in names if getattr(self, name)]

    def check_followed_by(self, labels: LabelKind) -> None:
        names, why = _CANNOT_FOLLOW.get(labels, ((), ""))
        if refused := self.among(names):
            rest = _settled(replace(self, **dict.fromkeys(refused, 0)))
            raise KdcacheError(
                f"{labels.capitalize()} cannot follow {', '.join(refused)}: {why}. "
                f"Use --augment {rest}"
            )

    def __str__(self) -> str:
        """The shortest list that means this."""
        lists = []
        for name, preset in PRESETS.items():
            changes = [self._term(op) for op in OPERATIONS if self._term(op) != preset._term(op)]
            lists.append(changes if changes and name == "none" else [name, *changes])
        shortest = min(lists, key=len)
        return ",".join(shortest)

    def _term(self, name: str) -> str:
        value = getattr(self, name)
        if name == "crop" and self.largest_crop < 1:
            return f"crop={_text(value)}:{_text(self.largest_crop)}"
        return name if value == OPERATIONS[name].default else f"{name}={_text(value)}"


def _text(value: float) -> str:
    return repr(abs(float(value))).removesuffix(".0")


_IMAGENET = Augment(crop=0.08, flip=0.5)
PRESETS = {
    "none": Augment(),
    "shift": Augment(shift=OPERATIONS["shift"].default),
    "shift-flip": Augment(shift=1 / 8, flip=0.5),
    "crop": Augment(crop=OPERATIONS["crop"].default),
    "imagenet": _IMAGENET,
    "strong": replace(
        _IMAGENET,
        **{name: OPERATIONS[name].default for name in (*_PICKED, "randaugment", "erase", *_MIXING)},
    ),
}


def parse_augment(text: str) -> Augment:
    """From PRESET[,OPERATION[=VALUE]]..., where the preset `none` may be left out."""
    terms = [term.strip() for term in text.lower().split(",")]
    preset = PRESETS[terms.pop(0) if terms[0] in PRESETS else "none"]
    changes: dict[str, float] = {}
    for term in terms:
        change = _parse_term(term)
        if twice := change.keys() & changes.keys():
            raise KdcacheError(f"--augment names {min(twice)} twice. Keep one.")
        changes |= change
    augment = _settled(replace(preset, **changes))
    if changes.get("randaugment") and not augment.randaugment:
        raise KdcacheError(
            f"In --augment, randaugment picks among {', '.join(_PICKED)}. Add some of those."
        )
    if augment.mixup + augment.cutmix > 1:
        raise KdcacheError(
            f"In --augment, a view gets mixup or cutmix, so their shares ({augment.mixup:g} and "
            f"{augment.cutmix:g}) must add up to at most 1."
        )
    return augment


def _settled(augment: Augment) -> Augment:
    return augment if augment.among(_PICKED) else replace(augment, randaugment=0)


def _parse_term(term: str) -> dict[str, float]:
    name, has_value, value = (part.strip() for part in term.partition("="))
    name = _SPELLINGS.get(name, name)
    if name not in OPERATIONS:
        hint = f"A list may start with one preset, which takes no value: {', '.join(PRESETS)}."
        raise unknown("--augment operation", name, OPERATIONS, hint)
    default, largest, meaning = OPERATIONS[name]
    try:
        numbers = [float(number) for number in value.split(":")] if has_value else [default]
    except ValueError:
        numbers = []
    match name, numbers:
        case "crop", [low] if 0 <= low <= largest:
            return {"crop": low, "largest_crop": 1}
        case "crop", [low, high] if 0 < low <= high <= largest:
            return {"crop": low, "largest_crop": high}
        case _, [number] if 0 <= number <= largest:
            return {name: number}
    raise KdcacheError(
        f"In --augment, '{term}' needs a number from 0 (off) to {largest:g}: {meaning}."
    )
