"""Builds the charts of the Tuning section as Plotly JSON."""

import math
from collections.abc import Sequence

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core.keys import describe
from tkernels.perf import units
from tkernels.perf.dashboard import figures
from tkernels.perf.dashboard.chart_parts import (
    ChartPoint,
    Json,
    axis,
    axis_from_zero,
    horizontal_line,
    latency_axis,
    plotly_text,
    trace,
)
from tkernels.perf.dashboard.variants import colour_of, label_of
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED
from tkernels.perf.tables.kernels import KernelTuning

# A chart has one line for each of these at most.
_CONFIG_COLOURS = ("--ours", "#e08a1e", "--tuned", "#d6558d", "--default", "#6a9a23", "#29a8d6", "--torch")


def best_configs(kernel: KernelTuning, *, over_fastest: bool) -> Json | None:
    """Plot the times of a kernel's best configs at each size, or those times divided by the fastest at that size."""
    timed = {name for times in kernel.times for name in times}
    winners = [name for name, _ in kernel.winners.most_common() if name in timed]
    names = list(dict.fromkeys([*kernel.enough_configs, *winners]))
    if not names or len(kernel.studies) < 2:
        return None

    traces = []
    values = []
    for name, colour in zip(names, _CONFIG_COLOURS, strict=False):
        points = []
        for place, (label, times) in enumerate(zip(kernel.size_labels, kernel.times, strict=True)):
            if name in times:
                ratio = times[name] / min(times.values())
                hover = plotly_text(f"{name} at {label}", f"{units.duration(times[name])}, {units.factor(ratio)}")
                points.append(ChartPoint(place, ratio if over_fastest else times[name], hover))
        values += [point.y for point in points]
        traces.append(trace(name, colour, points, cliponaxis=False))

    labels = [plotly_text(*label.split(" ")) for label in kernel.size_labels]
    every = math.ceil(len(labels) / 12)
    size_axis = axis("", tickvals=list(range(len(labels)))[::every], ticktext=labels[::every], tickfont={"size": 10})
    ratio_axis = axis("time over the fastest", ticksuffix="\N{MULTIPLICATION SIGN}")
    return {
        "data": traces,
        "layout": {"xaxis": size_axis, "yaxis": ratio_axis if over_fastest else latency_axis(values)},
    }


def study_trials(study: StudySummary) -> Json | None:
    """Plot a study's trials in order. An estimated cost is not a time, so an estimated study shows only ranks."""
    points = []
    chosen = []
    is_measured = study.kind == "measured"
    values = [trial.cost for trial in study.trials] if is_measured else figures.trial_ranks(study)
    for number, (trial, value) in enumerate(zip(study.trials, values, strict=True), start=1):
        if not value:
            continue
        value_text = units.duration(value) if is_measured else f"rank {value}"
        hover = plotly_text(describe(trial.config), value_text)
        points.append(ChartPoint(number, value, hover))
        if trial.config == study.best_config:
            chosen.append(ChartPoint(number, value, hover + ", chosen"))
    if not points:
        return None

    ring = {"color": "--ink", "size": 16, "symbol": "circle-open", "line": {"width": 2}}
    traces = [
        _best_so_far(points),
        trace("trial", colour_of(AUTO), points, mode="markers"),
        trace("chosen", "--ink", chosen, mode="markers", marker=ring, cliponaxis=False),
    ]
    return {"data": traces, "layout": _study_layout(study, points)}


def _best_so_far(points: Sequence[ChartPoint]) -> Json:
    steps = []
    best = math.inf
    for point in points:
        best = min(best, point.y)
        steps.append(ChartPoint(point.x, best, hover=""))
    staircase = {"color": colour_of(TUNED), "width": 2, "shape": "hv"}
    return trace("best so far", colour_of(TUNED), steps, mode="lines", line=staircase, hoverinfo="skip")


def _study_layout(study: StudySummary, points: Sequence[ChartPoint]) -> Json:
    trial_axis = axis("trial", dtick=math.ceil(len(study.trials) / 8))
    if study.kind != "measured":
        rank_axis = axis("estimated rank", range=[0.5, len(points) + 0.5], tick0=1, dtick=math.ceil(len(points) / 5))
        return {"xaxis": trial_axis, "yaxis": rank_axis}

    baselines = {DEFAULT: study.default_cost, TORCH: study.torch_cost}
    lines = [horizontal_line(label_of(variant), us, colour_of(variant)) for variant, us in baselines.items() if us]
    times_us = [point.y for point in points]
    return {"xaxis": trial_axis, "shapes": lines, "yaxis": axis_from_zero("µs", [*times_us, *baselines.values()])}
