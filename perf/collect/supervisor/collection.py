"""The state of a running collection: its clock, its log, its child processes, and what has gone wrong so far."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from tkernels.perf.collect.job import Job

# A stage stops by itself at its deadline, once it has finished the item in hand. This much later, it is killed.
GRACE_SECONDS = 15
# The rest of the budget lets the last stage finish the item in hand.
_USABLE_SHARE = 0.97
_MOST_PROCESSES = 12
_GPU_BYTES_PER_PROCESS = 4 * 2**30


class Collection:
    """One run of `make gpu`. `argv` is the command line that `job` came from, which the child processes parse again."""

    def __init__(self, job: Job, argv: Sequence[str]) -> None:
        self.job = job
        self.argv = argv
        self.start = self.now()
        self.end = self.start + _USABLE_SHARE * 60 * job.minutes
        # How many processes may run side by side.
        self.processes = _processes_that_fit()
        # Failures, for the summary at the end.
        self.problems: list[str] = []
        # The stages that ran out of time.
        self.unfinished: list[str] = []
        self._environment = {**os.environ, "TKERNELS_TUNING_DIR": str(job.out.resolve()), "PYTHONUNBUFFERED": "1"}

    def now(self) -> float:
        return time.time()

    def is_past_grace(self, deadline: float) -> bool:
        return self.now() > deadline + GRACE_SECONDS

    # The log

    def write(self, line: str) -> None:
        """Print a line, and append it to the log."""
        print(line, flush=True)
        with self.job.log.open("a", encoding="utf-8") as log:
            print(line, file=log)

    def say(self, line: str) -> None:
        """Write a line that begins with the seconds since the start."""
        self.write(f"[{self.now() - self.start:4.0f} s] {line}")

    def skip(self, stage: str, reason: str) -> None:
        self.say(f"{stage}: skipped, because {reason}.")

    def conclude(self, stage: str, result: str, *, is_finished: bool) -> None:
        """Write a stage's last line, and remember the stage if it ran out of time."""
        if is_finished:
            self.say(f"{stage}: {result}.")
        else:
            self.say(f"{stage}: {result}; out of time.")
            self.unfinished.append(stage)

    # Child processes

    def stage_command(self, name: str, deadline: float, scratch: Path | str = "") -> list[str]:
        """Return the command that runs a stage of `stages.py`."""
        return [sys.executable, "-m", "tkernels.perf.collect.stages", name, str(deadline), str(scratch), *self.argv]

    def run(
        self,
        commands: Sequence[Sequence[str]],
        is_overdue: Callable[[], bool],
        variables: Mapping[str, str] | None = None,
    ) -> list[int | None]:
        """Run commands side by side, with their output in the log, until they end or `is_overdue()`.

        Returns the exit status of each, or None for one that had to be stopped.
        """
        environment = {**self._environment, **(variables or {})}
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
            # Each command leads a process group, so this also ends any workers that it has left behind.
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def run_until_stalled(self, command: Sequence[str], progress: Path, deadline: float, copies: int = 1) -> int | None:
        """Run copies of a command until they end, hang, or are well past the deadline. Return the first one's status.

        They count as hung once they have written the file `progress`, and then leave it alone for too long.
        """
        began = self.now()

        def is_overdue() -> bool:
            written = progress.stat().st_mtime if progress.exists() else 0.0
            has_stalled = written > began and self.now() > written + self.job.stall_seconds
            return has_stalled or self.is_past_grace(deadline)

        return self.run([command] * copies, is_overdue)[0]


def _processes_that_fit() -> int:
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    if torch.cuda.is_available():
        count = min(count, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_PER_PROCESS)
    return max(count, 1)
