"""The child process of a collection, which runs one stage on the GPU.

The supervisor starts it as `python -m tkernels.perf.collect.stages STAGE DEADLINE SCRATCH OPTIONS...`. A stage saves
each result at once, so a fault or a hang costs only the item in hand.
"""

import sys
import time
from pathlib import Path

from tkernels.bridge.op import Op
from tkernels.bridge.registry import select_ops
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.routing import TRIVIAL_BYTES
from tkernels.perf import against_autotune
from tkernels.perf.collect import kernel_checks, outcomes
from tkernels.perf.collect.job import LOST, UNFINISHED, Job, parse
from tkernels.perf.measuring import bench
from tkernels.perf.reading import read_results
from tkernels.perf.reporting import describe_row
from tkernels.perf.results import Row
from tkernels.perf.workloads.cases import Workload

_MOST_PIECES_TUNED = 64
_KEYS_OF_A_TINY_RUN = 2


def main(stage: str, deadline: str, scratch: str, *argv: str) -> None:
    """Run one stage until `deadline`, which is in seconds since the epoch.

    `stage` is "default", "tuning", "matmul" or "tuned". Any other name runs the kernel checks under that watcher, and
    only those use the folder `scratch`.
    """
    job = parse(list(argv))
    if stage == "tuning":
        tune(job, float(deadline))
    elif stage == "matmul":
        against_autotune.main(job.results("matmul"), job.budget)
    elif stage in ("default", "tuned"):
        benchmark(job, stage, float(deadline))
    else:
        # A check that passes under the sanitizer counts only after the supervisor has read the sanitizer's report.
        outcomes_path = job.checks if stage == kernel_checks.UNWATCHED else Path(scratch, job.checks.name)
        kernel_checks.run(job, stage, outcomes_path, Path(scratch), float(deadline))


def benchmark(job: Job, stage: str, deadline: float) -> None:
    """Measure the rows that the stage's results file lacks."""
    path = job.results(stage)
    is_tuned = stage == "tuned"
    results = read_results(path) if path.exists() else bench.start_results(job.settings)
    if is_tuned and job.results("tuning").exists():
        results.studies = read_results(job.results("tuning")).studies

    done = {row.name for row in results.rows}
    # The sweeps wait until tuning has had its share of the time.
    for workload in _workloads_in_order(job, with_sweeps=is_tuned):
        if workload.name in done:
            continue
        _exit_if_past(deadline)

        # Save the row as a failure first. That stands if the process does not survive the measurement.
        results.rows.append(Row(name=workload.name, op=workload.op, group=workload.group, failure=LOST))
        results.save(path)
        row = bench.measure_workload(workload, job.settings, with_facts=is_tuned, with_bound=False)
        results.rows[-1] = row
        results.save(path)
        print(describe_row(row), flush=True)
        if row.failure is not None:  # It may be a device fault, after which nothing more can run in this process.
            sys.exit(1)

    if is_tuned and not any(row.group == "host" for row in results.rows):
        _exit_if_past(deadline)
        results.rows += bench.host_rows(select_ops(job.op, job.module), bench.BenchSettings(quick=job.tiny))
    results.save(path)


def _exit_if_past(deadline: float) -> None:
    if time.time() > deadline:
        sys.exit(UNFINISHED)


def _workloads_in_order(job: Job, *, with_sweeps: bool) -> list[Workload]:
    """A workload that failed its kernel check goes last, because it may hang again."""
    workloads = job.workloads("workload", "sweep") if with_sweeps else job.workloads("workload")
    failed = {check.name for check in outcomes.read(job.checks) if check.state == "failed"}

    def has_failed(workload: Workload) -> bool:
        return kernel_checks.name_of(kernel_checks.UNWATCHED, workload.name) in failed

    return sorted(workloads, key=has_failed)


def tune(job: Job, deadline: float) -> None:
    """Tune the keys of the benchmark's calls, and save each study as it ends."""
    from tkernels.autotune import tuner

    path = job.results("tuning")
    results = bench.start_results(job.settings)
    if path.exists():
        results.studies = read_results(path).studies
    to_tune = _keys_to_tune(job)
    bench.release_memory()

    minutes = max(deadline - time.time(), 1) / 60
    tuned = 0
    for study in tuner.tune(to_tune, budget=job.budget, minutes=minutes, modules=job.module, timeout=job.stall_seconds):
        tuned += 1
        other_studies = [each for each in results.studies if (each.op, each.key) != (study.op, study.key)]
        results.studies = [*other_studies, study]
        results.save(path)
        outcome = study.failure or f"{keys.describe(study.best_config or {})} ({study.kind}; {study.winner} wins)"
        print(f"{study.op} {keys.describe(study.key)}: {outcome}", flush=True)

    print(f"Tuned {tuned} of {len(to_tune)} keys.")
    sys.exit(UNFINISHED if tuned < len(to_tune) else 0)


def _keys_to_tune(job: Job) -> list[tuple[Op, Key]]:
    """List the distinct keys of the workloads and then of the sweeps, except those of rows that have failed."""
    path = job.results("default")
    failed = {row.name for row in read_results(path).rows if row.failure} if path.exists() else set()

    found: dict[tuple[str, str], tuple[Op, Key]] = {}
    for workload in job.workloads("workload", "sweep"):
        if workload.name in failed:
            continue
        # A rehearsal's calls are too small to be worth tuning, but it must still rehearse the tuner.
        is_rehearsed = job.is_shrunk and workload.group == "workload"
        for op, args in job.settings.case(workload).op_calls():
            key = op.key(*args)
            is_worth_tuning = op.bytes_moved(*args) >= TRIVIAL_BYTES and int(key.get("pieces", 0)) <= _MOST_PIECES_TUNED
            if is_worth_tuning or is_rehearsed:
                found.setdefault((op.name, keys.describe(key)), (op, key))

    to_tune = list(found.values())
    return to_tune[:_KEYS_OF_A_TINY_RUN] if job.tiny else to_tune


if __name__ == "__main__":
    main(*sys.argv[1:])
