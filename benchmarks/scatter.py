"""Predicted against measured, from the record of predictions.py, as an SVG picture."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

SIDE, LEFT, TOP, PANEL = 300, 60, 34, 390
# For each figure: its panel's title, its unit, and how far off a prediction is meant to be at most.
PANELS = {
    "memory": ("Peak memory, GiB", 2**30, 0.1),
    "speed": ("Thousand tokens a second", 1e3, 0.2),
    "time": ("Seconds, with --measure", 1, 0.05),
}


def pairs(row: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """Each figure as measured, and as predicted."""
    return {
        "memory": (row["peak_bytes"], row["predicted"]["peak_bytes"]),
        "speed": (row["steady_tokens_per_second"], row["predicted"]["tokens_per_second"]),
        "time": (row["seconds"], row["timed"]["seconds"]),
    }


def ratios(row: Mapping[str, Any]) -> dict[str, float]:
    return {key: predicted / measured for key, (measured, predicted) in pairs(row).items()}


def plot(record: Mapping[str, Any]) -> str:
    rows = [row for row in record["rows"] if row["status"] == "ok"]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {len(PANELS) * PANEL} 385" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (key, (title, unit, band)) in enumerate(PANELS.items() if rows else ()):
        points = {row["label"]: [value / unit for value in pairs(row)[key]] for row in rows}
        lines += [f'<g transform="translate({LEFT + index * PANEL} {TOP})">', *_panel(title, points, band), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _panel(title: str, points: Mapping[str, Sequence[float]], band: float) -> Iterator[str]:
    values = [value for point in points.values() for value in point]
    low, high = min(values) / 1.4, max(values) * 1.4

    def x(value: float) -> str:
        return f"{SIDE * math.log(value / low) / math.log(high / low):.1f}"

    def y(value: float) -> str:
        return x(low * high / value)

    over, under = 1 + band, 1 - band
    corners = (low, low), (low, low * over), (high / over, high), (high, high), (high, high * under), (low / under, low)
    yield f'<polygon points="{" ".join(f"{x(a)},{y(b)}" for a, b in corners)}" fill="#dbe7f5"/>'
    for tick in (step * 10.0**power for power in range(-3, 7) for step in (1, 2, 5)):
        if low < tick < high:
            yield f'<path d="M{x(tick)} 0V{SIDE}M0 {y(tick)}H{SIDE}" stroke="#0002"/>'
            yield f'<text x="{x(tick)}" y="{SIDE + 16}" text-anchor="middle">{tick:g}</text>'
            yield f'<text x="-6" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>'
    yield f'<path d="M0 0V{SIDE}H{SIDE}M0 {SIDE}L{SIDE} 0" fill="none" stroke="#777"/>'
    for label, (measured, predicted) in points.items():
        colour = "#1f5fa8" if abs(predicted / measured - 1) <= band else "#c2410c"
        dot = f'cx="{x(measured)}" cy="{y(predicted)}" r="3.5" fill="{colour}"'
        yield f"<circle {dot}><title>{escape(label)}</title></circle>"
    yield f'<text y="-14"><tspan font-weight="bold">{title}.</tspan> The band is \u00b1{band:.0%}.</text>'
    yield f'<text x="{SIDE / 2}" y="{SIDE + 36}" text-anchor="middle">measured</text>'
    yield f'<text transform="translate(-42 {SIDE / 2}) rotate(-90)" text-anchor="middle">predicted</text>'
