"""The size and the error of each form and encoding, against the live teacher on every row."""

from pathlib import Path
from typing import Any

import torch
from common import arguments, write_list

import kdcache
from kdcache.losses.forms import reduce
from kdcache.models.loading import load_teacher
from kdcache.stream.cache import Cache
from kdcache.stream.encodings import make_encoding

RESNET, VIT = "timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224"
VIT_PHOTOS = 24


def compare(teacher: str, data: Path, cache: Path, **options: Any) -> None:
    options |= {"views": 2, "recipe": "classification"}  # no layer but those that are named
    arrays = kdcache.build_cache(teacher, data, cache, **options)["arrays"]
    features = Cache.open(cache).features
    module = load_teacher(teacher, "classifier", None, lambda: (3, (224, 224))).module.eval()
    live: dict[str, torch.Tensor] = {}
    for layer in {name.partition(":")[0] for name in arrays if ":" in name}:
        module.get_submodule(layer).register_forward_hook(
            lambda _, inputs, output, layer=layer: live.update({layer: output.clone()})
        )
    errors: dict[str, list[Any]] = {name: [] for name in arrays if name != "views"}
    as_int8: dict[str, list[Any]] = {n: [] for n in arrays if arrays[n]["encoding"] == "int8z"}
    datasets = [kdcache.CachedDataset(cache, 12, temperature=t) for t in (1, 4)]
    for batches in (pair for _ in range(2) for pair in zip(*datasets, strict=True)):
        with torch.no_grad():
            output = module(batches[0].images)
        logits = getattr(output, "logits", output)
        errors["logits"].append(
            [
                kdcache.losses.kd(batch.logits.double(), logits, t) / t**2
                for batch, t in zip(batches, (1, 4), strict=True)
            ]
        )
        for name, cached in batches[0].features.items():
            layer, _, form = name.partition(":")
            true = reduce(live[layer], form, features[name].layout)
            errors[name].append((cached - true).norm() / true.norm())
            if name in as_int8:
                plain = make_encoding("int8", true.shape[1:], -1)
                as_int8[name].append((plain.decode(plain.encode(true)) - true).norm() / true.norm())
    for name, found in errors.items():
        mean, array = torch.tensor(found).mean(0), arrays[name]
        error = f"KL {mean[0]:.1e}, {mean[1]:.1e}" if name == "logits" else f"{mean:.2%}"
        cells = (cache.name, name, array["encoding"], f"{array['bytes_per_row']:,.0f}", error)
        print(f"| {' | '.join(cells)} |", flush=True)
    for name, found in as_int8.items():
        print(f"| {cache.name} | {name} | int8 | | {torch.tensor(found).mean():.2%} |", flush=True)


def main() -> None:
    given = arguments(__doc__, "JPEGs in folders named by WordNet id")
    photos, work = given.data, given.work
    forms = ["layer4", "layer4:pooled", "layer4:attention"]
    compare(RESNET, photos, work / "resnet", feature=["layer1", "layer3", *forms])
    compare(RESNET, photos, work / "resnet-top32", logits="top32")
    options = {"augment": "strong", "feature": "layer4", "logits": "int8"}
    compare(RESNET, photos, work / "resnet-strong", **options)
    few = write_list(work / "few.csv", sorted(photos.glob("*/*"))[:VIT_PHOTOS])
    layers = [layer["name"] for layer in kdcache.layers(VIT)["layers"] if layer["stage"]]
    features = [layers[-1], f"{layers[-1]}:attention", "vit.layernorm"]
    compare(VIT, few, work / "vit-strong", augment="strong", feature=features)


if __name__ == "__main__":
    main()
