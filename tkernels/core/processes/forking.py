"""Spreads jobs over processes. They are forked, so they inherit what cannot be pickled, such as closures.

A fork may be made in the middle of a user's program. It runs none of that program's handlers, and dies with it.
"""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from tkernels.core.processes.forks import at_fork

Result = TypeVar("Result")

# What a compiler needs for a large kernel, and what the search for races needs on the largest example that is searched.
_BYTES_PER_PROCESS = 2**31
# Where torchrun, Open MPI, MPICH and Slurm say how many ranks they have started on this machine.
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_START_SECONDS = 60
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


# The parent's side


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
        self._idle: list[_Fork] = []
        self._busy: list[_Fork] = []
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

    def _fork_for(self, position: int) -> "_Fork":
        while self._idle:
            fork = self._idle.pop()
            has_died = fork.connection.poll()
            if position < fork.job_count and not has_died:
                return fork
            fork.stop()
        self._before_fork()
        return _Fork(self._jobs)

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


# A lifeline is a pipe on which nothing is sent. A fork is killed when this end of it closes, however that comes about.
_lifelines: set[Connection] = set()


def _close_lifelines() -> None:
    """Any other fork, such as a DataLoader's worker, would keep them open after this process has ended."""
    while _lifelines:
        _lifelines.pop().close()


at_fork(after_in_child=_close_lifelines)


class _Fork:
    """One process. It has inherited the jobs so far, so it needs to be sent only a job's position.

    It is no `multiprocessing.Process`, because a daemonic process may not start one.
    """

    def __init__(self, jobs: Sequence[Callable[[], Any]]) -> None:
        self.job_count = len(jobs)
        # The job that it was given last, and when that must have ended.
        self.position = 0
        self.deadline = math.inf

        self.connection, theirs = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        with theirs, their_lifeline, _undisturbed():
            try:
                self._pid = os.fork()
            except OSError:
                self._disconnect()
                raise
            if self._pid == 0:
                _live_as_fork(jobs, theirs, their_lifeline)
        self._wait_until_ready()

    def _wait_until_ready(self) -> None:
        """A fork may die or hang in a hook that the program has set for forks. No job must be blamed for that."""
        try:
            with suppress(EOFError):
                if self.connection.poll(_START_SECONDS) and self.connection.recv():
                    return
            raise OSError("a forked process did not start")
        except BaseException:
            self.stop()
            raise

    def kill(self) -> None:
        """Kill the process and those that it has started."""
        if self.connection.closed:  # Its id may be another process's by now.
            return
        for kill in (os.kill, os.killpg):  # It may not have made its group yet.
            with suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)

    def stop(self) -> str:
        """Kill the process, wait for it, and say how it ended."""
        if self.connection.closed:
            return ""
        self.kill()
        self._disconnect()
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        except ChildProcessError:  # The program ignores SIGCHLD, or waits for all of its children.
            return "for a cause that is not known"
        return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or ""

    def _disconnect(self) -> None:
        _lifelines.discard(self._lifeline)
        self._lifeline.close()
        self.connection.close()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold back signals and the garbage collector, which would run the program's code in a new fork."""
    collects = gc.isenabled()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


# A fork's side


def _live_as_fork(jobs: Sequence[Callable[[], Any]], connection: Connection, lifeline: Connection) -> NoReturn:
    """Run the jobs that are asked for. It never returns to the program's code, and runs no exit handler."""
    code = 1
    try:
        _die_with_parent(lifeline)
        inherited_streams = sys.stdout, sys.stderr  # noqa: F841 (Freeing one would write out the program's text again.)
        _part_from_program()
        connection.send("ready")
        while True:
            job = jobs[connection.recv()]
            try:
                outcome = job()
            except Exception as error:
                outcome = error
            with suppress(OSError, AttributeError):  # The program may have no stdout.
                sys.stdout.flush()  # It ends by being killed.
            connection.send(outcome)
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else 1
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _die_with_parent(lifeline: Connection) -> None:
    """Have this process and all that it starts, such as an assembler, killed when the lifeline closes."""
    import fcntl  # Windows lacks it.

    def watch() -> None:
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    threading.Thread(target=watch, daemon=True).start()
    # That thread cannot run while a compiler hangs with the GIL held. Linux can send the signal by itself.
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _part_from_program() -> None:
    import resource  # Windows lacks it.

    # Collecting the program's garbage could call CUDA, and just looking for it would copy every page of its objects.
    gc.freeze()
    gc.enable()

    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Its group is not the terminal's, but may write there.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    # The program's streams hold its unwritten text, and locks that its other threads may have held.
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with suppress(OSError):
            setattr(sys, name, os.fdopen(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False))

    torch.set_num_threads(1)  # OpenMP's threads did not survive the fork.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash would dump all of the program's memory.
    with suppress(OSError):  # If memory runs out, Linux is to kill this process and not the program.
        Path("/proc/self/oom_score_adj").write_text("1000")
