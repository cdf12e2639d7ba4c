"""The stages that touch the GPU. Each runs in a process of its own, so that a fault or a hang costs only that."""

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
from tkernels.perf.collect.job import UNFINISHED, Job, parse
from tkernels.perf.measuring import bench
from tkernels.perf.reading import read_results
from tkernels.perf.results import Row

LOST = "the process crashed or hung on it"


def benchmark(job: Job, stage: str, deadline: float) -> None:
    settings, path = job.settings, job.results(stage)
    results = read_results(path) if path.exists() else bench.start_results(settings)
    if stage == "tuned" and job.results("tuning").exists():
        results.studies = read_results(job.results("tuning")).studies
    done = {row.name for row in results.rows}
    # The sweeps can wait until tuning has had its share of the time. So can a workload that may hang again.
    workloads = job.workloads("workload") if stage == "default" else job.workloads("workload", "sweep")
    failed = {each.name for each in outcomes.read(job.checks) if each.state == "failed"}
    workloads.sort(key=lambda each: kernel_checks.name_of(kernel_checks.UNWATCHED, each.name) in failed)
    for workload in workloads:
        if workload.name in done:
            continue
        if time.time() > deadline:
            sys.exit(UNFINISHED)
        results.rows.append(Row(name=workload.name, op=workload.op, group=workload.group, failure=LOST))
        results.save(path)
        row = bench.measure_workload(workload, settings, with_facts=stage == "tuned", with_bound=False)
        results.rows[-1] = row
        results.save(path)
        print(bench.line_for(row), flush=True)
        if row.failure is not None:  # After a device fault, nothing more can run in this process.
            sys.exit(1)
    if stage == "tuned" and not any(row.group == "host" for row in results.rows):
        if time.time() > deadline:
            sys.exit(UNFINISHED)
        results.rows += bench.host_rows(select_ops(job.op, job.module), bench.Settings(quick=job.tiny))
    results.save(path)


def _keys_to_tune(job: Job) -> list[tuple[Op, Key]]:
    """Those of the workloads, then those of the sweeps. Rows that failed and calls that are trivial are left out."""
    settings, path = job.settings, job.results("default")
    failed = {row.name for row in read_results(path).rows if row.failure} if path.exists() else set()
    found: dict[tuple[str, str], tuple[Op, Key]] = {}
    for workload in job.workloads("workload", "sweep"):
        for op, args in () if workload.name in failed else settings.case(workload).op_calls():
            key = op.key(*args)
            is_routed_by_table = op.bytes_moved(*args) >= TRIVIAL_BYTES and int(key.get("pieces", 0)) <= 64
            if is_routed_by_table or (job.is_shrunk and workload.group == "workload"):
                found.setdefault((op.name, keys.describe(key)), (op, key))
    return list(found.values())[: 2 if job.tiny else None]


def tune(job: Job, deadline: float) -> None:
    from tkernels.autotune import tuner

    results = bench.start_results(job.settings)
    if job.results("tuning").exists():
        results.studies = read_results(job.results("tuning")).studies
    jobs, tuned = _keys_to_tune(job), 0
    bench.release_memory()
    minutes = max(deadline - time.time(), 1) / 60
    for study in tuner.tune(jobs, budget=job.budget, minutes=minutes, modules=job.module, timeout=job.stall_seconds):
        tuned += 1
        results.studies = [each for each in results.studies if (each.op, each.key) != (study.op, study.key)] + [study]
        results.save(job.results("tuning"))
        outcome = study.failure or f"{keys.describe(study.best_config or {})} ({study.kind}; {study.winner} wins)"
        print(f"{study.op} {keys.describe(study.key)}: {outcome}", flush=True)
    print(f"Tuned {tuned} of {len(jobs)} keys.")
    sys.exit(UNFINISHED if tuned < len(jobs) else 0)


def main(stage: str, deadline: str, scratch: str, *argv: str) -> None:
    """`stage` is `default`, `tuning`, `matmul`, `tuned`, or a watcher of kernel checks, which needs `scratch`."""
    job = parse(list(argv))
    if stage == "tuning":
        tune(job, float(deadline))
    elif stage == "matmul":
        against_autotune.main(job.matmul, job.budget)
    elif stage in ("default", "tuned"):
        benchmark(job, stage, float(deadline))
    else:
        # What passes under the sanitizer counts only once its report has been read.
        notes = job.checks if stage == kernel_checks.UNWATCHED else Path(scratch, job.checks.name)
        kernel_checks.run(job, stage, notes, Path(scratch), float(deadline))


if __name__ == "__main__":
    main(*sys.argv[1:])
