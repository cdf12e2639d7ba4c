"""Loading the compiled loops on first use."""

import importlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from types import ModuleType
from typing import TypeVar

from tkernels.core.processes.forks import at_fork

Loaded = TypeVar("Loaded")

_loading = threading.RLock()
# A child that was forked while another thread compiled would wait for ever on numba's and Python's own locks.
at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def load(work: Callable[[], Loaded]) -> Loaded:
    """Run what imports numba or compiles. Ctrl-C ends the wait but not the work: half a numba stays broken."""
    outcome: Future[Loaded] = Future()

    def run() -> None:
        with _loading:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    # Signals reach the main thread alone. At exit it no longer counts as alive, and may not start another.
    if threading.current_thread() is threading.main_thread() and threading.main_thread().is_alive():
        threading.Thread(target=run, name="tkernels-loading").start()
    else:
        run()
    return outcome.result()


@cache
def loops(family: str, name: str) -> ModuleType:
    """A module of a family's `loops`. Importing it compiles its loops, or reads them from numba's cache."""
    return load(lambda: importlib.import_module(f"tkernels.ops.{family}.loops.{name}"))
