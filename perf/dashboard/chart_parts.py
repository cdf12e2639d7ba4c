"""The traces, axes and lines from which `charts.py` builds its charts, as Plotly JSON.

A colour that starts with "--" is a CSS variable. `templates/charts.js` replaces it with the current theme's value.
"""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tkernels.perf import units

Json = dict[str, Any]

# An axis that starts at zero reaches this multiple of its largest value.
_HEADROOM = 1.08


class ChartPoint(NamedTuple):
    x: float
    y: float
    # The text that appears under the pointer. Make it with `plotly_text`.
    hover: str


def plotly_text(*lines: str) -> str:
    """Join lines into a label. Plotly interprets tags and links in labels, so the lines are escaped."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def lines_of(text: str) -> list[str]:
    """Undo `plotly_text`."""
    return [html.unescape(line) for line in text.split("<br>")]


def trace(name: str, colour: str, points: Sequence[ChartPoint], **overrides: Any) -> Json:
    """Return a line with a marker at each point. `overrides` add to Plotly's attributes, or replace them."""
    return {
        "name": plotly_text(name),
        "x": [point.x for point in points],
        "y": [point.y for point in points],
        "hovertext": [point.hover for point in points],
        "hoverinfo": "text",
        "mode": "lines+markers",
        "marker": {"color": colour, "size": 7, "line": {"color": "--card", "width": 1}},
        "line": {"color": colour, "width": 2},
        **overrides,
    }


def horizontal_line(name: str, y: float, colour: str) -> Json:
    """Return a dashed line across the whole chart, with an entry in the legend."""
    return {
        "type": "line",
        "name": name,
        "showlegend": True,
        "line": {"color": colour, "width": 1.5, "dash": "dash"},
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": y,
        "y1": y,
    }


def axis(title: str, **attributes: Any) -> Json:
    return {"title": {"text": title}, **attributes}


def axis_from_zero(title: str, values: Iterable[float | None], **attributes: Any) -> Json:
    largest = max(value for value in values if value)
    return axis(title, range=[0, _HEADROOM * largest], tickformat=",", **attributes)


def run_axis(run_numbers: Sequence[int]) -> Json:
    """Return an axis of run numbers, with at most ten ticks between the first run and the last."""
    span = max(run_numbers) - min(run_numbers) + 1
    return axis("run", dtick=math.ceil(span / 10))


def latency_axis(times_us: Sequence[float]) -> Json:
    """Return a logarithmic axis of times. The wider their range, the sparser the ticks."""
    decades = math.log10(max(times_us) / min(times_us)) if times_us else 0
    result = axis("µs", type="log", tickformat=",")
    if decades > 2:
        result["dtick"] = 1  # Ticks at the powers of ten.
    elif decades > 0.7:
        result["dtick"] = "D2"  # Plotly's code for ticks at 1, 2 and 5 times each power of ten.
    return result


def bytes_axis(sizes: Sequence[int]) -> Json:
    """Return a logarithmic axis of sizes, with labels such as "30 MB"."""
    ticks = _byte_ticks(min(sizes), max(sizes))
    labels = [units.size(tick).replace(".00 ", " ").replace(".0 ", " ") for tick in ticks]
    return axis("bytes moved", type="log", tickvals=ticks, ticktext=labels)


def _byte_ticks(smallest: int, largest: int) -> list[int]:
    """Choose round sizes as ticks. A narrow range has too few of those, so it gets ticks at its two ends."""
    if largest <= 5 * smallest:
        return [smallest, largest]

    leading_digits = [1] if largest > 200 * smallest else [1, 3]
    round_sizes = [digit * 10**power for power in range(15) for digit in leading_digits]
    ticks = [size for size in round_sizes if smallest / 2 <= size <= largest * 2]
    return ticks or [smallest, largest]
