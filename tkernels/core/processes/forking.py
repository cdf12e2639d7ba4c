"""Spreads jobs over processes. They are forked, so they inherit what cannot be pickled, such as closures."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# What a compiler needs for a large kernel, and what the search for races needs on the largest example that is searched.
_BYTES_PER_PROCESS = 2**31


class JobLost(RuntimeError):
    """A job has killed its process, or took so long that the process was killed."""


def usable_processes() -> int:
    """One process for each core, or fewer if the memory is too small for that many."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(cores, memory_bytes // _BYTES_PER_PROCESS), 1)


@contextmanager
def in_processes(jobs: Sequence[Callable[[], Result]], processes: int) -> Iterator[Iterator[Result]]:
    """Yield an iterator over the results of the jobs, in order. It raises the error of a job that fails.

    With one process the jobs run in this one. With more, no job may use a GPU. Leaving the block drops the rest.
    """
    if min(processes, len(jobs)) <= 1:
        yield (job() for job in jobs)
        return

    with closing(_Pool(jobs, processes, timeout=math.inf)) as pool:
        yield map(_raised_if_error, pool.outcomes())


@contextmanager
def isolated(
    jobs: Sequence[Callable[[], Result]], processes: int, *, timeout: float
) -> Iterator[Iterator[Result | Exception]]:
    """Like `in_processes`, but no job runs in this process, and a job's error is yielded in place of its result.

    A job that crashes, or takes more than `timeout` seconds, gives a `JobLost`. The others go on.
    """
    with closing(_Pool(jobs, processes, timeout)) as pool:
        yield pool.outcomes()


def _raised_if_error(outcome: Result | Exception) -> Result:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


# The parent's side


class _Fork:
    """One process. It has inherited all the jobs, so it needs to be sent only a job's position."""

    def __init__(self, jobs: Sequence[Callable[[], Any]]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_run_jobs, args=(jobs, theirs))
        with theirs:
            self._process.start()
        # The job that it was given last, and when that must have ended.
        self.position = 0
        self.deadline = math.inf

    def stop(self) -> str:
        """Kill the process, and say how it ended."""
        self._process.kill()
        self._process.join()
        self.connection.close()
        code = self._process.exitcode or 0
        return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or ""


class _Pool:
    def __init__(self, jobs: Sequence[Callable[[], Any]], processes: int, timeout: float) -> None:
        self._jobs = jobs
        self._processes = processes
        self._timeout = timeout
        self._begun = 0
        self._idle: list[_Fork] = []
        self._busy: list[_Fork] = []
        # The outcomes that have not been asked for yet, by position.
        self._finished: dict[int, Any] = {}

    def outcomes(self) -> Iterator[Any]:
        for position in range(len(self._jobs)):
            while position not in self._finished:
                self._hand_out()
                self._collect()
            self._hand_out()
            yield self._finished.pop(position)

    def _hand_out(self) -> None:
        while self._begun < len(self._jobs) and len(self._busy) < self._processes:
            fork = self._idle.pop() if self._idle else _Fork(self._jobs)
            self._busy.append(fork)
            fork.position = self._begun
            fork.deadline = time.monotonic() + self._timeout
            fork.connection.send(fork.position)
            self._begun += 1

    def _collect(self) -> None:
        """Wait until some job has ended, or has run out of time."""
        seconds = min(fork.deadline for fork in self._busy) - time.monotonic()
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
            self._finished[fork.position] = outcome

    def close(self) -> None:
        for fork in (*self._busy, *self._idle):
            fork.stop()


# A fork's side


def _run_jobs(jobs: Sequence[Callable[[], Any]], connection: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads did not survive the fork.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        job = jobs[connection.recv()]
        try:
            outcome = job()
        except Exception as error:
            outcome = error
        sys.stdout.flush()  # It ends by being killed.
        connection.send(outcome)


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
