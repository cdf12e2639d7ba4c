"""`tkernels bench --shapes`: times the calls of a recorded program, and adds them up by how often it made each."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from tkernels.autotune.reachable_keys import reachable
from tkernels.autotune.recording.shapes_file import Recording, Usage
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry
from tkernels.core import keys
from tkernels.perf.measuring import runner
from tkernels.perf.measuring.bench import BenchSettings, release_memory
from tkernels.perf.results import AUTO, TORCH, Results, Row, Timing
from tkernels.perf.units import counted
from tkernels.perf.workloads.cases import Case
from tkernels.perf.workloads.public_calls import public_call

TOTAL = "All recorded calls"
# Checking and timing a call holds about this many times the bytes that it moves.
_COPIES_ALIVE = 4
# Rounding a few sizes changes the bytes by less than this factor. A key that was written by hand may give others.
_MOST_ROUNDING = 4
_CLOSE_ENOUGH = 0.03


def name_of(usage: Usage) -> str:
    return f"{usage.op}, {keys.describe(usage.key)}"


def start_results(program: str, recording: Recording) -> Results:
    """Start a run of the program that has this name."""
    results = Results.for_this_machine(kind="program", of_users_code=True)
    results.program = program
    results.notes.append("Each call is timed on random data, at about the mean size of the calls with its key.")
    if kernels := sorted({launch.name for launch in recording.launches if launch.kind == "kernel"}):
        results.notes.append(f"Not timed, since they are no ops of tkernels: {', '.join(kernels)}.")
    return results


def rows(usages: Sequence[Usage], settings: BenchSettings) -> Iterator[Row]:
    for usage in usages:
        try:
            case = _case_of(usage, settings.device)
        except Exception as error:  # An op's own functions may raise anything for a key from a file.
            failure = f"its inputs could not be made: {runner.describe_failure(error)}"
            yield Row(name=name_of(usage), op=usage.op, calls=usage.calls, failure=failure)
            continue
        row = runner.measure(case, rounds=settings.rounds, target=None, with_compile=settings.with_compile)
        row.calls = usage.calls
        del case
        release_memory()
        yield row


def _case_of(usage: Usage, device: torch.device) -> Case:
    op = registry[usage.op]
    needed = _COPIES_ALIVE * usage.bytes_moved // max(usage.calls, 1)
    if needed > _memory_bytes(device):
        raise MemoryError(f"checking and timing this call takes about {needed / 1e9:,.0f} GB")

    function, baseline, args = public_call(op, _arguments_like_recorded(op, usage, device))
    return Case(name=name_of(usage), op=op.name, shapes="", function=function, baseline=baseline, args=args)


def _arguments_like_recorded(op: Op, usage: Usage, device: torch.device) -> Sequence[Any]:
    """Random arguments for a key, with one size changed so that they move as many bytes as a recorded call did.

    A key's sizes are rounded. Without this, the time would jump at the edge of a bucket, and stand still within it.
    """
    key = reachable(op, usage.key)
    rounded_args = op.inputs(key, device, 0)
    recorded_bytes = usage.bytes_moved / usage.calls
    rounded_bytes = op.bytes_moved(*rounded_args)
    if not rounded_bytes or not 1 / _MOST_ROUNDING < recorded_bytes / rounded_bytes < _MOST_ROUNDING:
        return rounded_args

    def error_of(args: Sequence[Any]) -> float:
        return abs(op.bytes_moved(*args) / recorded_bytes - 1)

    best = rounded_args
    for size in sorted({value for value in key.values() if keys.is_size(value)}, reverse=True):
        if error_of(best) < _CLOSE_ENOUGH:
            break
        # Equal sizes may have to stay equal. A multiple of 16 keeps the alignment that the key describes.
        step = 16 if size >= 256 else 1
        new_size = round(size * recorded_bytes / rounded_bytes / step) * step
        equal_names = [name for name, value in key.items() if type(value) is int and value == size]
        for names in [equal_names, *([name] for name in equal_names if len(equal_names) > 1)]:
            with suppress(Exception):  # The op may refuse this size.
                args = op.inputs(key | dict.fromkeys(names, new_size), device, 0)
                op.meta(*args)
                best = min(best, args, key=error_of)
    return best


def _memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")


def total_of(timed: Sequence[Row]) -> Row:
    """The sum over rows of which none has failed."""

    def total(variant: str, field: str) -> float:
        return round(sum(getattr(row.timings[variant], field) * (row.calls or 0) for row in timed), 3)

    timings = {}
    for variant in (AUTO, TORCH):
        timings[variant] = Timing(
            device_us=total(variant, "device_us"),
            device_spread_us=total(variant, "device_spread_us"),
            wall_us=total(variant, "wall_us"),
            wall_spread_us=total(variant, "wall_spread_us"),
            rounds=min(row.timings[variant].rounds for row in timed),
        )
    return Row(name=TOTAL, op="all", group="total", calls=sum(row.calls or 0 for row in timed), timings=timings)


def describe_calls(timed: Sequence[Row]) -> str:
    return f"{counted(sum(row.calls or 0 for row in timed), 'call')} of {counted(len(timed), 'kind')}"
