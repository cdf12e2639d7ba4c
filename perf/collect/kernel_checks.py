"""A few calls that reach every kernel, each against its reference. They run first, and later under the sanitizer."""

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
from tkernels.perf.collect.outcomes import Outcome
from tkernels.perf.measuring import bench, runner
from tkernels.perf.workloads.cases import Case
from tkernels.testing import execute
from tkernels.testing.private import launch_internals

# The watcher of the first stage. The others are the sanitizer's tools.
UNWATCHED = "kernels"
# The product of an example's sizes: small, yet enough for the sampler's method for large fanouts.
_EXAMPLE_SIZE = 2**17
# It leaves a partial block at the end of each length.
_RAGGED_SCALE = 1 / 251


def _example_case(op: Op, example: Example, device: torch.device) -> Case:
    small = example if callable(example) else keys.shrink(example, _EXAMPLE_SIZE)
    args = op.example_arguments(small, device, 0)
    return Case(name=op.name, op=op.name, shapes="", function=op.apply, baseline=op.reference, args=args)


def name_of(watcher: str, subject: str) -> str:
    return f"{watcher}: {subject}"


def checks_of(job: Job, watcher: str) -> dict[str, Callable[[], Case]]:
    """The built-in ops' examples, which reach every kernel, and then the workloads.

    Unwatched, a workload is only halved until it is small, so that it leaves the benchmark's kernels compiled.
    """
    ops, settings = select_ops(job.op, job.module), bench.Settings(quick=True)
    examples = [(op, *numbered) for op in ops if op.is_built_in for numbered in enumerate(op.examples, start=1)]
    cases: dict[str, Callable[[], Case]] = {
        f"{op.name}, example {number}": partial(_example_case, op, example, settings.device)
        for op, number, example in in_turns(examples, lambda each: each[0].name)
    }
    for workload in job.workloads("workload"):
        ragged = partial(workload.at_scale, settings.device, _RAGGED_SCALE)
        cases[workload.name] = partial(settings.case, workload) if watcher == UNWATCHED else ragged
    return {name_of(watcher, subject): case for subject, case in cases.items()}


def check(name: str, make_case: Callable[[], Case], launched: set[str]) -> Outcome:
    """`launched` is told of each kernel that runs."""
    try:
        case = make_case()
        launched.clear()
        with execute(races=False) if runner.this_gpu() is None else nullcontext():
            runner.check_kernels(case)
    except Exception as error:
        return Outcome(name, "failed", f"{runner.describe_failure(error)}\n{traceback.format_exc()}")
    return Outcome(name, "passed", " ".join(sorted(launched)))


def run(job: Job, watcher: str, notes: Path, claims: Path, deadline: float) -> None:
    """Take the checks that are left, in order, beside any other processes that share the folder `claims`."""
    checks, launched = checks_of(job, watcher), set[str]()
    with launch_internals.launches_reported(launched.add):
        for name in outcomes.left_to_do(job.checks, checks):
            if time.time() > deadline:
                sys.exit(UNFINISHED)
            try:
                (claims / str([*checks].index(name))).touch(exist_ok=False)
            except FileExistsError:
                continue
            outcomes.append(notes, Outcome(name, "started"))
            outcomes.append(notes, check(name, checks[name], launched))
            if device_fault():
                sys.exit(1)
