"""One forked process that runs jobs. `forking.py` has the pool of them.

It may be made in the middle of a user's program. It runs none of that program's handlers, and dies with it.
"""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from tkernels.core.processes.forks import at_fork

_START_SECONDS = 60

# A lifeline is a pipe on which nothing is sent. A fork is killed when this end of it closes, however that comes about.
_lifelines: set[Connection] = set()


def _close_lifelines() -> None:
    """Any other fork, such as a DataLoader's worker, would keep them open after this process has ended."""
    while _lifelines:
        _lifelines.pop().close()


at_fork(after_in_child=_close_lifelines)


class Fork:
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
