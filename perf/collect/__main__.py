"""Runs the stages in the order that a short run needs, and outlives any of them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from tkernels.bridge.registry import select_ops
from tkernels.core.files.json_files import FileError
from tkernels.perf import against_autotune
from tkernels.perf.collect import kernel_checks, needs, outcomes, sanitizer, sources, summary
from tkernels.perf.collect.job import UNFINISHED, Job, parse
from tkernels.perf.collect.outcomes import Outcome
from tkernels.perf.collect.stages import LOST
from tkernels.perf.reading import read_results
from tkernels.perf.results import Results, Row
from tkernels.perf.units import counted

_CHECKOUT = Path(__file__).resolve().parents[2]
_MOST_PROCESSES = 12
_BYTES_PER_PROCESS = 4 * 2**30
# The rest of the budget lets the last stage finish the row in hand.
_USABLE_SHARE = 0.97
_GRACE_SECONDS = 15
_MOST_PROBLEMS_SHOWN = 30
KERNELS, UNTUNED, TESTS = "Kernels", "Benchmark, default", "Tests"
MATMUL = "Against triton.autotune"


class Collection:
    def __init__(self, job: Job, argv: Sequence[str]) -> None:
        self.job, self.argv = job, argv
        self.start = time.time()
        self.end = self.start + _USABLE_SHARE * 60 * job.minutes
        self.environment = {**os.environ, "TKERNELS_TUNING_DIR": str(job.out.resolve()), "PYTHONUNBUFFERED": "1"}
        memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 2**62
        self.processes = max(min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, memory // _BYTES_PER_PROCESS), 1)
        self.problems: list[str] = []
        self.unfinished: list[str] = []

    def write(self, line: str) -> None:
        print(line, flush=True)
        with self.job.log.open("a", encoding="utf-8") as log:
            print(line, file=log)

    def say(self, line: str) -> None:
        self.write(f"[{time.time() - self.start:4.0f} s] {line}")

    def conclude(self, stage: str, outcome: str, is_finished: bool) -> None:
        self.say(f"{stage}: {outcome}{'' if is_finished else '; out of time'}.")
        if not is_finished:
            self.unfinished.append(stage)

    def has_stalled(self, progress: Path, since: float) -> bool:
        saved = progress.stat().st_mtime if progress.exists() else 0.0
        return saved > since and time.time() > saved + self.job.stall_seconds

    def run(
        self,
        commands: Sequence[Sequence[str]],
        is_overdue: Callable[[], bool],
        variables: Mapping[str, str] | None = None,
    ) -> list[int | None]:
        """Run commands side by side, into the log. Each gives its exit status, or None if it had to be stopped."""
        environment = {**self.environment, **(variables or {})}
        with self.job.log.open("ab") as log:
            processes = [
                subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
                for command in commands
            ]
        try:
            while any(process.poll() is None for process in processes) and not is_overdue():
                time.sleep(0.1)
            return [process.poll() for process in processes]
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def stage(self, name: str, deadline: float, scratch: Path | str = "") -> list[str]:
        return [sys.executable, "-m", "tkernels.perf.collect.stages", name, str(deadline), str(scratch), *self.argv]

    def run_stage(self, command: Sequence[str], progress: Path, deadline: float, processes: int = 1) -> int | None:
        """Until it ends, hangs or is well past its deadline. The status is that of the first process."""
        began = time.time()
        return self.run(
            [command] * processes,
            lambda: self.has_stalled(progress, began) or time.time() > deadline + _GRACE_SECONDS,
        )[0]

    def report(self, stage: str, checks: Sequence[Outcome], is_finished: bool, addition: str = "") -> None:
        self.conclude(stage, summary.tally(checks) + addition, is_finished)
        for check in checks:
            if check.state == "started":
                self.say(f"Cut off: {check.name}")
        self.problems += [f"{check.name}: {summary.cause_of(check)}" for check in checks if check.state == "failed"]

    def check_kernels(self, deadline: float) -> None:
        path, names = self.job.checks, list(kernel_checks.checks_of(self.job, kernel_checks.UNWATCHED))
        began, left = time.time(), len(outcomes.left_to_do(path, names))
        with tempfile.TemporaryDirectory() as claims:
            # Each round replaces the processes that a fault, a crash or a hang has cost.
            while unclaimed := left - len(list(Path(claims).iterdir())):
                command = self.stage(kernel_checks.UNWATCHED, deadline, claims)
                self.run_stage(command, path, deadline, min(self.processes, unclaimed))
                if time.time() > deadline:
                    break
                lost = [each for each in outcomes.latest(path, names) if each.state == "started" and each.time > began]
                outcomes.append(path, *(Outcome(each.name, "failed", LOST) for each in lost))
                if unclaimed == left - len(list(Path(claims).iterdir())):
                    self.problems.append("the kernel checks stopped outside any check; see the log")
                    break
        checks = outcomes.latest(path, names)
        kernels = {kernel for each in checks if each.state == "passed" for kernel in each.detail.split()}
        is_finished = all(each.state in ("passed", "failed") for each in checks)
        self.report(KERNELS, checks, is_finished, f"; {counted(len(kernels), 'kernel')} gave right results")

    def test(self, folder: Path, deadline: float) -> None:
        if obstacle := needs.obstacle_to_tests() or (not folder.exists() and "this is not a checkout"):
            return self.say(f"Tests: skipped, because {obstacle}.")
        began, path = time.time(), self.job.checks
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
        command += ["-p", "tkernels.perf.collect.pytest_plugin", f"--outcomes={path}", f"--began={began}"]
        command += ["-k", "test_launch_count"] if self.job.tiny else ["-m", "on_device"]
        if find_spec("xdist") and not self.job.tiny:  # Tests are dealt one at a time, which keeps their order.
            command += ["-n", str(self.processes), "--maxschedchunk=1", "--max-worker-restart=1000"]
        (status,) = self.run([[*command, str(folder)]], lambda: time.time() > deadline)

        tests = outcomes.latest(path, outcomes.selected_since(path, began))
        has_passed = bool(tests) and all(test.state in ("passed", "skipped") for test in tests)
        if has_passed and status is not None:
            is_news = any(test.state == "passed" and test.time > began for test in tests)
            return self.say(f"Tests: {'passed' if is_news else 'passed earlier'}. {summary.tally(tests)}.")
        self.report(TESTS, tests, status is not None)
        if status is not None and not any(test.state == "failed" for test in tests):
            self.problems.append(f"pytest ended with status {status}")

    def sanitize(self, deadline: float) -> None:
        if (program := sanitizer.find()) is None:
            return self.say("compute-sanitizer: skipped, because it is not installed.")
        path, names = self.job.checks, {tool: [*kernel_checks.checks_of(self.job, tool)] for tool in sanitizer.TOOLS}
        if not (tools := [tool for tool in names if outcomes.left_to_do(path, names[tool])]):
            return self.say("compute-sanitizer: passed earlier.")
        with tempfile.TemporaryDirectory() as scratch:
            folders = {tool: Path(tempfile.mkdtemp(dir=scratch)) for tool in tools}
            commands = [
                sanitizer.command(program, tool, folder / "report", self.stage(tool, deadline, folder))
                for tool, folder in folders.items()
            ]
            statuses = self.run(commands, lambda: time.time() > deadline + _GRACE_SECONDS, sanitizer.ENVIRONMENT)
            for (tool, folder), status in zip(folders.items(), statuses, strict=True):
                verdict = sanitizer.judge(tool, status, folder / "report")
                self.record_watched(verdict, outcomes.read(folder / path.name), names[tool])

    def record_watched(self, verdict: Outcome, watched: Sequence[Outcome], names: Sequence[str]) -> None:
        if verdict.state == "skipped":
            return self.say(f"{verdict.name}: skipped, because {verdict.detail}.")
        if verdict.state == "failed":  # A finding names a kernel and not a call, so it tells against every call.
            cause = " ".join(verdict.detail.splitlines()[:2])
            self.problems.append(f"{verdict.name}: {cause}")
            watched = [replace(each, state="skipped") if each.state == "passed" else each for each in watched]
        outcomes.append(self.job.checks, *watched, verdict)
        found = "; FAILED" if verdict.state == "failed" else ""
        self.report(verdict.name, outcomes.latest(self.job.checks, names), verdict.state != "started", found)

    def benchmark(self, stage: str, deadline: float) -> None:
        path = self.job.results(stage)
        failed_earlier = {row.name for row in _rows_in(path) if row.failure}
        is_finished = self.measure_missing_rows(stage, deadline)
        if is_finished and failed_earlier and time.time() < deadline:
            _drop_rows(path, failed_earlier)
            is_finished = self.measure_missing_rows(stage, deadline)
        rows = _rows_in(path)
        failures = [f"{row.name}: {row.failure}" for row in rows if row.failure]
        self.problems += failures
        self.conclude(f"Benchmark, {stage}", f"{len(rows)} rows, {len(failures)} failed", is_finished)

    def measure_missing_rows(self, stage: str, deadline: float) -> bool:
        """False if time ran out."""
        path = self.job.results(stage)
        while time.time() < deadline:
            rows_before = len(_rows_in(path))
            status = self.run_stage(self.stage(stage, deadline), path, deadline)
            added = _rows_in(path)[rows_before:]
            if status in (0, UNFINISHED):
                return status == 0
            if status is None and time.time() > deadline + _GRACE_SECONDS:  # The row in hand was not at fault.
                _drop_rows(path, {row.name for row in added if row.failure == LOST})
            elif not added:
                self.problems.append(f"the {stage} benchmark stopped outside any row")
                return True
        return False

    def tune(self, deadline: float) -> None:
        path = self.job.results("tuning")
        if obstacle := needs.obstacle_to_tuning():
            return self.say(f"Tuning: skipped, because {obstacle}.")
        before = self.tables()
        (status,) = self.run([self.stage("tuning", deadline)], lambda: time.time() > deadline + _GRACE_SECONDS)
        if self.tables() != before:  # Rows timed with the earlier tables are out of date.
            self.job.results("tuned").unlink(missing_ok=True)
        studies = read_results(path).studies if path.exists() else []
        failures = [f"tuning {study.op}: {study.failure}" for study in studies if study.failure]
        self.problems += failures
        self.conclude("Tuning", f"{len(studies)} keys, {len(failures)} failed", status not in (None, UNFINISHED))
        if status not in (0, None, UNFINISHED):
            self.problems.append(f"tuning crashed with status {status}; see the log")

    def compare_tuners(self, deadline: float) -> None:
        """It starts afresh unless it has finished, since our tuner carries what it learns from size to size."""
        if obstacle := needs.obstacle_to_tuning():
            return self.say(f"{MATMUL}: skipped, because {obstacle}.")

        def lines() -> list[str]:
            return self.job.matmul.read_text(encoding="utf-8").splitlines() if self.job.matmul.exists() else []

        status: int | None = 0
        if len(lines()) <= len(against_autotune.SIZES):
            (status,) = self.run([self.stage("matmul", deadline)], lambda: time.time() > deadline)
        self.conclude(MATMUL, lines()[-1].rstrip(".") if lines() else "no size was done", status is not None)
        if status:
            self.problems.append(f"the matmul stage crashed with status {status}; see the log")

    def tables(self) -> list[bytes]:
        return [path.read_bytes() for path in sorted(self.job.out.glob("*.table.json"))]

    def summarize(self) -> None:
        if (results := summary.best_results(self.job.out)) is not None:
            self.write("\n".join(summary.times_and_goals(results)))
        problems = list(dict.fromkeys(self.problems))
        for problem in problems[:_MOST_PROBLEMS_SHOWN]:
            self.say(f"Problem: {problem}")
        if len(problems) > _MOST_PROBLEMS_SHOWN:
            self.say(f"{len(problems) - _MOST_PROBLEMS_SHOWN} more problems are in the files.")
        if self.unfinished:
            self.say(f"Out of time: {'; '.join(self.unfinished)}. Run it again with the same OUT to go on.")
        self.say(f"The results and the log are in {self.job.out}")

    def collect(self) -> None:
        # Each stage may use this share of the time that is left, so nothing starts before the first two are through.
        stages: list[tuple[str, float, Callable[[float], None]]] = [
            (KERNELS, 1, self.check_kernels),
            (UNTUNED, 1, partial(self.benchmark, "default")),
            (TESTS, 0.4, partial(self.test, _CHECKOUT / ("tests/ops/gathers" if self.job.tiny else "tests"))),
            ("compute-sanitizer", 0.25, self.sanitize),
            ("Tuning", 0.6, self.tune),
            ("Benchmark, tuned", 1, partial(self.benchmark, "tuned")),
        ]
        if not (self.job.is_shrunk or self.job.op or self.job.module):
            stages.insert(-1, (MATMUL, 0.5, self.compare_tuners))
        for name, share, stage in stages:
            if (now := time.time()) < self.end:
                stage(now + share * (self.end - now))
            else:
                self.conclude(name, "not started", is_finished=False)
        for leftover in (*self.job.out.glob("*.lock"), *self.job.out.glob(".*.tmp")):
            leftover.unlink()
        self.summarize()


def _rows_in(path: Path) -> list[Row]:
    return read_results(path).rows if path.exists() else []


def _drop_rows(path: Path, names: set[str]) -> None:
    if names:
        results = read_results(path)
        results.rows = [row for row in results.rows if row.name not in names]
        results.save(path)


def _check_can_collect(job: Job) -> None:
    ops = select_ops(job.op, job.module)
    if not job.is_shrunk and not torch.cuda.is_available():
        raise ValueError("there is no GPU here; to rehearse without one, run make gpu ARGS=--rehearse")
    here = Results.for_this_machine()
    for path in filter(Path.exists, map(job.results, ("default", "tuning", "tuned"))):
        earlier = read_results(path)
        if (earlier.device, earlier.versions) != (here.device, here.versions):
            raise FileError(f"{path} is from {earlier.device} with {earlier.versions}; resume it there, or start anew")
    job.out.mkdir(parents=True, exist_ok=True)
    sources.pin(job, ops)


def main(argv: list[str]) -> int:
    job = parse(argv)
    try:
        _check_can_collect(job)
    except (ValueError, OSError) as error:
        print(f"tkernels: {error}", file=sys.stderr)
        return 2
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the stages are stopped too.
    collection = Collection(job, argv)
    collection.collect()
    return 1 if collection.problems or {KERNELS, UNTUNED, TESTS} & {*collection.unfinished} else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
