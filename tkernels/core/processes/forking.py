"""Spreads jobs over processes. They are forked, so they inherit what cannot be pickled, such as closures."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

from tkernels.core.processes.fork_process import Fork

Result = TypeVar("Result")

# What a compiler needs for a large kernel, and what the search for races needs on the largest example that is searched.
_BYTES_PER_PROCESS = 2**31
# Where torchrun, Open MPI, MPICH and Slurm say how many ranks they have started on this machine.
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class JobLost(RuntimeError):
    """A job has killed its process, or took so long that the process was killed."""


def usable_processes(ranks: int = 1) -> int:
    """One process for each core, or fewer if the memory is too small. `ranks` programs share the machine equally."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for_all_ranks = min(os.cpu_count() or 1, memory_bytes // _BYTES_PER_PROCESS)
    with suppress(OSError, ValueError):  # A container may see more cores than it has time on.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        for_all_ranks = min(for_all_ranks, math.ceil(quota / period))
    return max(min(cores, for_all_ranks // ranks), 1)


def local_ranks() -> int:
    """How many ranks this process's launcher has started on this machine."""
    counts = (os.environ.get(name, "") for name in _RANK_COUNTS)
    return max(next((int(count) for count in counts if count.isdecimal()), 1), 1)


@contextmanager
def in_processes(jobs: Sequence[Callable[[], Result]], processes: int) -> Iterator[Iterator[Result]]:
    """Yield an iterator over the results of the jobs, in order. It raises the error of a job that fails.

    With one process the jobs run in this one. With more, no job may use a GPU. Leaving the block drops the rest.
    """
    if min(processes, len(jobs)) <= 1:
        yield (job() for job in jobs)
        return

    with closing(Pool(jobs, processes, timeout=math.inf)) as pool:
        yield map(_raised_if_error, pool.outcomes())


@contextmanager
def isolated(
    jobs: Sequence[Callable[[], Result]], processes: int, *, timeout: float
) -> Iterator[Iterator[Result | Exception]]:
    """Like `in_processes`, but no job runs in this process, and a job's error is yielded in place of its result.

    A job that crashes, or takes more than `timeout` seconds, gives a `JobLost`. The others go on.
    """
    with closing(Pool(jobs, processes, timeout)) as pool:
        yield pool.outcomes()


def _raised_if_error(outcome: Result | Exception) -> Result:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class Pool:
    """Runs jobs in forks, and knows each by its position in `jobs`. That list may grow, at the cost of new forks.

    Args:
        before_fork: Is called just before each fork.
    """

    def __init__(
        self,
        jobs: Sequence[Callable[[], Any]],
        processes: int,
        timeout: float,
        before_fork: Callable[[], None] = lambda: None,
    ) -> None:
        self._jobs = jobs
        self._processes = processes
        self._timeout = timeout
        self._before_fork = before_fork
        self._begun: set[int] = set()
        self._idle: list[Fork] = []
        self._busy: list[Fork] = []
        # The outcomes that nobody has taken yet, by position.
        self.finished: dict[int, Any] = {}

    def outcomes(self) -> Iterator[Any]:
        """Run all the jobs, and yield their outcomes in order."""
        queue = deque(range(len(self._jobs)))
        for position in range(len(self._jobs)):
            while position not in self.finished:
                self._hand_out(queue, self._processes)
                self._collect()
            self._hand_out(queue, self._processes)
            yield self.finished.pop(position)

    def finish(self, position: int, upcoming: Iterable[int], *, are_needed: bool = False) -> None:
        """Wait until one job has ended, and meanwhile begin the upcoming ones. Raises OSError if it cannot fork.

        It returns with a process to spare. So the caller has a core for itself, and its next job need not queue.
        If the upcoming jobs `are_needed` for certain, the last few share the cores, so that none is idle at the end.
        """
        queue = deque(job for job in dict.fromkeys([position, *upcoming]) if job not in self._begun)
        self._collect(waits=False)
        while not self._has_ended(position) or len(self._busy) >= self._processes:
            unfinished = len(self._busy) + len(queue)
            if not self._has_ended(position):
                are_last = are_needed and unfinished < 2 * self._processes
                self._hand_out(queue, unfinished if are_last else self._processes)
            self._collect()
        self._hand_out(queue, self._processes - 1)

    def _has_ended(self, position: int) -> bool:
        return position in self._begun and all(fork.position != position for fork in self._busy)

    def _hand_out(self, queue: deque[int], most_busy: int) -> None:
        while queue and len(self._busy) < most_busy:
            position = queue.popleft()
            try:
                fork = self._fork_for(position)
            except OSError:
                if not self._busy:
                    raise
                queue.appendleft(position)  # It waits for one of those that there are.
                return
            self._busy.append(fork)
            self._begun.add(position)
            fork.position = position
            fork.deadline = time.monotonic() + self._timeout
            fork.connection.send(position)

    def _fork_for(self, position: int) -> Fork:
        while self._idle:
            fork = self._idle.pop()
            has_died = fork.connection.poll()
            if position < fork.job_count and not has_died:
                return fork
            fork.stop()
        self._before_fork()
        return Fork(self._jobs)

    def _collect(self, *, waits: bool = True) -> None:
        """Take the outcomes of the jobs that have ended or have run out of time. By default, wait for one."""
        seconds = min(fork.deadline for fork in self._busy) - time.monotonic() if waits else 0
        answered = wait([fork.connection for fork in self._busy], None if seconds == math.inf else seconds)
        for fork in list(self._busy):
            if fork.connection in answered:
                try:
                    outcome = fork.connection.recv()
                    self._idle.append(fork)
                except (EOFError, OSError):
                    outcome = JobLost(f"it crashed: {fork.stop()}")
            elif time.monotonic() >= fork.deadline:
                fork.stop()
                outcome = JobLost(f"it hung: no result after {self._timeout:g} s")
            else:
                continue
            self._busy.remove(fork)
            self.finished[fork.position] = outcome

    def close(self) -> None:
        forks = [*self._busy, *self._idle]
        for fork in forks:  # A large process takes a while to die, so let them all do it at once.
            fork.kill()
        for fork in forks:
            fork.stop()
