"""Data whose labels have a place in the image: masks, and boxes in Pascal VOC or COCO form."""

import json
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageOps

from kdcache.config import read_text
from kdcache.errors import KdcacheError, reason
from kdcache.inputs.image.decoding import Array, UnreadableError, measure, open_image
from kdcache.inputs.image.sources.folder import VALIDATION_NAMES, FolderSource, find_images
from kdcache.inputs.source import FileSource, Listing, Source, read_file
from kdcache.progress import say
from kdcache.reading import LabelKind
from kdcache.specs import BOXES, IGNORED_PIXEL, MASKS, UNLABELLED

BACKGROUND = "__background__"

Box = tuple[float, float, float, float, str]  # left, top, right, bottom in [0, 1], and the class


def open_annotated(path: Path, task: LabelKind) -> Source:
    if task == "masks" and path.is_dir():
        return MaskSource(path)
    if task == "boxes" and path.is_file():
        return VocSource(path) if path.suffix == ".txt" else CocoSource(path)
    if task == "boxes" and (path / "Annotations").is_dir():
        return VocSource(path)
    needed = {
        "masks": "a folder that holds images/ and masks/",
        "boxes": "a Pascal VOC folder (JPEGImages/ and Annotations/) or a COCO JSON file",
    }
    raise KdcacheError(f"There is no {task} data at {path}. Give {needed[task]}.")


def _unlabelled(keys: list[str], classes: list[str]) -> Listing:
    return Listing(keys, np.full(len(keys), UNLABELLED), classes)


class MaskSource(FolderSource):
    """`images/` beside `masks/`. An image without a mask is unlabelled."""

    kind = "masks"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._masks = self.root / "masks"
        self._class_files = [folder / "classes.txt" for folder in (self.root, self.root.parent)]
        self.root = self.root / "images"
        if not self.root.is_dir():
            raise KdcacheError(f"{self.root} is missing. Put the images there, beside masks/.")

    @cached_property
    def _mask_names(self) -> dict[str, str]:
        names = find_images(self._masks) if self._masks.is_dir() else ()
        return {name.rpartition(".")[0]: name for name in names}

    @cached_property
    def _named_classes(self) -> list[str]:
        file = next((file for file in self._class_files if file.is_file()), None)
        return [line.strip() for line in read_text(file).strip().splitlines()] if file else []

    def _list(self) -> Listing:
        keys = list(find_images(self.root))
        bare = [key for key in keys if key.rpartition(".")[0] not in self._mask_names]
        if bare and len(keys) - len(bare) < len(self._mask_names):
            raise KdcacheError(
                f"{self.root / bare[0]} has no mask, and some masks have no image. Give each mask "
                "its image's name."
            )
        if bare:
            say(f"{len(bare):,} images in {self.root} have no mask, so they are unlabelled.")
        classes = self._named_classes
        if not classes:
            largest = max(map(self._largest_class, self._mask_names.values()), default=-1)
            classes = [str(number) for number in range(largest + 1)]
        return _unlabelled(keys, classes)

    def _largest_class(self, name: str) -> int:
        try:
            values = np.asarray(self._mask(name))
        except UnreadableError:
            return -1  # the scan reports it
        return int(values[values != IGNORED_PIXEL].max(initial=0))

    def _mask(self, name: str) -> Image.Image:
        try:
            mask = ImageOps.exif_transpose(open_image(read_file(self._masks / name)))
        except (UnreadableError, OSError, SyntaxError) as error:
            raise UnreadableError(f"has an unreadable mask, {name}: {error}") from None
        values = np.asarray(mask)
        if (
            values.ndim != 2
            or values.max() > IGNORED_PIXEL
            or name.lower().endswith(("jpg", "jpeg"))
        ):
            raise UnreadableError(f"has a mask, {name}, that is not an index or palette PNG")
        values = values.astype(np.uint8)
        largest = values[values != IGNORED_PIXEL].max(initial=0)
        if self._named_classes and largest >= len(self._named_classes):
            raise UnreadableError(f"has a mask with class {largest}, which classes.txt lacks")
        return Image.fromarray(values)

    def annotations(self, key: str, size: tuple[int, int]) -> dict[str, Array]:
        name = self._mask_names.get(key.rpartition(".")[0])
        if name is None:
            return {MASKS: np.full(size, IGNORED_PIXEL, np.uint8)}
        mask = self._mask(name)
        if size == (1, 1):  # the scan asks for this size, and can afford the comparison
            height, width, _ = measure(self.read(key))
            if abs(mask.width / mask.height - width / height) > 0.02 * width / height:
                shapes = f"{mask.width}x{mask.height}, but is {width}x{height} itself"
                raise UnreadableError(f"has a mask of {shapes}")
        return {MASKS: np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST))}


