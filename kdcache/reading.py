"""The options that settle how data is read. Caches and runs store them."""

from typing import Literal

from kdcache.specs import Spec, option

# What a task's labels are: one class, several classes or numbers for each sample, or placed in it.
LabelKind = Literal["class", "classes", "numbers", "masks", "boxes"]


class Reading(Spec):
    pixel_range: tuple[int, int] | None = option(
        None, "LOW,HIGH: the values of 16-bit images that are black and white."
    )
