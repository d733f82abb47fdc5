"""CIFAR-10's first 5,000 training images: labels alone, the number of views, and every loss."""

import shutil

from common import SEEDS, arguments, in_file_order, report, scored, write_list

import kdcache

TEACHER, STUDENT, AUGMENT = "convnet-48", "convnet-16", "shift-flip"
EPOCHS = 60  # the default for 5,000 images
ON_LOGITS = ("soft_ce=0.5", "dkd", "dist")
ON_LAYERS = ("fitnet", "feature_mse", "cosine", "cwd", "at", "sp", "rkd", "pkt", "pkdt")


def main() -> None:
    given = arguments(__doc__, "a folder with train/CLASS/N.png and test/CLASS/N.png")
    work, train, test = given.work, given.data / "train", given.data / "test"
    few = write_list(work / "first-5000.csv", in_file_order(train)[:5000])
    teacher = work / "teacher"
    options = {"augment": AUGMENT, "test": test}
    # Given as a list, so that the test split is not scored after every epoch.
    everything = write_list(work / "all.csv", in_file_order(train))
    report("teacher", [scored(teacher, kdcache.train, TEACHER, everything, epochs=15, **options)])

    def cache(views: int, grown_from: int | None = None) -> tuple[object, str]:
        path = work / f"cache-{views}"
        if grown_from and not path.exists():
            shutil.copytree(cache(grown_from)[0], path)
        kdcache.build_cache(teacher, few, path, augment=AUGMENT, views=views)
        return path, STUDENT

    alone = [
        scored(work / f"alone-{s}", kdcache.train, STUDENT, few, seed=s, **options) for s in SEEDS
    ]
    report("labels alone", alone)
    # A view for every epoch gives the targets of a live teacher.
    for views, grown_from in ((8, None), (20, 8), (EPOCHS, 20), (1, None)):
        inputs, options = cache(views, grown_from), {"epochs": EPOCHS, "allow_few_views": True}
        runs = [
            scored(work / f"kd-{views}-{s}", kdcache.distill, *inputs, test=test, seed=s, **options)
            for s in SEEDS
        ]
        report(f"kd, {views} views", runs)

    # Sorted by class, and with a budget so small that the shuffle window is one chunk of 256 rows.
    by_class = write_list(work / "by-class.csv", sorted(in_file_order(train)[:5000]))
    kdcache.build_cache(teacher, by_class, work / "sorted", augment=AUGMENT, embed_images=True)
    inputs, options = (work / "sorted", STUDENT), {"test": test, "memory": "8MB"}
    runs = [
        scored(work / f"windowed-{s}", kdcache.distill, *inputs, seed=s, **options) for s in SEEDS
    ]
    report("kd, 8 views, sorted by class and shuffled in windows", runs)

    layers = work / "cache-layers"
    features = ["block3", "penultimate:pooled"]
    kdcache.build_cache(teacher, few, layers, augment=AUGMENT, feature=features, recipe="features")
    mixes = {name: {"loss": ["ce=0.5", name]} for name in ON_LOGITS}
    mixes |= {name: {"loss": ["ce=0.5", "kd=0.5", name]} for name in ON_LAYERS}
    mixes |= {f"{n}-light": {"loss": ["ce=0.5", "kd=0.5", f"{n}=3000"]} for n in ("pkt", "pkdt")}
    mixes["features"] = {"recipe": "features"}
    mixes["standardized"] = {"loss": ["ce=0.5", "kd=9"], "temperature": 2}
    mixes["standardized"]["loss_options"] = {"kd": {"standardize": True}}
    for name, mix in mixes.items():
        run = scored(work / f"with-{name}", kdcache.distill, layers, STUDENT, test=test, **mix)
        report(f"{name}: {mix}", [run])


if __name__ == "__main__":
    main()
