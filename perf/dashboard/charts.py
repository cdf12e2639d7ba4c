"""The page's charts, as Plotly's JSON. The page's script adds the theme."""

import html
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core.keys import describe
from tkernels.core.measuring.noise import Clock
from tkernels.perf import units
from tkernels.perf.dashboard import figures
from tkernels.perf.dashboard.history import History
from tkernels.perf.history.runs import rows_in
from tkernels.perf.history.trends import Trend
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row

Json = dict[str, Any]

_LABELS = {AUTO: "tkernels", TUNED: "Triton, tuned", DEFAULT: "Triton, default", TORCH: "torch eager"}
# The stylesheet gives each of these a value for the light theme and one for the dark.
_COLOURS = {AUTO: "--ours", TUNED: "--tuned", DEFAULT: "--default", TORCH: "--torch"}
_PEER_COLOURS = {"paddle": "#e08a1e", "pandas": "#d6558d", "torch.compile": "#6a9a23"}
_SPARE_COLOURS = ("#29a8d6", "#c2793a", "#d95757", "#a39a1f")


def _colour_of(variant: str) -> str:
    """It depends on the name alone, so a peer looks the same in every chart."""
    spare = _SPARE_COLOURS[sum(map(ord, variant)) % len(_SPARE_COLOURS)]
    return (_COLOURS | _PEER_COLOURS).get(variant, spare)


def label(variant: str, suffix: str = "") -> str:
    return _LABELS.get(variant, variant) + suffix


def variants(rows: Iterable[Row]) -> list[str]:
    """The names of the rows' timings: ours, torch's, then the peers'."""
    names = {name for row in rows for name in row.timings}
    return [name for name in _LABELS if name in names] + sorted(names - _LABELS.keys())


