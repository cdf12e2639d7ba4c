"""Loading the compiled loops on first use."""

import importlib
import os
import threading
from functools import cache
from types import ModuleType

_loading = threading.RLock()
# A child that was forked while another thread compiled would wait for ever on numba's and Python's own locks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@cache
def loops(family: str, name: str) -> ModuleType:
    """A module of a family's `loops`. Importing it compiles its loops, or reads them from numba's cache."""
    with _loading:
        return importlib.import_module(f"tkernels.ops.{family}.loops.{name}")
