"""Loading the compiled loops on first use, so that `import tkernels` does not import numba."""

import importlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from types import ModuleType
from typing import TypeVar

from tkernels.core.processes.forks import at_fork

Loaded = TypeVar("Loaded")

# A fork waits until no thread is loading. Otherwise the child would inherit numba's and Python's own locks while they
# are held, and would wait for them for ever.
_loading = threading.RLock()
at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@cache
def loops(family: str, name: str) -> ModuleType:
    """The module `tkernels.ops.<family>.loops.<name>`. The first call compiles its loops, or reads numba's cache."""
    return load(lambda: importlib.import_module(f"tkernels.ops.{family}.loops.{name}"))


def load(work: Callable[[], Loaded]) -> Loaded:
    """Run `work`, which imports numba or compiles a loop, and return its result.

    Ctrl-C ends the wait for it, but not the work itself: a numba that is interrupted half way stays broken.
    """
    result: Future[Loaded] = Future()

    def run() -> None:
        with _loading:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    # Only the main thread gets signals, so only it must hand the work to another. At exit it may not start a thread,
    # and it then no longer counts as alive.
    main_thread = threading.main_thread()
    if threading.current_thread() is main_thread and main_thread.is_alive():
        threading.Thread(target=run, name="tkernels-loading").start()
    else:
        run()
    return result.result()
