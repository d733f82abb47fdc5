"""kdcache against its peers and against the models' own compute, interleaved in one run.

Needs the benchmark extra, and a quiet machine. Data that is not given is generated, and the
teacher then has random weights, so nothing is downloaded.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks import headline, sections
from benchmarks.race import Heat, race

SECTIONS = {
    "teachers": headline.teachers,
    "students": headline.students,
    "embedded": headline.embedded,
    "accuracy": headline.accuracy,
    "sweep": headline.sweep,
    "digits": sections.digits,
    "photos": sections.photos,
    "build": sections.build,
    "variants": sections.variants,
    "reading": sections.reading,
    "small": sections.small,
    "gpu": sections.gpu,
}


def absolute(path: str) -> Path:
    return Path(path).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="the folder that holds MNIST/raw")
    parser.add_argument("--photos", type=absolute, help="JPEGs in folders named by WordNet id")
    parser.add_argument("--cifar", type=Path, help="32x32 images in class folders")
    parser.add_argument("--previous", type=absolute, help="a checkout of a release to race against")
    parser.add_argument(
        "--views", type=int, default=12, help="of each photo, in the accuracy section"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keep the prepared data and caches here")
    given = parser.parse_args()
    default = ["gpu"] if given.device == "cuda" else [name for name in SECTIONS if name != "gpu"]
    with tempfile.TemporaryDirectory() as scratch:
        given.work = (given.work or Path(scratch)).resolve()
        given.work.mkdir(parents=True, exist_ok=True)
        for name in given.only or default:
            started = time.perf_counter()
            for item in SECTIONS[name](given):
                (race(item, given.rounds) if isinstance(item, Heat) else item).print()
            print(f"\nThe section {name} took {time.perf_counter() - started:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
