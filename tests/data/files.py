"""Small data sets on disk."""

import numpy as np
from PIL import Image

from kdcache.inputs.image.sources.opening import open_source
from kdcache.reading import Reading

# How the stored pixels of each EXIF orientation come from the upright ones.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.T,
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].T,
    8: lambda a: np.rot90(a, -1),
}


def save(path, pixels=None, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    image = Image.fromarray(np.zeros((10, 20), np.uint8) if pixels is None else pixels)
    image.save(path, **({"exif": exif} if orientation else {}))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def images(root, names):
    for name in names.split():
        save(root / name)
    return root


def opened(data, labels="class", **reading):
    return open_source(data, labels, Reading(**reading))


def named(source):
    """The class of each key."""
    listing = source.listing
    return {
        key: listing.classes[label] if label >= 0 else None
        for key, label in zip(listing.keys, listing.labels, strict=True)
    }


def held_out(source):
    """The validation split, which must also open from its location alone."""
    split = source.validation()
    again = open_source(split.location, source.request.labels, split.reading, run_code=False)
    assert (again.listing.keys, again.listing.classes) == (
        split.listing.keys,
        split.listing.classes,
    )
    return again
