"""Prints the rows of a benchmark as they are measured, and saves them in a results file.

`tkernels bench` and the standalone benchmarks all report through `report_rows`.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Bound, Results, Row, Standalone
from tkernels.perf.units import duration, factor

_NAME_WIDTH = 42


def standalone_parser(description: str | None) -> argparse.ArgumentParser:
    """Return the command-line parser of a standalone benchmark, with the `--out` option that they all have."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, help="also write a results file, for tkernels report and tkernels compare")
    return parser


def report_rows(results: Results, rows: Iterable[Row], out: Path | None) -> None:
    """Add each row to `results` and print it.

    If `out` is given, it is rewritten after every row, so that a run that is stopped keeps what it has measured.
    """
    print(results.device, *results.notes, sep="\n", flush=True)
    for row in rows:
        results.rows.append(row)
        print(describe_row(row), flush=True)
        if out is not None:
            results.save(out)


def describe_row(row: Row) -> str:
    """Return a row as text for a terminal or a log."""
    if row.failure is not None:
        return f"{row.name:<{_NAME_WIDTH}} FAILED: {row.failure}"
    if row.standalone is not None:
        return _describe_standalone_row(row, row.standalone)

    speedup = f"{row.speedup:5.2f}x" if row.speedup else " " * 6
    unit = "us of wall time" if row.waits else "us"
    shrunk = f", shrunk to 1/{round(1 / row.scale)}" if row.scale < 1 else ""
    text = f"{row.name:<{_NAME_WIDTH}} {speedup}  {unit}: {_describe_times(row)}  ({row.route} route{shrunk})"
    if row.bound is not None:
        text += f"\n    {_describe_bound(row.bound)}"
    return text


def _describe_times(row: Row) -> str:
    """List every time, then the speed-up over each rival other than torch, then the rate of arithmetic."""
    parts = [f"{name} {timing.device_us:.1f}" for name, timing in row.timings.items()]
    for name, timing in row.timings.items():
        if row.group != "host" and name not in (AUTO, DEFAULT, TUNED, TORCH):
            parts.append(f"[{timing.device_us / row.timings[AUTO].device_us:.2f}x {name}]")
    if row.flops and AUTO in row.timings:
        parts.append(f"({row.flops / row.timings[AUTO].device_us / 1e3:,.1f} GFLOP/s on auto)")
    return "  ".join(parts)


def _describe_bound(bound: Bound) -> str:
    ratios = f"{bound.ratio:.2f} [{bound.lenient_ratio:.2f}]"
    return f"bound on paper for {bound.target}: {ratios} of memory time, limited by {bound.limit}"


def _describe_standalone_row(row: Row, standalone: Standalone) -> str:
    """Give the ratio to each rival both ways, because some goals are a speed-up and others are a limit on a cost."""
    our_us = row.timings[AUTO].device_us
    lines = [f"{row.name}: {duration(our_us)} of {standalone.clock} time ({row.shapes})"]
    for rival, timing in row.timings.items():
        if rival != AUTO:
            speedup = timing.device_us / our_us
            ratios = f"ours takes {factor(1 / speedup)} as long, a speed-up of {factor(speedup)}"
            lines.append(f"{rival}: {duration(timing.device_us)}; {ratios}")
    return "\n    ".join(lines + standalone.remarks)
