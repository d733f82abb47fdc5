"""Small SVG charts, which need no plotting library and stay sharp in a page."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207")
WIDTH, HEIGHT = 420, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 408, 46, 206


def _text(x: float, y: float, text: object, anchor: str = "middle", colour: str = "#334155") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(str(text))}</text>'


def _height(value: float, low: float, high: float) -> float:
    return _BOTTOM - (value - low) / ((high - low) or 1) * (_BOTTOM - _TOP)


def _axes(title: str, x_label: str, x_ends: tuple[object, object], low: float, high: float) -> str:
    parts = [
        _text(_LEFT, 16, title, "start", "#0f172a"),
        _text((_LEFT + _RIGHT) / 2, HEIGHT - 8, x_label),
    ]
    parts += [_text(x, _BOTTOM + 15, end) for x, end in zip((_LEFT, _RIGHT), x_ends, strict=True)]
    for value in (low, (low + high) / 2, high):
        y = _height(value, low, high)
        label = f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#e2e8f0"/>')
        parts.append(_text(_LEFT - 6, y + 4, label, "end"))
    return "".join(parts)


def lines(
    title: str, x_label: str, series: Mapping[str, Sequence[float]], low: float | None = None
) -> str:
    """One panel, with the points numbered from 1. The scale starts at `low`, or the least value."""
    values = [value for points in series.values() for value in points]
    low = min(values) if low is None else low
    high, count = max(values), max(map(len, series.values()))
    parts = [_axes(title, x_label, (1, count), low, high)]
    for number, (name, points) in enumerate(series.items()):
        colour = COLOURS[number % len(COLOURS)]
        xs = (_LEFT + i / max(count - 1, 1) * (_RIGHT - _LEFT) for i in range(count))
        path = " ".join(
            f"{x:.1f},{_height(v, low, high):.1f}" for x, v in zip(xs, points, strict=False)
        )
        parts.append(
            f'<polyline points="{path} {path.split()[-1]}" fill="none" stroke="{colour}" '
            'stroke-width="2" stroke-linecap="round"/>'
        )
        if len(series) > 1:
            parts.append(_text(_LEFT + 70 * number, 34, name, "start", colour))
    return "".join(parts)


def histogram(
    title: str, x_label: str, x_ends: tuple[object, object], counts: Sequence[float]
) -> str:
    step, high = (_RIGHT - _LEFT) / len(counts), max(counts)
    bars = (
        f'<rect x="{_LEFT + i * step:.1f}" y="{_height(count, 0, high):.1f}" '
        f'width="{step - 1:.1f}" '
        f'height="{_BOTTOM - _height(count, 0, high):.1f}" fill="{COLOURS[0]}"/>'
        for i, count in enumerate(counts)
    )
    return _axes(title, x_label, x_ends, 0, high) + "".join(bars)


def figure(panels: Sequence[str], columns: int = 2) -> str:
    width, height = WIDTH * min(columns, len(panels)), HEIGHT * -(-len(panels) // columns)
    placed = "".join(
        f'<g transform="translate({i % columns * WIDTH} {i // columns * HEIGHT})">{panel}</g>'
        for i, panel in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" '
        f'fill="#fff"/>{placed}</svg>'
    )


def curves(epochs: Sequence[Mapping[str, Any]], metric: str) -> str:
    """A run's loss, its validation score and each loss term, by epoch."""
    series = {key: [e[key] for e in epochs if key in e] for key in ("loss", metric)}
    series |= {
        f"{term} (before its weight)": [e["terms"][term] for e in epochs]
        for term in epochs[0]["terms"]
    }
    return figure(
        [lines(name, "epoch", {name: points}) for name, points in series.items() if points]
    )
