"""The kernel checks: a few calls that reach every kernel, each compared with its reference.

They are the first stage of a collection. Later they run again under each tool of compute-sanitizer, which is then
called their *watcher*.
"""

import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from tkernels.autotune.measuring.workers import device_fault
from tkernels.bridge.op import Op
from tkernels.bridge.registry import select_ops
from tkernels.core import keys
from tkernels.core.declaration import Example
from tkernels.perf.collect import outcomes
from tkernels.perf.collect.job import UNFINISHED, Job
from tkernels.perf.collect.order import in_turns
from tkernels.perf.collect.outcomes import CheckOutcome
from tkernels.perf.measuring import bench, runner
from tkernels.perf.workloads.cases import Case
from tkernels.testing import execute
from tkernels.testing.private import launch_internals

# This takes the place of a watcher's name in the first stage, which has no watcher.
UNWATCHED = "kernels"
# The product of an example's sizes. It is small, yet enough to reach the sampler's method for large fanouts.
_EXAMPLE_SIZE = 2**17
# Dividing by a prime leaves a partial block at the end of a length, where a kernel may step out of bounds.
_RAGGED_SCALE = 1 / 251


def name_of(watcher: str, subject: str) -> str:
    return f"{watcher}: {subject}"


def checks_of(job: Job, watcher: str) -> dict[str, Callable[[], Case]]:
    """Map the name of each check to a function that makes its case.

    The built-in ops' examples come first, because they reach every kernel. The workloads follow, at small sizes.
    """
    settings = bench.BenchSettings(quick=True)
    checks: dict[str, Callable[[], Case]] = {}

    examples = []
    for op in select_ops(job.op, job.module):
        if op.is_built_in:
            examples += [(op, number, example) for number, example in enumerate(op.examples, start=1)]
    for op, number, example in in_turns(examples, lambda each: each[0].name):
        checks[name_of(watcher, f"{op.name}, example {number}")] = partial(_example_case, op, example, settings.device)

    for workload in job.workloads("workload"):
        name = name_of(watcher, workload.name)
        if watcher == UNWATCHED:  # Halving the sizes leaves the kernels compiled for the benchmark.
            checks[name] = partial(settings.case, workload)
        else:
            checks[name] = partial(workload.at_scale, settings.device, _RAGGED_SCALE)
    return checks


def _example_case(op: Op, example: Example, device: torch.device) -> Case:
    small = example if callable(example) else keys.shrink(example, _EXAMPLE_SIZE)
    args = op.example_arguments(small, device, 0)
    return Case(name=op.name, op=op.name, shapes="", function=op.apply, baseline=op.reference, args=args)


def run(job: Job, watcher: str, outcomes_path: Path, claims: Path, deadline: float) -> None:
    """Run the checks that are left, in order. Processes that share the folder `claims` divide the checks among them."""
    checks = checks_of(job, watcher)
    numbers = {name: number for number, name in enumerate(checks)}
    launched: set[str] = set()

    with launch_internals.launches_reported(launched.add):
        for name in outcomes.left_to_do(job.checks, checks):
            if time.time() > deadline:
                sys.exit(UNFINISHED)
            try:
                (claims / str(numbers[name])).touch(exist_ok=False)
            except FileExistsError:  # Another process has claimed this check.
                continue

            outcomes.append(outcomes_path, CheckOutcome(name, "started"))
            outcomes.append(outcomes_path, check(name, checks[name], launched))
            if device_fault():  # Nothing more can run in this process.
                sys.exit(1)


def check(name: str, make_case: Callable[[], Case], launched: set[str]) -> CheckOutcome:
    """Run one check, on the executor if there is no GPU. The caller adds each kernel that runs to `launched`."""
    try:
        case = make_case()
        launched.clear()  # Making the inputs may have launched kernels, which this check does not compare.
        with execute(races=False) if runner.this_gpu() is None else nullcontext():
            runner.check_kernels(case)
    except Exception as error:
        return CheckOutcome(name, "failed", f"{runner.describe_failure(error)}\n{traceback.format_exc()}")
    return CheckOutcome(name, "passed", " ".join(sorted(launched)))
