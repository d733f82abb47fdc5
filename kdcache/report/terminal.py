"""Each command's result as text."""

from collections.abc import Iterable, Sequence
from typing import Any

from kdcache.progress import format_bytes, format_seconds

Result = dict[str, Any]
_CLASSES_SHOWN = 5
_SCORE_NAMES = {
    "top1": "top-1",
    "top5": "top-5",
    "miou": "mIoU",
    "map": "mAP",
    "map50": "mAP at IoU 0.5",
    "iou": "IoU",
    "ap": "AP",
    "f1": "F1",
    "mae": "MAE",
    "rmse": "RMSE",
}
_NOT_SCORES = ("latency_ms", "seconds", "lr")
_UNITS = {"entropy": " nats", "mae": "", "rmse": "", "perplexity": ""}  # the others are in percent


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned plain text: it survives pipes, and a name in it is never taken for markup."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Names come from files and from other people's caches, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def score_name(key: str) -> str:
    return _SCORE_NAMES.get(key, key.replace("_", " "))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if not 0 < abs(value) < 1 else f"{value:.3g}"


def _heading(key: str) -> str:
    return score_name(key) + (", %" if key not in _UNITS else "")


def scores(measured: Result) -> str:
    shown = {k: v for k, v in measured.items() if isinstance(v, float) and k not in _NOT_SCORES}
    return ", ".join(f"{score_name(k)} {_number(v)}{_UNITS.get(k, '%')}" for k, v in shown.items())


def _input(own: Result, data: Result) -> str:
    if "max_length" in own:
        tokens = f"up to {own['max_length']:,} tokens of {own['vocabulary']:,} kinds"
        return f"{tokens}, tokenizer {own['fingerprint']}; {data['truncated']:,} texts were cut"
    return f"{_shape(own['size'])}, mean {own['mean']}, std {own['std']}"


def cache_facts(result: Result) -> list[tuple[str, str]]:
    teacher, data, preprocessing = result["teacher"], result["data"], result["preprocessing"]
    done = min(array["done"] for array in result["arrays"].values())
    state = "complete" if result["complete"] else f"UNFINISHED ({done:.0%}): run build-cache again"
    skipped = f", {len(data['unreadable']):,} unreadable left out" if data["unreadable"] else ""
    head = "" if teacher["head"] == "teacher" else f", {teacher['head']} head"
    facts = [
        ("Cache", f"{result['cache']} ({format_bytes(result['bytes'])}, {state})"),
        (
            "Teacher",
            f"{teacher['name']}{head}: {teacher['parameters']:,} parameters"
            + f", {result['classes']:,} classes" * bool(result["classes"]),
        ),
        (
            "Input",
            _input(preprocessing, data),
        ),
        (
            "Data",
            f"{data['location']} ({result['samples']:,} samples, {data['labelled']:,} "
            f"labelled{skipped})",
        ),
        (
            "Views",
            f"{result['views']} of each sample, augmentation '{result['augment']}', for "
            f"{result['task']}",
        ),
    ]
    if teacher["training"]:
        facts.append(
            ("First view", f"{scores(teacher['training'])} ({teacher['training']['rows']:,} rows)")
        )
    if teacher["validation"]:
        left_out = teacher["validation"].get("left_out")
        repeated = f", and {left_out:,} left out as training data" if left_out else ""
        facts.append(
            (
                "Validation",
                f"{scores(teacher['validation'])} ({teacher['validation']['samples']:,} "
                f"samples{repeated})",
            )
        )
    return facts


def array_rows(result: Result) -> list[tuple[str, ...]]:
    def error(array: Result) -> str:
        if "kl_at_t1" in array:
            return f"KL {array['kl_at_t1']:.1e} at T=1, {array['kl_at_t4']:.1e} at T=4"
        if array["encoding"].endswith("-entries"):
            return "sampled" if array["encoding"].startswith("sample") else "tail pooled"
        if array["encoding"] == "jpeg":
            return "as the teacher saw"
        return f"{array['relative_error']:.2%}" if "relative_error" in array else "exact"

    return [
        ("Array", "Shape", "Encoding", "On disk", "A row", "Against fp32", "Encoding error")
    ] + [
        (
            name,
            _shape(array["shape"]),
            array["encoding"],
            format_bytes(array["bytes"]),
            format_bytes(array["bytes_per_row"]),
            f"{array['compression']:.1f}x",
            error(array),
        )
        for name, array in result["arrays"].items()
    ]


def inspect(result: Result) -> str:
    return f"{table(cache_facts(result))}\n\n{table(array_rows(result))}"


def build_cache(result: Result) -> str:
    if not result.get("dry_run"):
        took = format_seconds(result["seconds"])
        return (
            f"{inspect(result)}\n\nThe teacher ran on {result['rows_computed']:,} rows, in {took}."
        )
    free = result["free_bytes"]
    return table(
        [
            *((name, format_bytes(array["bytes"])) for name, array in result["arrays"].items()),
            ("Whole cache", format_bytes(result["bytes"])),
            ("Free disk", "not known" if free is None else format_bytes(free)),
            (
                "Build time",
                f"{format_seconds(result['seconds'])} for {result['rows_to_compute']:,} rows",
            ),
            (
                "Pays from",
                f"student epoch {result['pays_from_epoch']}, counting all runs on this cache",
            ),
        ]
    )


