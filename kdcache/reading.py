"""The options that settle how data is read. Caches and runs store them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from kdcache.specs import Accepts, Spec, option

# What a task's labels are: one class, several classes or numbers for each sample, or placed in it.
# For text also a score for a pair of samples, or each token's successor.
LabelKind = Literal["class", "classes", "numbers", "masks", "boxes", "pairs", "tokens"]

FULL_RANGE = (0, 65535)
NO_COLUMN = "none"


def _parse_range(value: Any) -> Any:
    if isinstance(value, str) and len(value := value.split(",")) != 2:
        raise ValueError("give LOW,HIGH, such as 0,4095")
    return value


def _rising(value: tuple[int, int]) -> tuple[int, int]:
    if value[0] >= value[1]:
        raise ValueError("LOW must be less than HIGH")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Columns = Annotated[tuple[str, ...], BeforeValidator(_as_list), Accepts("str | Sequence[str]")]
PixelRange = Annotated[
    tuple[int, int],
    BeforeValidator(_parse_range),
    AfterValidator(_rising),
    Accepts("str | tuple[int, int]"),
]


class Reading(Spec):
    pixel_range: PixelRange | None = option(
        None, "LOW,HIGH: the values of 16-bit images that are black and white."
    )
    path_column: str | None = option(None, "The column of a list that names or holds the images.")
    text_column: Columns = option((), "The column that holds the texts. Twice for pairs.")
    label_column: Columns = option(
        (), "The column of a list that holds the labels, or none. Repeatable."
    )
    split_column: str | None = option(None, "The column of a list that names the split, or none.")
    labels_as: Literal["tidied", "written"] | None = option(
        None,
        "Settles doubtful labels. tidied: NA and -1 are no label, and letter case does not count. "
        "written: every spelling is a class.",
    )
    mask_255: Literal["ignore", "class"] | None = option(
        None, "Whether 255 in a mask is ignored, or is class 1. Default: by the masks' values."
    )
    annotation_frame: Literal["upright", "stored"] | None = option(
        None, "Whether masks and boxes were drawn after or before a photo's EXIF rotation."
    )
    missing_annotations: Literal["unlabelled", "empty"] | None = option(
        None, "Whether an image with no file of boxes is unlabelled, or has no objects."
    )
    # Not an option: it keeps the keys and the class order of data that format 1 listed.
    format_1: bool | None = None


FORMAT_1_READING = Reading(
    pixel_range=FULL_RANGE,
    split_column=NO_COLUMN,
    labels_as="written",
    mask_255="ignore",
    annotation_frame="upright",
    missing_annotations="empty",
    format_1=True,
)
