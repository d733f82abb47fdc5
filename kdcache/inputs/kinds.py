"""The kinds of input, by the name that a cache stores."""

from kdcache.errors import unknown
from kdcache.inputs.base import Input


def get_input(name: str) -> Input:
    if name == "image":
        from kdcache.inputs.image.kind import IMAGES

        return IMAGES
    if name == "text":
        from kdcache.inputs.text.kind import TEXT

        return TEXT
    raise unknown("kind of input", name, ["image", "text"], "Upgrade kdcache.")
