"""`tkernels bench --shapes`: times the calls of a recorded program, and adds them up by how often it made each."""

import os
from collections.abc import Iterator, Sequence

import torch

from tkernels.autotune.reachable_keys import reachable
from tkernels.autotune.recording.shapes_file import Recording, Usage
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


def name_of(usage: Usage) -> str:
    return f"{usage.op}, {keys.describe(usage.key)}"


def start_results(program: str, recording: Recording) -> Results:
    """Start a run of the program that has this name."""
    results = Results.for_this_machine(kind="program", of_users_code=True)
    results.program = program
    results.notes.append("Each call is timed on random data, at the sizes of its key, which are rounded.")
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

    function, baseline, args = public_call(op, op.inputs(reachable(op, usage.key), device, 0))
    return Case(name=name_of(usage), op=op.name, shapes="", function=function, baseline=baseline, args=args)


def _memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")


def cost_us(row: Row, variant: str = AUTO) -> float:
    """The time of all the program's calls of one row, with the host's share. A row that failed has none."""
    timing = row.timings.get(variant)
    return 0.0 if timing is None else timing.wall_us * (row.calls or 0)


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
