"""Worker processes, in which a hang, a crash or a device fault costs one call.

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
from typing import Any, TypeVar

import torch

import tkernels
from tkernels.core.tables.lookup import TableWarning

Result = TypeVar("Result")

# For starting up, importing the user's modules, and making a key's inputs and reference.
SETUP_SECONDS = 600

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.answer_calls(int(sys.argv[1]))"
_LONGEST_MESSAGE = 300
_HUNG, _CRASHED = "it hung:", "it crashed:"
# A lack of disk or memory. The assembler and the C compiler have their own words for it, so all their failures count.
_SHORTAGE = re.compile(
    r"OSError|MemoryError|Errno|no space left|disk quota|file too large|file size limit|out of memory|"
    r"can(no|')t allocate|bad_alloc|output stream|PTXASError|CalledProcessError|cuobjdump",
    re.IGNORECASE,
)


class Failure(RuntimeError):
    """A call in a worker gave no result. The message is one line."""


class WorkerLost(Failure):
    """The call cost the worker its life. The next call starts another."""


def may_not_recur(failure: str) -> bool:
    """Whether a failure may have been the machine's, and so says nothing about the config."""
    return _SHORTAGE.search(failure) is not None


def has_lost_a_worker(failure: str) -> bool:
    """That may have been the work of a kill from outside, or of a busy machine."""
    return _HUNG in failure or _CRASHED in failure


def one_line(error: BaseException) -> str:
    while error.__cause__ is not None and type(error).__module__.startswith("triton."):
        error = error.__cause__  # Triton wraps the cause in a listing of each function on the way to it.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = lines[-1] if any(each.__name__.startswith("Compil") for each in type(error).__mro__) else lines[0]
    return (line if isinstance(error, Failure) else f"{type(error).__name__}: {line}")[:_LONGEST_MESSAGE]


class Worker:
    """Runs module-level functions in another process, one at a time. Only `interrupt` is for other threads."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {**os.environ, **environment}
        self._environment.pop("TRITON_INTERPRET", None)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        """Return at once; the process starts up meanwhile."""
        with self._lock:
            if self._is_closed:
                raise WorkerLost("the worker was closed")
            if self._process is not None:
                return
            ours, theirs = socket.socketpair()
            # Compilers and device asserts print thousands of lines. The last is kept for when the worker dies.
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
                    start_new_session=True,
                )
                self._connection = Connection(ours.detach())

    def call(self, timeout: float, function: Callable[..., Result], *args: Any) -> Result:
        self.start()
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout):
                self._stop()
                raise WorkerLost(f"{_HUNG} no result after {timeout:g} s")
            result: Result
            result, failure = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerLost(f"{_CRASHED} {self._stop(grace=2)}") from None
        if isinstance(failure, WorkerLost):
            self._stop()
        if failure is not None:
            raise failure
        return result

    def _stop(self, grace: float = 0) -> str:
        """End the process and the compilers that it started, and say how it ended."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return "the worker was closed"
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            self._connection.close()
            with self._output as output:
                output.seek(max(output.seek(0, os.SEEK_END) - _LONGEST_MESSAGE, 0))
                last_lines = output.read().decode(errors="replace").strip().splitlines()[-1:]
        code = process.returncode
        return "; ".join([signal.strsignal(-code) or "" if code < 0 else f"exit code {code}", *last_lines])

    def interrupt(self) -> None:
        """Make the call in progress fail, and every later one."""
        with self._lock:
            self._is_closed = True
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        self.interrupt()
        self._stop()


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


def device_fault() -> str | None:
    """After a fault, every later call to the GPU in this process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return one_line(error)
    return None


def answer_calls(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, args=[os.dup(0)], daemon=True).start()
    warnings.simplefilter("ignore", TableWarning)
    torch.set_grad_enabled(False)
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    while True:
        function, args = connection.recv()
        try:
            connection.send((function(*args), None))
        except Exception as error:
            fault = device_fault()
            connection.send((None, WorkerLost(f"a device fault: {fault}") if fault else Failure(one_line(error))))
