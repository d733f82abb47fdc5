"""convnet-16 to convnet-8 on MNIST: with a plain constant-rate schedule, then with the defaults."""

from pathlib import Path

from common import SEEDS, arguments, report, scored

import kdcache

PLAIN = {"lr": 1e-3, "weight_decay": 0, "schedule": "constant", "warmup": 0, "epochs": 10}


def plain(work: Path, data: str) -> None:
    rows: dict[str, list[dict[str, float]]] = {}
    for seed in SEEDS:
        home = work / f"plain-{seed}"
        options = PLAIN | {"seed": seed, "test": data}
        for name, model in (("teacher", "convnet-16"), ("alone", "convnet-8")):
            run = scored(home / name, kdcache.train, model, data, augment="none", **options)
            rows.setdefault(name, []).append(run)
        kdcache.build_cache(
            home / "teacher", data, home / "cache", augment="none", recipe="features"
        )
        for recipe in ("classification", "features"):
            inputs = (home / "cache", "convnet-8")
            run = scored(home / recipe, kdcache.distill, *inputs, recipe=recipe, **options)
            rows.setdefault(recipe, []).append(run)
    for name, runs in rows.items():
        report(f"plain: {name}", runs)


def defaults(work: Path, data: str) -> None:
    teacher = scored(work / "teacher", kdcache.train, "convnet-16", data, test=data)
    report("defaults: teacher", [teacher])
    kdcache.build_cache(work / "teacher", data, work / "cache")
    for name, fit, inputs in (
        ("logits", kdcache.distill, (work / "cache", "convnet-8")),
        ("alone", kdcache.train, ("convnet-8", data)),
    ):
        runs = [scored(work / f"{name}-{s}", fit, *inputs, test=data, seed=s) for s in SEEDS]
        report(f"defaults: student, {name}", runs)


if __name__ == "__main__":
    given = arguments(__doc__, "the folder that holds MNIST/raw")
    for study in (plain, defaults):
        study(given.work, f"mnist:{given.data}")
