"""The main benchmark: it chooses the workloads, sizes them for this machine, and measures them one by one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tkernels.bridge.op import Op
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.perf import host_time, tuning_cost
from tkernels.perf.collect.needs import obstacle_to_tuning
from tkernels.perf.measuring import runner
from tkernels.perf.results import Results, Row
from tkernels.perf.units import counted
from tkernels.perf.workloads import sweeps
from tkernels.perf.workloads.cases import Case, Workload
from tkernels.perf.workloads.catalogue import WORKLOADS

_MIB = 2**20
# From this size on, a shrunken workload gets the same default config as the full one.
_REPRESENTATIVE_BYTES = 16 * _MIB
_CPU_BYTES = 256 * _MIB
_HOST_ROUNDS = 41
_TUNING_COST_ROUNDS = 9


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """The options of a run of the main benchmark, and the sizes that follow from them on this machine."""

    # Use small sizes and few rounds.
    quick: bool = False
    # With no GPU, the architecture that the compiled facts and the bounds are for.
    target: str = "sm_90"
    # Also time the baselines under `torch.compile`.
    with_compile: bool = False
    # Measure only the rows with this text in their name.
    only: str = ""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if runner.this_gpu() is None else "cuda")

    @property
    def rounds(self) -> int:
        if self.quick:
            return 5
        return 25 if self.device.type == "cuda" else 201

    @property
    def memory_bytes(self) -> int:
        """The memory that one workload may use."""
        if self.device.type == "cpu":
            return 4 * _MIB if self.quick else _CPU_BYTES
        release_memory()
        half_of_free = int(torch.cuda.mem_get_info()[0]) // 2
        return min(half_of_free, 256 * _MIB) if self.quick else half_of_free

    def workloads(self, ops: Sequence[Op]) -> list[Workload]:
        """List what to measure for `ops`: the catalogue's workloads, then other ops' examples, then the sweeps."""
        candidates = list(WORKLOADS)
        catalogued = {workload.op for workload in WORKLOADS}
        for op in ops:
            if op.name not in catalogued and not op.sweep:
                candidates += sweeps.examples_of(op)
        candidates += sweeps.sweeps(self._largest_sweep_result())

        names = {op.name for op in ops}
        return [workload for workload in candidates if workload.op in names and self.only in workload.name]

    def _largest_sweep_result(self) -> int:
        if self.quick:
            return _MIB
        return self.memory_bytes // (4 if self.device.type == "cpu" else 16)

    def case(self, workload: Workload) -> Case:
        """Draw a workload's arguments. It is shrunk to fit the memory, unless it is part of a sweep."""
        if workload.group == "sweep":
            return workload.at_scale(self.device, 1.0)
        return workload.within(self.device, self.memory_bytes)


def start_results(settings: BenchSettings, *, of_users_code: bool = False) -> Results:
    """Start a run: measure the copy bandwidth, and note what a reader must know about the figures."""
    results = Results.for_this_machine(kind="quick run" if settings.quick else "benchmark", of_users_code=of_users_code)
    results.copy_gb_per_s = runner.copy_bandwidth()
    if results.threads is not None:
        threads = counted(results.threads, "thread")
        results.notes.append(f"No GPU: these are times of the CPU path on {threads}, on shrunken workloads.")
        if HAS_TRITON:
            results.notes.append(f"The kernels were compiled for {settings.target}, not timed.")
    if settings.quick:
        results.notes.append("A quick run: small sizes and few rounds.")
    return results


def rows(ops: Sequence[Op], settings: BenchSettings) -> Iterator[Row]:
    """Measure every row of the benchmark for `ops`."""
    for workload in settings.workloads(ops):
        yield measure_workload(workload, settings)
    if not settings.only:
        yield from host_rows(ops, settings)


def measure_workload(
    workload: Workload, settings: BenchSettings, *, with_facts: bool = True, with_bound: bool = True
) -> Row:
    """Measure one row. A sweep's rows get no compiled facts, and a row without facts gets no bound on paper."""
    try:
        case = settings.case(workload)
    except Exception as error:
        failure = f"its inputs could not be made: {runner.describe_failure(error)}"
        return Row(name=workload.name, op=workload.op, group=workload.group, shapes=workload.shapes, failure=failure)

    is_workload = workload.group == "workload"
    with_facts = with_facts and is_workload
    row = runner.measure(
        case,
        rounds=settings.rounds,
        target=settings.target if with_facts else None,
        with_compile=settings.with_compile and is_workload,
    )
    if with_facts and with_bound:
        _add_bound(row, workload, case, settings)
    return row


def _add_bound(row: Row, workload: Workload, timed_case: Case, settings: BenchSettings) -> None:
    case = timed_case if settings.device.type == "cpu" else case_to_count(workload)
    runner.add_bound(row, case, settings.target)

    # A tiny case may have a poor bound only because it got the default config for small calls. Count a larger one.
    is_tiny = settings.memory_bytes < _REPRESENTATIVE_BYTES
    is_poor = row.bound is not None and row.bound.ratio > 1
    if is_tiny and is_poor and len(row.facts) == 1:
        runner.add_bound(row, case_to_count(workload, _REPRESENTATIVE_BYTES), settings.target)


def case_to_count(workload: Workload, memory_bytes: int = _CPU_BYTES) -> Case:
    """Draw a case for a bound on paper. It is drawn on the CPU, as a GPU's arguments would be gigabytes to copy."""
    return workload.within(torch.device("cpu"), memory_bytes)


def host_rows(ops: Sequence[Op], settings: BenchSettings) -> Iterator[Row]:
    """Measure the host's share of a call. The rows about `triton.autotune` come only with all of `host_time.OPS`."""
    if settings.quick or not HAS_TRITON:
        return
    names = [op.name for op in ops if op.name in host_time.OPS]
    for name in names:
        yield from host_time.host_rows(name, rounds=_HOST_ROUNDS)
    if set(names) == set(host_time.OPS) and obstacle_to_tuning() is None:
        yield from host_time.served_rows(rounds=_HOST_ROUNDS)
        yield tuning_cost.one_more_key_row(rounds=_TUNING_COST_ROUNDS)


def release_memory() -> None:
    """Hand back to the GPU what torch has cached from earlier workloads."""
    torch.cuda.empty_cache()