def fitted(result: Result) -> str:
    score = f" Last checkpoint: {scores(result)}." if scores(result) else ""
    return printable(f"Saved the run in {result['run']}.{score}")


def layers(result: Result) -> str:
    rows = [
        (x["name"], _shape(x["shape"]), x["layout"], "stage" * x["stage"]) for x in result["layers"]
    ]
    title = (
        f"{result['model']}: {result['parameters']:,} parameters, input {_shape(result['input'])}"
    )
    return f"{printable(title)}\n\n{table([('Layer', 'Shape', 'Layout', ''), *rows])}"


def verify(result: Result) -> str:
    text = printable(f"{result['cache']} is whole. {result['images_checked']:,} images match.")
    if "rows_rerun" in result:
        rows, difference = result["rows_rerun"], result["largest_difference"]
        text += f" The teacher repeats {rows} rows to within {difference:.2%}."
    return text


def evaluate(result: Result) -> str:
    teacher = result.get("teacher", {})
    rows: list[Sequence[str]] = [
        (f"{result['samples']:,} samples", "Student", "Teacher" * bool(teacher))
    ]
    for key, value in result.items():
        if isinstance(value, float) and key not in _NOT_SCORES:
            rows.append((_heading(key), _number(value), _number(teacher.get(key))))
    if baseline := result.get("baseline"):
        rows.append(
            (f"alone: {_heading(result['metric'])}", _number(baseline[result["metric"]]), "")
        )
    for name, key, show in (
        ("parameters", "parameters", "{:,}".format),
        ("weights", "bytes", format_bytes),
        ("latency, one sample", "latency_ms", "{:.2f} ms".format),
    ):
        rows.append((name, show(result[key]), show(teacher[key]) if teacher else ""))
    parts = [table(rows)]
    if by_class := result.get("by_class") or result.get("by_value"):
        name, count, score = by_class[0]
        worst = sorted(by_class, key=lambda row: row[score])
        tables = {name.capitalize(): worst if name == "class" else by_class}
        if name == "class" and len(by_class) > 2 * _CLASSES_SHOWN:
            rarest = sorted(worst[_CLASSES_SHOWN:], key=lambda row: row[count])
            tables = {
                "Worst classes": worst[:_CLASSES_SHOWN],
                "Rarest other classes": rarest[:_CLASSES_SHOWN],
            }
        for title, shown in tables.items():
            body = [(row[name][:40], _number(row[score]), f"{row[count]:,}") for row in shown]
            parts.append(table([(title, _heading(score), count), *body]))
    return "\n\n".join([*parts, *map(printable, result["notes"])])


def predict(result: Result) -> str:
    return table((row.get("image") or row["text"], row["summary"]) for row in result["predictions"])


def export(result: Result) -> str:
    rows = [
        ("File", f"{result['file']} ({format_bytes(result['bytes'])})"),
        (
            "Against PyTorch",
            f"largest difference {result['largest_difference']:.1e} before any quantisation",
        ),
    ]
    if "latency_ms" in result:
        rows.append(("Latency", f"{result['latency_ms']:.2f} ms for one sample in onnxruntime"))
    if cost := result.get("quantization"):
        change = f"{_number(cost['float'])} in float, {_number(cost['int8'])} in int8"
        rows.append((_heading(cost["metric"]), f"{change}, on {cost['measured_on']}"))
        stored = f"{cost['layers_stored_in_int8']} of {cost['layers']} are stored in int8"
        rows.append(("Layers", f"{stored}, and {cost['layers_in_int8']} also compute in it"))
    return table(rows)


def sweep(result: Result) -> str:
    header = (
        "Rank",
        "Student",
        "Losses",
        "T",
        _heading(result["metric"]),
        "Spread",
        "Over labels",
        "Parameters",
        "Latency",
        "Best for its",
    )
    rows = [
        (
            row["rank"],
            row["student"],
            row["losses"],
            f"{row['temperature']:g}" if row["temperature"] else "",
            _number(row["score"]),
            _number(row["spread"]),
            "" if row["gain"] is None else f"{row['gain']:+.2f}",
            f"{row['parameters']:,}",
            f"{row['latency_ms']:.2f} ms",
            " and ".join(cost for cost in ("size", "latency") if row[f"best_for_{cost}"]),
        )
        for row in result["ranking"]
    ]
    saved = printable(f"Ranked on {result['ranked_on']}. Saved as {result['csv']}.")
    return "\n\n".join([table([header, *rows]), saved, *result["notes"]])


def demo(result: Result) -> str:
    rows = [
        (r["model"], f"{r['parameters']:,}", _number(r["top1"]), f"{r['seconds']:.0f}")
        for r in result["runs"]
    ]
    scoreboard = table([("Model", "Parameters", "top-1, %", "Seconds"), *rows])
    return "\n\n".join([inspect(result["cache"]), scoreboard, *result["notes"]])
