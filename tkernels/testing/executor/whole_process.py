"""The part of `tkernels run --execute` that runs inside each process of the command, and what it reports.

The process stays inside `execute()` until it ends, so its Triton kernels run on the CPU. The program was written for a
GPU, so it is also made to see one. Each event is reported as it happens, because the program may swallow an error.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from tkernels.core.context import context_with
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.processes.ledger import Ledger
from tkernels.testing.cuda.pointers import host_pointers_refused
from tkernels.testing.cuda.pretending import cuda_on_cpu
from tkernels.testing.cuda.stream_order import StreamOrder
from tkernels.testing.cuda.tensors import has_used_gpu
from tkernels.testing.cuda.watching import calls_watched
from tkernels.testing.executor import poisoning
from tkernels.testing.executor.arguments import Arguments
from tkernels.testing.executor.device import execute
from tkernels.testing.memory import SimulationError
from tkernels.testing.standin.device import RecordedLaunch

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced
    from tkernels.testing.private import driver_internals

# An error with this attribute says that something cannot be executed here. cli/executed/pytest_plugin.py reads it too.
_LEFT_OUT_MARK = "tkernels_left_out"


class Event(Enum):
    """What a process reports. Each comes with one value."""

    LAUNCH = auto()  # The kernel's name.
    TEST_LAUNCHED = auto()  # The ID of a test of pytest that launched a kernel.
    CONFIG = auto()  # An autotuned kernel's name, its number of configs, and one that ran.
    TRIAL = auto()  # The name of an autotuned kernel that was launched twice, and that of the argument it updates.
    FAULT = auto()  # A message.
    LEFT_OUT = auto()  # A message.
    STOPPED = auto()  # The ID of the parent of a process that ended because something was left out.


class Reporter:
    """Writes one process's events into the folder of the run."""

    def __init__(self, folder: Path, *, all_configs: bool) -> None:
        self._all_configs = all_configs
        self._ledger = Ledger(folder)
        # How many faults and omissions have been reported.
        self.problems = 0

    def add(self, event: Event, value: object) -> None:
        self._ledger.add((event, value), 1)

    def fault(self, message: str) -> None:
        self.problems += 1
        self.add(Event.FAULT, message)

    def left_out(self, message: str) -> None:
        self.problems += 1
        self.add(Event.LEFT_OUT, message)

    def ran_first_config(self, kernel: str, config_count: int) -> None:
        self.add(Event.CONFIG, (f"{kernel} under Inductor", config_count, "the first"))
        if self._all_configs:
            self.left_out(f"{kernel}: under Inductor, only the first of its configs runs")

    def refuse(self, message: str) -> NoReturn:
        with self.watching():
            raise NotImplementedError(message)

    @contextmanager
    def watching(self, kernel: str = "") -> Iterator[None]:
        """Report an error of the executor, and let it go on to the program."""
        try:
            yield
        except SimulationError as error:
            self.fault(str(error))
            raise
        except Exception as error:
            self.left_out(str(error) if kernel in str(error) else f"{kernel}: {error}")
            setattr(error, _LEFT_OUT_MARK, isinstance(error, NotImplementedError))
            raise


@contextmanager
def executing(reporter: Reporter, target: str, model: str | None, allow_races: Sequence[str]) -> Iterator[None]:
    """Execute this process's kernels on the CPU, and report what happens."""
    with (
        execute(target, model=model, allow_races=allow_races) as execution,
        context_with(falls_back=True),
        driver_internals.interpreting_refused(),
        cuda_on_cpu(reporter.left_out, reporter.refuse, reporter.ran_first_config),
        host_pointers_refused(is_for_gpu=has_used_gpu),
    ):
        execute_launch = execution.launch
        stream_order = StreamOrder(reporter.left_out)
        if not poisoning.can_poison():
            reporter.left_out(poisoning.CANNOT_POISON)

        def report_and_launch(launch: RecordedLaunch) -> None:
            reporter.add(Event.LAUNCH, launch.name)
            if test := os.environ.get("PYTEST_CURRENT_TEST"):
                test_id, _, _phase = test.rpartition(" ")
                reporter.add(Event.TEST_LAUNCHED, test_id)
            try:
                with reporter.watching(launch.name):
                    execute_launch(launch)
                stream_order.add_launch(launch.name, Arguments(launch).tensors, execution.last_written)
            finally:
                # The execution remembers every launch. Nobody reads their tensors, which would fill the memory.
                if execution.launches:
                    execution.launches[-1] = replace(execution.launches[-1], args=())

        with (
            calls_watched(stream_order.add_call),
            replaced(execution, "launch", report_and_launch),
            replaced(execution, "check_outputs", reporter.watching()(execution.check_outputs)),
            replaced(sys, "excepthook", _reporting_stop(reporter, sys.excepthook)),
        ):
            yield


def _reporting_stop(reporter: Reporter, real_hook: Callable[..., object]) -> Callable[..., None]:
    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if getattr(error, _LEFT_OUT_MARK, False):
            reporter.add(Event.STOPPED, os.getppid())
        real_hook(kind, error, traceback)

    return hook