class BoxSource(FileSource):
    """Class 0 is the background, as in torchvision's detectors."""

    @abstractmethod
    def _parse(self) -> tuple[dict[str, list[Box]], list[str]]:
        """The boxes of each image, and the class names."""

    @cached_property
    def _boxes(self) -> tuple[dict[str, Array], list[str], int]:
        parsed, names = self._parse()
        classes = [BACKGROUND, *names]
        number = {name: position for position, name in enumerate(classes)}
        kept, dropped = {}, 0
        for key, boxes in parsed.items():
            rows = np.array([(*box[:4], number[box[4]]) for box in boxes], np.float32).reshape(
                -1, 5
            )
            rows[:, :4] = rows[:, :4].clip(0, 1)
            kept[key] = rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]
            dropped += len(rows) - len(kept[key])
        if dropped:
            say(f"Dropped {dropped:,} boxes with no area from {self}.")
        return kept, classes, max([1, *map(len, kept.values())])

    def _list(self) -> Listing:
        return _unlabelled(list(self._boxes[0]), self._boxes[1])

    def labels_of(self, keys: list[str]) -> None:
        return None

    def annotations(self, key: str, size: tuple[int, int]) -> dict[str, Array]:
        boxes, _, most = self._boxes
        if key not in boxes:
            raise UnreadableError("is no longer in the annotations")
        padded = np.full((most, 5), UNLABELLED, np.float32)
        padded[: len(boxes[key])] = boxes[key]
        return {BOXES: padded}


class VocSource(BoxSource):
    """A VOC folder, or one list in its ImageSets/Main."""

    kind = "voc"

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self._home = path.parents[2] if path.is_file() else path
        self.root = self._home / "JPEGImages"
        self._split = path if path.is_file() else self._list_named("train", "trainval")

    def _list_named(self, *names: str) -> Path | None:
        lists = (self._home / "ImageSets" / "Main" / f"{name}.txt" for name in names)
        return next((path for path in lists if path.is_file()), None)

    def _parse(self) -> tuple[dict[str, list[Box]], list[str]]:
        images = {key.rpartition(".")[0]: key for key in find_images(self.root)}
        # Classes come from every split, so that their numbers agree.
        boxes = {stem: self._read_boxes(stem, key) for stem, key in images.items()}
        names = sorted({box[4] for found in boxes.values() for box in found})
        stems = list(images)
        if self._split:
            stems = [line.strip() for line in read_text(self._split).splitlines() if line.strip()]
        return {images.get(stem, f"{stem}.jpg"): boxes.get(stem, []) for stem in stems}, names

    def _read_boxes(self, stem: str, key: str) -> list[Box]:
        path = self._home / "Annotations" / f"{stem}.xml"
        if not path.exists():
            return []
        try:
            root = ElementTree.parse(path).getroot()
            height, width = (
                float(root.findtext(f"size/{side}") or 0) for side in ("height", "width")
            )
            if not height or not width:
                height, width, _ = measure(self.read(key))
            boxes = []
            for item in root.findall("object"):
                left, top, right, bottom = (
                    float(item.findtext(f"bndbox/{edge}", ""))
                    for edge in ("xmin", "ymin", "xmax", "ymax")
                )
                name = item.findtext("name", "").strip()
                boxes.append((left / width, top / height, right / width, bottom / height, name))
        except (ElementTree.ParseError, ValueError, UnreadableError) as error:
            raise KdcacheError(f"{path} is not a VOC annotation ({reason(error)}).") from None
        return boxes

    def validation(self) -> "VocSource | None":
        if Path(self.location).is_file() or self._split is None:
            return None
        # trainval includes val, which therefore cannot validate it.
        held_out = self._list_named(
            *(VALIDATION_NAMES if self._split.stem == "train" else ["test"])
        )
        return VocSource(held_out) if held_out else None


class CocoSource(BoxSource):
    kind = "coco"

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        split = path.stem.rpartition("_")[2]  # instances_train2017.json goes with train2017/
        folders = [
            home / name
            for home in (path.parent, path.parent.parent)
            for name in (split, f"images/{split}", "images")
        ]
        self.root = next((folder for folder in folders if folder.is_dir()), path.parent)
        self._home = path.parent

    def read(self, key: str) -> bytes:
        beside = self._home / key  # a file name may include its folder
        return read_file(beside if beside.is_file() else self.root / key)

    def _parse(self) -> tuple[dict[str, list[Box]], list[str]]:
        try:
            document = json.loads(read_text(self.location))
            images = {image["id"]: image for image in document["images"]}
            names = {
                c["id"]: c["name"] for c in sorted(document["categories"], key=lambda c: c["id"])
            }
            keys = {
                number: image["file_name"].replace("\\", "/") for number, image in images.items()
            }
            boxes: dict[str, list[Box]] = {key: [] for key in keys.values()}
            for item in document.get("annotations", []):
                if not item.get("iscrowd"):
                    image = images[item["image_id"]]
                    scale = [image["width"], image["height"]] * 2
                    x, y, width, height = (v / s for v, s in zip(item["bbox"], scale, strict=True))
                    box = (x, y, x + width, y + height, names[item["category_id"]])
                    boxes[keys[item["image_id"]]].append(box)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise KdcacheError(f"{self} is not COCO JSON ({reason(error)}).") from None
        return boxes, list(dict.fromkeys(names.values()))
