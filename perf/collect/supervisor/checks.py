"""Supervises the stages that pass or fail: the kernel checks, the tests, and compute-sanitizer."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tkernels.perf.collect import kernel_checks, needs, outcomes, sanitizer, summary
from tkernels.perf.collect.job import LOST
from tkernels.perf.collect.outcomes import CheckOutcome
from tkernels.perf.collect.supervisor.collection import Collection
from tkernels.perf.units import counted

KERNELS = "Kernels"
TESTS = "Tests"
SANITIZER = "compute-sanitizer"


def check_kernels(collection: Collection, deadline: float) -> None:
    """Compare every kernel with its reference, in several processes."""
    names = list(kernel_checks.checks_of(collection.job, kernel_checks.UNWATCHED))
    with tempfile.TemporaryDirectory() as claims:
        _run_until_all_are_claimed(collection, names, Path(claims), deadline)

    checks = outcomes.latest(collection.job.checks, names)
    right_kernels = set()
    for check in checks:
        if check.state == "passed":
            right_kernels.update(check.detail.split())
    is_finished = all(check.state in ("passed", "failed") for check in checks)
    addition = f"; {counted(len(right_kernels), 'kernel')} gave right results"
    _report(collection, KERNELS, checks, is_finished=is_finished, addition=addition)


def _run_until_all_are_claimed(collection: Collection, names: Sequence[str], claims: Path, deadline: float) -> None:
    """A process claims a check by making a file in `claims`. Each round replaces the processes that were lost."""
    path = collection.job.checks
    began = collection.now()
    command = collection.stage_command(kernel_checks.UNWATCHED, deadline, claims)
    to_do = len(outcomes.left_to_do(path, names))

    unclaimed = to_do
    while unclaimed:
        collection.run_until_stalled(command, path, deadline, copies=min(collection.processes, unclaimed))
        if collection.now() > deadline:
            return

        # There was time left, so a check that never ended must have crashed or hung.
        for check in outcomes.latest(path, names):
            if check.state == "started" and check.time > began:
                outcomes.append(path, CheckOutcome(check.name, "failed", LOST))

        still_unclaimed = to_do - len(list(claims.iterdir()))
        if still_unclaimed == unclaimed:
            collection.problems.append("the kernel checks stopped outside any check; see the log")
            return
        unclaimed = still_unclaimed


def run_tests(collection: Collection, deadline: float, folder: Path) -> None:
    """Run the tests in `folder` that use the device and have not passed yet."""
    obstacle = needs.obstacle_to_tests()
    if obstacle is None and not folder.exists():
        obstacle = "this is not a checkout"
    if obstacle is not None:
        collection.skip(TESTS, obstacle)
        return

    path = collection.job.checks
    began = collection.now()
    (status,) = collection.run([_pytest_command(collection, folder, began)], lambda: collection.now() > deadline)
    is_finished = status is not None

    tests = outcomes.latest(path, outcomes.selected_since(path, began))
    if is_finished and tests and all(test.state in ("passed", "skipped") for test in tests):
        ran_now = any(test.state == "passed" and test.time > began for test in tests)
        collection.say(f"{TESTS}: {'passed' if ran_now else 'passed earlier'}. {summary.tally(tests)}.")
        return
    _report(collection, TESTS, tests, is_finished=is_finished)
    if is_finished and not any(test.state == "failed" for test in tests):
        collection.problems.append(f"pytest ended with status {status}")


def _pytest_command(collection: Collection, folder: Path, began: float) -> list[str]:
    job = collection.job
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    command += ["-p", "tkernels.perf.collect.pytest_plugin", f"--outcomes={job.checks}", f"--began={began}"]
    command += ["-k", "test_launch_count"] if job.tiny else ["-m", "on_device"]
    if find_spec("xdist") and not job.tiny:
        # Dealing the tests one at a time keeps their order. Every device fault costs a worker.
        command += ["-n", str(collection.processes), "--maxschedchunk=1", "--max-worker-restart=1000"]
    return [*command, str(folder)]


def sanitize(collection: Collection, deadline: float) -> None:
    """Run the kernel checks again under each tool of compute-sanitizer, side by side."""
    program = sanitizer.find()
    if program is None:
        collection.skip(SANITIZER, "it is not installed")
        return

    path = collection.job.checks
    names = {tool: list(kernel_checks.checks_of(collection.job, tool)) for tool in sanitizer.TOOLS}
    tools = [tool for tool in sanitizer.TOOLS if outcomes.left_to_do(path, names[tool])]
    if not tools:
        collection.say(f"{SANITIZER}: passed earlier.")
        return

    with tempfile.TemporaryDirectory() as scratch:
        folders = {tool: Path(tempfile.mkdtemp(dir=scratch)) for tool in tools}
        commands = [
            sanitizer.command(program, tool, folder / "report", collection.stage_command(tool, deadline, folder))
            for tool, folder in folders.items()
        ]
        statuses = collection.run(commands, lambda: collection.is_past_grace(deadline), sanitizer.ENVIRONMENT)
        for (tool, folder), status in zip(folders.items(), statuses, strict=True):
            verdict = sanitizer.judge(tool, status, folder / "report")
            _record_tool(collection, verdict, outcomes.read(folder / path.name), names[tool])


def _record_tool(
    collection: Collection, verdict: CheckOutcome, watched: Sequence[CheckOutcome], names: Sequence[str]
) -> None:
    """Store a tool's verdict, with the outcomes of the checks that it watched."""
    if verdict.state == "skipped":
        collection.skip(verdict.name, verdict.detail)
        return

    addition = ""
    if verdict.state == "failed":
        addition = "; FAILED"
        cause = " ".join(verdict.detail.splitlines()[:2])
        collection.problems.append(f"{verdict.name}: {cause}")
        # A finding names a kernel and not a check, so none of these checks may count as passed.
        watched = [replace(check, state="skipped") if check.state == "passed" else check for check in watched]

    outcomes.append(collection.job.checks, *watched, verdict)
    checks = outcomes.latest(collection.job.checks, names)
    _report(collection, verdict.name, checks, is_finished=verdict.state != "started", addition=addition)


def _report(
    collection: Collection, stage: str, checks: Sequence[CheckOutcome], *, is_finished: bool, addition: str = ""
) -> None:
    collection.conclude(stage, summary.tally(checks) + addition, is_finished=is_finished)
    for check in checks:
        if check.state == "started":
            collection.say(f"Cut off: {check.name}")
        elif check.state == "failed":
            collection.problems.append(f"{check.name}: {summary.cause_of(check)}")
