"""CIFAR-10's first 5,000 training images: the number of views, and the windowed shuffle."""

import shutil

from common import FIXED, arguments, cifar_teacher, in_file_order, report, scored, write_list

import kdcache

STUDENT, AUGMENT, EPOCHS = "convnet-16", "shift-flip", 60


def main() -> None:
    given = arguments(__doc__, "a folder with train/CLASS/N.png and test/CLASS/N.png", seeded=True)
    kdcache.keep_freed_memory()
    work, images = given.work, in_file_order(given.data / "train")[:5000]
    few, teacher = write_list(work / "first-5000.csv", images), cifar_teacher(given.data, work)
    options = FIXED | {"test": given.data / "test", "epochs": EPOCHS}
    alone = [
        scored(work / f"alone-{s}", kdcache.train, STUDENT, few, seed=s, augment=AUGMENT, **options)
        for s in given.seeds
    ]
    report("labels alone", alone)
    options |= {"recipe": "classification", "temperature": 4, "allow_few_views": True}

    def distill(name: str, **more: str) -> None:
        inputs, chosen = (work / name, STUDENT), options | more
        report(
            name,
            [
                scored(work / f"{name}-{s}", kdcache.distill, *inputs, seed=s, **chosen)
                for s in given.seeds
            ],
        )

    # A view for every epoch gives the targets of a live teacher.
    for views, grown_from in ((8, None), (20, 8), (EPOCHS, 20), (1, None)):
        cache = work / f"views-{views}"
        if grown_from and not cache.exists():
            shutil.copytree(work / f"views-{grown_from}", cache)
        kdcache.build_cache(teacher, few, cache, augment=AUGMENT, views=views)
        distill(cache.name)

    # Sorted by class, and with a budget so small that the shuffle window is one chunk of 256 rows.
    by_class = write_list(work / "by-class.csv", sorted(images))
    kdcache.build_cache(
        teacher, by_class, work / "sorted", augment=AUGMENT, views=8, embed_images=True
    )
    distill("sorted", memory="8MB")


if __name__ == "__main__":
    main()
