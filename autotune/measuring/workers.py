"""Worker processes. Configs run in these, so that a hang, a crash or a device fault costs only one trial.

A worker is a new interpreter: CUDA does not survive a fork, and `multiprocessing` would run the user's script again.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

import tkernels
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables.lookup import TableWarning
from tkernels.testing.check.blame import root_cause

if HAS_TRITON:
    from tkernels.core.private import triton_internals

T = TypeVar("T")

# The timeout for starting up, importing the user's modules, and making a key's inputs and reference.
SETUP_SECONDS = 600

# A worker's program. Its arguments are the file descriptor of its connection, and then the entries of `sys.path`.
_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.answer_calls(int(sys.argv[1]))"
_LONGEST_MESSAGE = 300

# Studies store failures as text, so it is by their text that a later run tells their kinds apart.
_HUNG = "it hung:"
_CRASHED = "it crashed:"
# A lack of disk or memory. The assembler and the C compiler have their own words for it, so all their failures count.
_SHORTAGE = re.compile(
    r"OSError|MemoryError|Errno|no space left|disk quota|file too large|file size limit|out of memory|"
    r"can(no|')t allocate|bad_alloc|output stream|PTXASError|CalledProcessError|cuobjdump",
    re.IGNORECASE,
)


# Failures


class Failure(RuntimeError):
    """A call in a worker gave no result. The message is one line."""


class Unfit(Failure):
    """A config does not compile, or does not fit the GPU. Nothing was timed, so it uses none of the budget."""


class WorkerLost(Failure):
    """A call has killed its worker, or the worker had to be killed. The next call starts another."""


def may_not_recur(failure: str) -> bool:
    """Whether a failure may have been the machine's, and so says nothing about the config."""
    return _SHORTAGE.search(failure) is not None


def has_lost_a_worker(failure: str) -> bool:
    """Whether a failure was a hang or a crash. Its cause may have been a busy machine, or a kill from outside."""
    return _HUNG in failure or _CRASHED in failure


def one_line(error: BaseException) -> str:
    """Describe an error in one short line."""
    error = root_cause(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # A compile error quotes the source first, and ends with the message.
    is_compile_error = any(base.__name__.startswith("Compil") for base in type(error).__mro__)
    line = lines[-1] if is_compile_error else lines[0]
    if not isinstance(error, Failure):
        line = f"{type(error).__name__}: {line}"
    return line[:_LONGEST_MESSAGE]


# The parent's side


class Worker:
    """Runs module-level functions in another process, one at a time. Other threads may call only `interrupt`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {**os.environ, **environment}
        self._environment.pop("TRITON_INTERPRET", None)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        """Start the process if it is not running, and return without waiting for it."""
        with self._lock:
            if self._is_closed:
                raise WorkerLost("the worker was closed")
            if self._process is not None:
                return

            ours, theirs = socket.socketpair()
            # Compilers and device asserts print thousands of lines. Only the last is shown, if the worker dies.
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            search_path = [*map(str, sys.path), str(Path(tkernels.__file__).parents[1])]
            with ours, theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, str(theirs.fileno()), *search_path],
                    stdin=subprocess.PIPE,
                    stdout=self._output,
                    stderr=self._output,
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # So that `_stop` can kill its children with it.
                )
                self._connection = Connection(ours.detach())

    def call(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)` from the worker. Raise `Failure` if it raises, hangs or crashes."""
        self.start()
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout):
                self._stop()
                raise WorkerLost(f"{_HUNG} no result after {timeout:g} s")
            result: T
            result, failure = self._connection.recv()
        except (EOFError, OSError):
            ending = self._stop(grace_seconds=2)
            raise WorkerLost(f"{_CRASHED} {ending}") from None

        if isinstance(failure, WorkerLost):
            self._stop()
        if failure is not None:
            raise failure
        return result

    def _stop(self, grace_seconds: float = 0) -> str:
        """Kill the process and the compilers that it has started, and say how it ended.

        A process that is already dying gets `grace_seconds`, so that we report its own exit code and not our kill.
        """
        with self._lock:
            process = self._process
            if process is None:
                return "the worker was closed"
            self._process = None

            with suppress(subprocess.TimeoutExpired):
                process.wait(grace_seconds)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            self._connection.close()
            with self._output as output:
                last_line = _last_line_of(output)

        code = process.returncode
        cause = f"exit code {code}" if code >= 0 else (signal.strsignal(-code) or "")
        return cause if last_line is None else f"{cause}; {last_line}"

    def interrupt(self) -> None:
        """Make the call in progress fail, and every later one."""
        with self._lock:
            self._is_closed = True
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        self.interrupt()
        self._stop()


def _last_line_of(output: IO[bytes]) -> str | None:
    size = output.seek(0, os.SEEK_END)
    output.seek(max(size - _LONGEST_MESSAGE, 0))
    lines = output.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else None


# The worker's side


def answer_calls(descriptor: int) -> None:
    """A worker's main loop. It answers each call with a pair: the result and None, or None and a `Failure`."""
    threading.Thread(target=_exit_with_parent, args=[os.dup(0)], daemon=True).start()
    warnings.simplefilter("ignore", TableWarning)
    torch.set_grad_enabled(False)
    connection = Connection(descriptor)
    # If a compiler inherited the connection, it would keep it open, and the parent would not see us die.
    os.set_inheritable(descriptor, False)

    while True:
        function, args = connection.recv()
        try:
            connection.send((function(*args), None))
        except Exception as error:
            connection.send((None, _as_failure(error)))


def _as_failure(error: Exception) -> Failure:
    fault = device_fault()
    if fault:
        return WorkerLost(f"a device fault: {fault}")
    is_unfit = isinstance(error, Unfit) or (HAS_TRITON and triton_internals.is_compile_error(error))
    return Unfit(one_line(error)) if is_unfit else Failure(one_line(error))


def _exit_with_parent(stdin: int) -> None:
    """The parent never writes to our stdin, so the read returns only when the parent has gone."""
    os.read(stdin, 1)
    os._exit(1)


def device_fault() -> str | None:
    """Describe the GPU's fault, if it has had one. Every later call to the GPU in this process then fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return one_line(error)
    return None