def _text(*lines: str) -> str:
    """Plotly reads tags and links in its labels, so names from files are escaped."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def values(chart: Json) -> list[list[str]]:
    """What a pointer would reveal, point by point, for readers who have none."""
    hovers = [hover for trace in chart["data"] for hover in trace.get("hovertext", ()) if hover]
    return [list(map(html.unescape, hover.split("<br>"))) for hover in hovers]


def _trace(name: str, colour: str, points: Sequence[tuple[float, float, str]], **style: Any) -> Json:
    """`points` holds x, y and the text on hover."""
    return {
        "name": _text(name),
        "x": [point[0] for point in points],
        "y": [point[1] for point in points],
        "hovertext": [point[2] for point in points],
        "hoverinfo": "text",
        "mode": "lines+markers",
        "marker": {"color": colour, "size": 7, "line": {"color": "--card", "width": 1}},
        "line": {"color": colour, "width": 2},
        **style,
    }


def _axis(title: str, **style: Any) -> Json:
    return {"title": {"text": title}, **style}


def _latency_axis(times: Sequence[float]) -> Json:
    """Ticks at powers of ten, or at 1, 2 and 5 too where the times span little."""
    decades = math.log10(max(times) / min(times)) if times else 0
    ticks = {"dtick": 1 if decades > 2 else "D2"} if decades > 0.7 else {}
    return _axis("µs", type="log", tickformat=",", **ticks)


def _axis_from_zero(title: str, values: Iterable[float | None]) -> Json:
    return _axis(title, range=[0, 1.08 * max(filter(None, values))], tickformat=",")


def _bytes_axis(rows: Sequence[Row]) -> Json:
    sizes = [row.bytes_moved for row in rows]
    steps = (1,) if max(sizes) > 200 * min(sizes) else (1, 3) if max(sizes) > 5 * min(sizes) else ()
    ticks = [step * 10**power for power in range(15) for step in steps]
    ticks = [tick for tick in ticks if min(sizes) / 2 <= tick <= max(sizes) * 2] or [min(sizes), max(sizes)]
    texts = [units.size(tick).replace(".00 ", " ").replace(".0 ", " ") for tick in ticks]
    return _axis("bytes moved", type="log", tickvals=ticks, ticktext=texts)


def _level(name: str, value: float, colour: str) -> Json:
    """A horizontal line across the chart, named in the legend."""
    line = {"color": colour, "width": 1.5, "dash": "dash"}
    place = {"xref": "paper", "x0": 0, "x1": 1, "y0": value, "y1": value}
    return {"type": "line", "name": name, "showlegend": True, "line": line, **place}


def roofline(run: Results) -> Json | None:
    rows = [row for row in rows_in(run, "workload") if figures.gb_per_s(row)]
    if not rows:
        return None
    # One trace, broken by nulls, joins the two points of every workload.
    joins: Json = {
        "x": [x for row in rows for x in (row.bytes_moved, row.bytes_moved, None)],
        "y": [y for row in rows for y in (figures.gb_per_s(row, TORCH), figures.gb_per_s(row), None)],
        "mode": "lines",
        "line": {"color": "rgba(138,147,163,0.4)", "width": 1.5},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    data = [joins]
    for variant, symbol in ((TORCH, "circle-open"), (AUTO, "circle")):
        points = []
        for row in rows:
            if rate := figures.gb_per_s(row, variant):
                share = f", {rate / run.copy_gb_per_s:.0%} of a copy" if run.copy_gb_per_s else ""
                hover = _text(row.name, f"{label(variant)}: {units.significant(rate)} GB/s{share}")
                points.append((row.bytes_moved, rate, hover))
        marker = {"color": _COLOURS[variant], "size": 9, "symbol": symbol, "line": {"width": 2 * (variant == TORCH)}}
        data.append(_trace(label(variant), _COLOURS[variant], points, mode="markers", marker=marker))
    layout: Json = {"xaxis": _bytes_axis(rows), "yaxis": _axis_from_zero("GB/s", [*joins["y"], run.copy_gb_per_s])}
    if run.copy_gb_per_s:
        layout["shapes"] = [_level(f"copy, {units.significant(run.copy_gb_per_s)} GB/s", run.copy_gb_per_s, "#e08a1e")]
    return {"data": data, "layout": layout}


def latency(sweep: Sequence[Row], clock: Clock) -> Json:
    rows = sorted(sweep, key=lambda row: row.bytes_moved)
    data = []
    for variant in variants(rows):
        points = [
            (row.bytes_moved, us, _text(row.name, f"{label(variant)}: {units.duration(us)}"))
            for row in rows
            if (us := figures.time_us(row, variant, clock))
        ]
        trace = _trace(label(variant), _colour_of(variant), points)
        if variant == AUTO:  # It lies on the line of whichever route it took, and must show from under it.
            trace |= {"mode": "lines", "line": {"color": _COLOURS[AUTO], "width": 7}}
        data.append(trace)
    times = [us for trace in data for us in trace["y"]]
    return {"data": data, "layout": {"xaxis": _bytes_axis(rows), "yaxis": _latency_axis(times)}}


def study_history(study: StudySummary) -> Json | None:
    """Times if they were measured. Estimated costs do not reach the page, only their order."""
    is_measured = study.kind == "measured"
    values = [trial.cost for trial in study.trials] if is_measured else figures.ranks(study)
    points = [
        (number, value, _text(describe(trial.config), units.duration(value) if is_measured else f"rank {value}"))
        for number, (trial, value) in enumerate(zip(study.trials, values, strict=True), start=1)
        if value
    ]
    if not points:
        return None
    costs = [point[1] for point in points]
    best = [(point[0], least, "") for point, least in zip(points, itertools.accumulate(costs, min), strict=True)]
    steps = {"color": _COLOURS[TUNED], "width": 2, "shape": "hv"}
    data = [
        _trace("best so far", _COLOURS[TUNED], best, mode="lines", line=steps, hoverinfo="skip"),
        _trace("trial", _COLOURS[AUTO], points, mode="markers"),
    ]
    chosen = [
        (number, value, hover + ", chosen")
        for number, value, hover in points
        if study.trials[number - 1].config == study.best_config
    ]
    ring = {"color": "--ink", "size": 16, "symbol": "circle-open", "line": {"width": 2}}
    data.append(_trace("chosen", "--ink", chosen, mode="markers", marker=ring, cliponaxis=False))
    layout: Json = {"xaxis": _axis("trial", dtick=math.ceil(len(values) / 8))}
    if is_measured:
        rivals = ((DEFAULT, study.default_cost), (TORCH, study.torch_cost))
        layout["shapes"] = [_level(label(name), cost, _COLOURS[name]) for name, cost in rivals if cost]
        layout["yaxis"] = _axis_from_zero("µs", [*costs, study.default_cost, study.torch_cost])
    else:
        layout["yaxis"] = _axis("estimated rank", range=[0.5, len(points) + 0.5], tick0=1)
        layout["yaxis"]["dtick"] = math.ceil(len(points) / 5)
    return {"data": data, "layout": layout}


def _run_axis(numbers: Sequence[int]) -> Json:
    return _axis("run", dtick=math.ceil((max(numbers) - min(numbers) + 1) / 10))


def trend(workload: Trend) -> Json:
    data = []
    for variant in (AUTO, TORCH):
        points = [
            (run.number, us, _text(run.label, f"{label(variant)}: {units.duration(us)}"))
            for run, point in workload.points.items()
            if (us := figures.time_us(point.row, variant, workload.clock))
        ]
        data.append(_trace(label(variant), _COLOURS[variant], points))
    times = [us for trace in data for us in trace["y"]]
    return {"data": data, "layout": {"xaxis": _run_axis(data[0]["x"]), "yaxis": _axis_from_zero("µs", times)}}


def means_by_op(history: History) -> dict[str, Json]:
    """A small chart for each op, since most lines would lie on each other in one."""
    charts = {}
    runs, torch = _run_axis([run.number for run in history.runs]), _level(label(TORCH), 1, _COLOURS[TORCH])
    for op, by_run in history.means_by_op().items():
        points = [(run.number, mean, _text(run.label, units.factor(mean))) for run, mean in by_run.items()]
        speedups = _axis_from_zero("", [1, *by_run.values()]) | {"ticksuffix": "\N{MULTIPLICATION SIGN}"}
        layout = {"xaxis": runs, "yaxis": speedups, "shapes": [torch], "showlegend": False}
        charts[op] = {"data": [_trace(op, _COLOURS[AUTO], points, cliponaxis=False)], "layout": layout}
    return charts
