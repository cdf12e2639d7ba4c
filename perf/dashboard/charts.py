"""Builds the page's charts as Plotly JSON. In the browser, `templates/charts.js` adds the theme and draws them."""

from collections.abc import Sequence

from tkernels.core.measuring.noise import Clock
from tkernels.perf import units
from tkernels.perf.dashboard import figures
from tkernels.perf.dashboard.chart_parts import (
    ChartPoint,
    Json,
    axis_from_zero,
    bytes_axis,
    horizontal_line,
    latency_axis,
    lines_of,
    plotly_text,
    run_axis,
    trace,
)
from tkernels.perf.dashboard.history_section import HistorySection
from tkernels.perf.dashboard.variants import colour_of, label_of, variants_in
from tkernels.perf.history.runs import rows_in
from tkernels.perf.history.trends import Trend
from tkernels.perf.results import AUTO, TORCH, Results, Row

_ROOFLINE_COLOUR = "#e08a1e"
_CONNECTOR_COLOUR = "rgba(138,147,163,0.4)"


def hover_texts(chart: Json) -> list[list[str]]:
    """Return the lines of each point's hover text. The page lists them for readers who cannot use a pointer."""
    texts = []
    for chart_trace in chart["data"]:
        texts += [lines_of(hover) for hover in chart_trace.get("hovertext", ()) if hover]
    return texts


# The Bandwidth section


def roofline(run: Results) -> Json | None:
    """Plot each workload's bandwidth against its size. The *roofline* is the bandwidth of a large copy."""
    rows = [row for row in rows_in(run, "workload") if figures.gb_per_s(row)]
    if not rows:
        return None

    connectors = _connectors(rows)
    traces = [
        connectors,
        _bandwidth_markers(run, rows, TORCH, symbol="circle-open", outline_width=2),
        _bandwidth_markers(run, rows, AUTO, symbol="circle", outline_width=0),
    ]
    layout: Json = {
        "xaxis": bytes_axis([row.bytes_moved for row in rows]),
        "yaxis": axis_from_zero("GB/s", [*connectors["y"], run.copy_gb_per_s]),
    }
    if run.copy_gb_per_s:
        name = f"copy, {units.significant(run.copy_gb_per_s)} GB/s"
        layout["shapes"] = [horizontal_line(name, run.copy_gb_per_s, _ROOFLINE_COLOUR)]
    return {"data": traces, "layout": layout}


def _connectors(rows: Sequence[Row]) -> Json:
    """Join torch's marker to ours for each workload. One trace draws all of the lines, because None breaks a line."""
    sizes: list[int | None] = []
    bandwidths: list[float | None] = []
    for row in rows:
        sizes += [row.bytes_moved, row.bytes_moved, None]
        bandwidths += [figures.gb_per_s(row, TORCH), figures.gb_per_s(row, AUTO), None]
    return {
        "x": sizes,
        "y": bandwidths,
        "mode": "lines",
        "line": {"color": _CONNECTOR_COLOUR, "width": 1.5},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _bandwidth_markers(run: Results, rows: Sequence[Row], variant: str, *, symbol: str, outline_width: int) -> Json:
    points = []
    for row in rows:
        bandwidth = figures.gb_per_s(row, variant)
        if not bandwidth:
            continue
        text = f"{label_of(variant)}: {units.significant(bandwidth)} GB/s"
        if run.copy_gb_per_s:
            text += f", {bandwidth / run.copy_gb_per_s:.0%} of a copy"
        points.append(ChartPoint(row.bytes_moved, bandwidth, plotly_text(row.name, text)))

    colour = colour_of(variant)
    marker = {"color": colour, "size": 9, "symbol": symbol, "line": {"width": outline_width}}
    return trace(label_of(variant), colour, points, mode="markers", marker=marker)


# The Latency section


def latency(sweep: Sequence[Row], clock: Clock) -> Json:
    """Plot each variant's time against the size, for one sweep."""
    rows = sorted(sweep, key=lambda row: row.bytes_moved)
    traces = []
    times_us = []
    for variant in variants_in(rows):
        points = []
        for row in rows:
            if us := figures.time_us(row, variant, clock):
                points.append(ChartPoint(row.bytes_moved, us, _time_hover(row.name, variant, us)))
                times_us.append(us)

        line = trace(label_of(variant), colour_of(variant), points)
        if variant == AUTO:
            # The line of whichever route `auto` took is drawn on top of this one, so it is wide enough to show.
            line |= {"mode": "lines", "line": {"color": colour_of(AUTO), "width": 7}}
        traces.append(line)

    layout = {"xaxis": bytes_axis([row.bytes_moved for row in rows]), "yaxis": latency_axis(times_us)}
    return {"data": traces, "layout": layout}


def _time_hover(title: str, variant: str, us: float) -> str:
    return plotly_text(title, f"{label_of(variant)}: {units.duration(us)}")


# The History section


def time_by_run(trend: Trend) -> Json:
    """Plot one workload's time in each run, for tkernels and for torch."""
    traces = []
    times_us = []
    for variant in (trend.variant, TORCH):
        points = []
        for run, point in trend.points.items():
            if us := figures.time_us(point.row, variant, trend.clock):
                points.append(ChartPoint(run.number, us, _time_hover(run.label, variant, us)))
                times_us.append(us)
        traces.append(trace(label_of(variant), colour_of(variant), points))

    layout = {"xaxis": run_axis([run.number for run in trend.points]), "yaxis": axis_from_zero("µs", times_us)}
    return {"data": traces, "layout": layout}


def mean_speedup_by_run(history: HistorySection) -> dict[str, Json]:
    """Plot each op's mean speed-up in each run. Each op has its own chart, since in one the lines would overlap."""
    charts = {}
    for op, means in history.means_by_op().items():
        points = []
        for run, mean in means.items():
            points.append(ChartPoint(run.number, mean, plotly_text(run.label, units.factor(mean))))
        layout = {
            "xaxis": run_axis([run.number for run in history.runs]),
            "yaxis": axis_from_zero("", [1, *means.values()], ticksuffix="\N{MULTIPLICATION SIGN}"),
            "shapes": [horizontal_line(label_of(TORCH), 1, colour_of(TORCH))],
            "showlegend": False,
        }
        charts[op] = {"data": [trace(op, colour_of(AUTO), points, cliponaxis=False)], "layout": layout}
    return charts
