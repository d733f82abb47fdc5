"""convnet-16 to convnet-8 on MNIST, on a plain schedule and with every setting fixed."""

from pathlib import Path

from common import arguments, report, scored

import kdcache

PLAIN = {"lr": 1e-3, "weight_decay": 0, "schedule": "constant", "warmup": 0, "epochs": 10}
STAGES = [f"feature_mse@block{n}:block{n}={0.5 / 3}" for n in (1, 2, 3)]
LOSSES = {"logits": ["ce=0.5", "kd=0.5"], "features": ["ce=0.7", "kd=0.3", *STAGES]}


def plain(work: Path, data: str, seeds: list[int]) -> None:
    rows: dict[str, list[dict[str, float]]] = {}
    for seed in seeds:
        home = work / f"plain-{seed}"
        options = PLAIN | {"optimizer": "adamw", "seed": seed, "test": data}
        for name, model in (("teacher", "convnet-16"), ("alone", "convnet-8")):
            run = scored(home / name, kdcache.train, model, data, augment="none", **options)
            rows.setdefault(name, []).append(run)
        kdcache.build_cache(
            home / "teacher", data, home / "cache", augment="none", recipe="features"
        )
        inputs = (home / "cache", "convnet-8")
        options |= {"temperature": 4, "raw_features": True}
        for name, loss in LOSSES.items():
            run = scored(home / name, kdcache.distill, *inputs, loss=loss, **options)
            rows.setdefault(name, []).append(run)
    for name, runs in rows.items():
        report(f"plain: {name}", runs)


if __name__ == "__main__":
    given = arguments(__doc__, "the folder that holds MNIST/raw", seeded=True)
    kdcache.keep_freed_memory()
    plain(given.work, f"mnist:{given.data}", given.seeds)
