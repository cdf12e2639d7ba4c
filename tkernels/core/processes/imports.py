"""Imports a module in the middle of a program's call, without keeping that call's tensors alive."""

import importlib
import sys
import threading
from contextlib import suppress
from types import ModuleType


def import_apart(name: str) -> ModuleType:
    """Like `importlib.import_module`, but the module loads on a thread of its own.

    A module may keep an exception that it caught while it loaded, as Optuna does. That exception keeps every frame on
    the stack alive until the process ends, and with them all of the callers' tensors. A new thread has no callers.
    """

    def load() -> None:
        with suppress(Exception):  # The second import, below, raises the same error on the caller's thread.
            importlib.import_module(name)

    if name not in sys.modules:
        thread = threading.Thread(target=load, name=f"import {name}")
        thread.start()
        thread.join()
    return importlib.import_module(name)
