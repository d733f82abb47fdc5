"""Caches and runs of format 1, read as format 2. Reading changes none of their files."""

from typing import Any

from kdcache.reading import FORMAT_1_READING

Json = dict[str, Any]


def _kinds(task: str) -> Json:
    """Format 1 stored only the task's name."""
    placed = {"segmentation": ("segmenter", "masks"), "detection": ("detector", "boxes")}
    return dict(zip(("kind", "labels"), placed.get(task, ("classifier", "class")), strict=True))


def upgrade_run(old: Json) -> Json:
    cache = old["cache"] and {"location": old["cache"]}
    return old | _kinds(old["task"]) | {"format": 2, "cache": cache, "reading": FORMAT_1_READING}


def upgrade_run_settings(old: Json) -> Json:
    """An unfinished run goes on as it began: with every setting fixed, and on raw features."""
    kept = {
        key: value for key, value in old.items() if key not in ("model", "student", "overwrite")
    }
    settings = kept | {"loss": old.get("loss", ["ce=1"]), "raw_features": "loss" in old}
    given = {key: value for key, value in settings.items() if value is not None}
    digests = {"the cache": old.get("cache_id"), "the samples": old.get("data_digest")}
    known = {what: value for what, value in digests.items() if value}
    return dict(FORMAT_1_READING) | settings | {"given": given, "depends_on": known}


def upgrade_checkpoint(
    tensors: Json, notes: Json, parameters: list[tuple[str, int]], label_terms: int
) -> tuple[Json, Json]:
    """`parameters` are the name and the rank of each one that is trained."""
    order = [name for name, rank in parameters if rank > 1]
    order += [name for name, rank in parameters if rank <= 1]
    renamed = {}
    for name, value in tensors.items():
        group, first, *rest = name.split(".")
        if group == "optimizer":
            name = f"optimizer.{order[int(first)]}.{rest[0]}"
        elif first == "bound":  # the loss on labels was not counted among these
            name = ".".join([group, first, str(int(rest[0]) + label_terms), *rest[1:]])
        renamed[name] = value
    ranks = [
        {key: value for key, value in rank.items() if key != "epochs"}
        | {"epoch": len(rank["epochs"])}
        for rank in notes["ranks"]
    ]
    return renamed, notes | {"ranks": ranks}


def upgrade_manifest(old: Json) -> Json:
    data, arrays = old["data"], old["planned"]["arrays"]
    logits = arrays.get("logits")
    is_probe = old["head"] == "probe"
    teacher = old["teacher"] | {
        "preprocessing": old["preprocessing"],
        "embedding": old["embedding"],
        "probed": f"{old['embedding']}:pooled" if is_probe else None,
        "asked_classes": len(old["classes"])
        if old["head"] == "teacher" and data["classes"]
        else None,
        "logits": _logits(old) if logits and not is_probe else None,
    }
    validation = (old["statistics"].get("validation") or {}).get("location")
    spec = {
        **{key: old[key] for key in ("task", "classes", "label_map", "seed", "head", "recipe")},
        "input": "image",
        "labels": _kinds(old["task"])["labels"],
        "teachers": [teacher],
        "views": {key: old[key] for key in ("augment", "canvas", "renderer")},
        "reading": FORMAT_1_READING,
        "val": {"location": validation} if validation else None,
        "logits": None if logits else "none",
        # Format 1 did not store these options, but they left their marks.
        "ignore_labels": False if data["classes"] else None,
        "skip_unreadable": bool(data["unreadable"]),
        "embed_images": any(not array["per_view"] for array in arrays.values()),
    }
    witnesses = [
        {"samples": row["samples"], "parameters": row["parameters"], "values": row["pixels"]}
        for row in old["witnesses"]
    ]
    kept = ("id", "data", "block_size", "columns", "planned", "ready", "statistics")
    return {key: old[key] for key in kept} | {"spec": spec, "witnesses": witnesses}


def _logits(old: Json) -> Json:
    classes, order = old["classes"], old["kept_logits"]
    origin: str | None
    names, origin = classes, "data" if classes == old["data"]["classes"] else "file"
    if order:  # only the kept classes' names were stored; the count is made up on the next build
        kept = dict(zip(order, classes, strict=True))
        names = [
            kept.get(number, f"class {number}") for number in range(min(max(order), 10**7) + 1)
        ]
        origin = "file"
    elif classes != old["data"]["classes"] and classes == [str(n) for n in range(len(classes))]:
        names = origin = None
    return {"output": None, "gives": None, "names": names, "names_from": origin, "order": order}
