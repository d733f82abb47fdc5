"""Boxes in Pascal VOC's XML: one file an image, beside it or in a folder of their own."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from kdcache.errors import KdcacheError, reason
from kdcache.inputs import spelling
from kdcache.inputs.image.sources.boxes import Annotation, Box, BoxSource, is_set
from kdcache.inputs.image.sources.files import Partners, child, find_files, find_images, stem
from kdcache.inputs.image.sources.placed import IMAGE_FOLDERS, InnerSplits, listed_images
from kdcache.inputs.source import Request


class VocSource(BoxSource):
    kind = "voc"

    def __init__(self, request: Request, home: Path, chosen: Path | None = None) -> None:
        """`chosen` is one list in ImageSets/Main."""
        super().__init__(request, child(home, "JPEGImages", *IMAGE_FOLDERS) or home)
        self._notes = child(home, "Annotations", "labels", "xml", "xmls") or self.root
        self._chosen = chosen
        sets = child(home, "ImageSets")
        self._splits = InnerSplits(request, self.root, child(sets, "Main") if sets else None)

    def _parse(self) -> tuple[dict[str, Annotation | None], list[str]]:
        images = list(find_images(self.root))
        files = Partners.among(find_files(self._notes, (".xml",)))
        paths = {key: self._notes / file for key in images if (file := files.named(stem(key)))}
        if images and files.files and not paths:
            raise KdcacheError(
                f"No XML file in {self._notes} has the name of an image in {self.root}, such as "
                f"{images[0]}. Name each after its image."
            )
        # Classes come from every split, so that their numbers agree.
        read = {key: _read(path) for key, path in paths.items()}
        written = [(key, box.name) for key, found in read.items() for box in found.boxes]
        names = spelling.class_names(
            [name for _, name in written], self.reading, lambda at: str(paths[written[at][0]])
        )
        # An object is there even if it is called NA.
        name_of = {old: new or old for (_, old), new in zip(written, names, strict=True)}
        renamed = {
            key: Annotation([box._replace(name=name_of[box.name]) for box in boxes], size)
            for key, (boxes, size) in read.items()
        }
        keys = listed_images(self._chosen, images) if self._chosen else self._splits.choose(images)
        return {key: renamed.get(key) for key in keys}, sorted(set(name_of.values()))

    def held_out_locations(self) -> Sequence[str]:
        return [] if self._chosen else self._splits.held_out_locations()


def _read(path: Path) -> Annotation:
    try:
        root = ElementTree.parse(path).getroot()
        height, width = (float(root.findtext(f"size/{side}") or 0) for side in ("height", "width"))
        if root.tag.lower() != "annotation":
            raise ValueError(f"it begins with <{root.tag}>")
        boxes = list(map(_box, root.findall("object")))
    except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
        raise KdcacheError(f"{path} is not a VOC annotation ({reason(error)}).") from None
    return Annotation(boxes, (height, width) if height > 0 and width > 0 else None)


def _box(item: ElementTree.Element) -> Box:
    left, top, right, bottom = (
        float(item.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")
    )
    if right > left and bottom > top:  # otherwise it is a stray click, with no area
        left, top = left - 1, top - 1  # pixels count from 1, and the last is included
    if not (name := item.findtext("name", "").strip()):
        raise ValueError("an object has no name")
    is_difficult = is_set(item.findtext("difficult"))
    return Box((left, top, right, bottom), name, "difficult" if is_difficult else "object")
