"""One self-contained page about a cache. Every name is escaped, and the page can run no script."""

from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from kdcache.report import charts, terminal

GENERATOR = "kdcache inspect"
_CLASSES_SHOWN = 20


def render_page(
    summary: dict[str, Any], disputed: list[dict[str, Any]], views: list[dict[str, Any]]
) -> str:
    measured = summary["teacher"]["training"] or {}
    panels = []
    if "softened" in measured:
        softened = {f"T = {t}": values for t, values in measured["softened"].items()}
        panels = [
            charts.histogram(
                "The teacher's confidence (rows)",
                "top probability",
                (0, 1),
                measured["confidence_histogram"],
            ),
            charts.lines("Mean softened distribution", "rank of the class", softened, low=0),
        ]
    by_class = [tuple(row.values()) for row in measured.get("by_class", [])]
    header, *arrays = terminal.array_rows(summary)
    shares = [array["bytes"] / summary["bytes"] for array in summary["arrays"].values()]
    environment = Environment(loader=PackageLoader("kdcache.report", "."), autoescape=True)
    figure = Markup(charts.figure(panels)) if panels else None  # the charts escape their own text
    return environment.get_template("page.html").render(
        generator=GENERATOR,
        facts=terminal.cache_facts(summary),
        header=header,
        arrays=zip(arrays, shares, strict=True),
        charts=figure,
        classes=sorted(by_class, key=lambda row: row[2])[:_CLASSES_SHOWN],
        class_count=len(by_class),
        disputed=disputed,
        views=views,
        captions=list(max((view["pictures"] for view in views), key=len)),
        columns=[terminal.score_name(key) for key in next(iter(measured.get("by_class", [])), ())],
    )
