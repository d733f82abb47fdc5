"""Boxes in a COCO JSON file."""

import json
from pathlib import Path
from typing import Any

from kdcache.config import read_text
from kdcache.errors import KdcacheError, reason
from kdcache.inputs import spelling
from kdcache.inputs.image.sources.boxes import Annotation, Box, BoxSource, is_set
from kdcache.inputs.source import Request, read_file
from kdcache.inputs.splits import refuse_split

ROBOFLOW_FILE = "_annotations.coco.json"


class CocoSource(BoxSource):
    kind = "coco"

    def __init__(self, request: Request, path: Path) -> None:
        split = path.stem.rpartition("_")[2]  # instances_train2017.json goes with train2017/
        folders = [
            home / name
            for home in (path.parent, path.parent.parent)
            for name in (split, f"images/{split}", "images")
        ]
        super().__init__(request, next((f for f in folders if f.is_dir()), path.parent))
        self._path = path

    def read(self, key: str) -> bytes:
        beside = self._path.parent / key  # a file name may include its folder
        return read_file(beside) if beside.is_file() else super().read(key)

    def _parse(self) -> tuple[dict[str, Annotation | None], list[str]]:
        refuse_split(self.request)
        try:
            document = json.loads(read_text(self._path))
            items = document.get("annotations") or []
            names = self._names(document["categories"], items)
            keys, parsed = {}, {}
            for image in document["images"]:
                keys[_id(image["id"])] = key = image["file_name"].replace("\\", "/")
                height, width = (float(image.get(side) or 0) for side in ("height", "width"))
                parsed[key] = Annotation([], (height, width) if height > 0 and width > 0 else None)
            for item in items:
                x, y, width, height = map(float, item["bbox"])
                edges, name = (x, y, x + width, y + height), names[_id(item["category_id"])]
                box = Box(edges, name, "crowd" if is_set(item.get("iscrowd")) else "object")
                parsed[keys[_id(item["image_id"])]].boxes.append(box)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise KdcacheError(
                f"{self._path} is not COCO JSON ({reason(error)}). It needs images, categories, "
                "and annotations whose image_id and category_id are among those."
            ) from None
        return dict(parsed), list(dict.fromkeys(names.values()))

    def _names(self, categories: list[Any], items: list[Any]) -> dict[int | str, str]:
        written = {_id(category["id"]): str(category["name"]) for category in categories}
        if 0 in written and not self.reading.format_1:
            # Roboflow's category 0 is the parent of the others, and no class.
            is_no_class = (
                self._path.name == ROBOFLOW_FILE
                or written[0].strip("_").lower() == "background"
                or any(c.get("supercategory") == written[0] and _id(c["id"]) for c in categories)
            )
            if is_no_class and all(_id(item["category_id"]) != 0 for item in items):
                del written[0]
        ids = sorted(written)
        names = spelling.class_names(
            [written[id] for id in ids],
            self.reading,
            lambda at: f"{self._path}, category {ids[at]}",
        )
        return {id: name or written[id] for id, name in zip(ids, names, strict=True)}


def _id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() else text
