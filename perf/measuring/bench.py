"""A benchmark run: which rows it has, how large they are on this machine, and their measurement one by one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tkernels.bridge.op import Op
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.perf import host_time, tuning_cost
from tkernels.perf.collect.needs import obstacle_to_tuning
from tkernels.perf.measuring import runner
from tkernels.perf.measuring.bounds import describe_bound
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row
from tkernels.perf.units import counted
from tkernels.perf.workloads import sweeps
from tkernels.perf.workloads.cases import Case, Workload
from tkernels.perf.workloads.catalogue import WORKLOADS

_MIB = 2**20
# From this size on, a shrunken workload gets the default config of the full one.
_REPRESENTATIVE_BYTES = 16 * _MIB
_CPU_BYTES = 256 * _MIB


def release_memory() -> None:
    """Hand back to the GPU what torch has cached from earlier workloads."""
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    target: str = "sm_90"
    with_compile: bool = False
    # Text that a row's name must hold.
    only: str = ""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if runner.this_gpu() is None else "cuda")

    @property
    def rounds(self) -> int:
        return 5 if self.quick else 25 if self.device.type == "cuda" else 201

    @property
    def memory_bytes(self) -> int:
        if self.device.type == "cpu":
            return 4 * _MIB if self.quick else _CPU_BYTES
        release_memory()
        return int(min(torch.cuda.mem_get_info()[0] // 2, 256 * _MIB if self.quick else 2**62))

    def workloads(self, ops: Sequence[Op]) -> list[Workload]:
        """The most telling first: the workloads, then the sweeps."""
        names = {op.name for op in ops}
        listed = {workload.op for workload in WORKLOADS} | {op.name for op in ops if op.sweep}
        own = [workload for op in ops if op.name not in listed for workload in sweeps.examples_of(op)]
        swept = sweeps.sweeps(_MIB if self.quick else self.memory_bytes // (4 if self.device.type == "cpu" else 16))
        return [each for each in (*WORKLOADS, *own, *swept) if each.op in names and self.only in each.name]

    def case(self, workload: Workload) -> Case:
        if workload.group == "sweep":
            return workload.at_scale(self.device, 1.0)
        return workload.within(self.device, self.memory_bytes)


def case_to_count(workload: Workload, memory_bytes: int = _CPU_BYTES) -> Case:
    """For a bound on paper. It is drawn on the CPU, as a GPU's arguments would take gigabytes to copy."""
    return workload.within(torch.device("cpu"), memory_bytes)


def measure_workload(workload: Workload, settings: Settings, with_facts: bool = True, with_bound: bool = True) -> Row:
    try:
        case = settings.case(workload)
    except Exception as error:
        failure = f"its inputs could not be made: {runner.describe_failure(error)}"
        return Row(name=workload.name, op=workload.op, group=workload.group, shapes=workload.shapes, failure=failure)
    is_workload = workload.group == "workload"
    row = runner.measure(
        case,
        rounds=settings.rounds,
        target=settings.target if is_workload and with_facts else None,
        with_compile=settings.with_compile and is_workload,
    )
    if is_workload and with_facts and with_bound:
        runner.add_bound(row, case if settings.device.type == "cpu" else case_to_count(workload), settings.target)
        # A poor bound of a single kernel may be that of the default config for small calls.
        is_tiny = settings.memory_bytes < _REPRESENTATIVE_BYTES
        if is_tiny and row.bound is not None and row.bound.ratio > 1 and len(row.facts) == 1:
            runner.add_bound(row, case_to_count(workload, _REPRESENTATIVE_BYTES), settings.target)
    return row


def rows(ops: Sequence[Op], settings: Settings) -> Iterator[Row]:
    for workload in settings.workloads(ops):
        yield measure_workload(workload, settings)
    if not settings.only:
        yield from host_rows(ops, settings)


def host_rows(ops: Sequence[Op], settings: Settings) -> Iterator[Row]:
    for op in ops:
        if op.name in host_time.OPS and HAS_TRITON and not settings.quick:
            yield from host_time.host_rows(op.name, rounds=41)
    has_every_op = {*host_time.OPS} <= {op.name for op in ops}
    if has_every_op and HAS_TRITON and not settings.quick and obstacle_to_tuning() is None:
        yield from host_time.served_rows(rounds=41)
        yield tuning_cost.one_more_key_row(rounds=9)


def start_results(settings: Settings) -> Results:
    results = Results.for_this_machine()
    results.copy_gb_per_s = runner.copy_bandwidth()
    if not results.is_gpu:
        threads = counted(torch.get_num_threads(), "thread")
        results.notes.append(
            f"No GPU: these are times of the CPU path on {threads}, on shrunken workloads. "
            f"The kernels were compiled for {settings.target}, not timed."
        )
    if settings.quick:
        results.notes.append("A quick run: small sizes and few rounds.")
    return results


def line_for(row: Row) -> str:
    if row.failure is not None:
        return f"{row.name:<42} FAILED: {row.failure}"
    times = "  ".join(f"{name} {timing.device_us:.1f}" for name, timing in row.timings.items())
    ratio = f"{row.speedup:5.2f}x" if row.speedup else " " * 6
    for name, timing in row.timings.items():
        if row.group != "host" and name not in (AUTO, DEFAULT, TUNED, TORCH):
            times += f"  [{timing.device_us / row.timings[AUTO].device_us:.2f}x {name}]"
    shrunk = f", shrunk to 1/{round(1 / row.scale)}" if row.scale < 1 else ""
    if row.flops and AUTO in row.timings:
        times += f"  ({row.flops / row.timings[AUTO].device_us / 1e3:,.1f} GFLOP/s on auto)"
    bound = "" if row.bound is None else f"\n    {describe_bound(row.bound)}"
    return (
        f"{row.name:<42} {ratio}  us{' of wall time' if row.waits else ''}: {times}  ({row.route} route{shrunk}){bound}"
    )
