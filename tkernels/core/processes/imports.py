"""Importing a module in the middle of a program's call."""

import importlib
import sys
import threading
from contextlib import suppress
from types import ModuleType


def import_apart(name: str) -> ModuleType:
    """`importlib.import_module`, on a thread of its own.

    A module may keep an exception that it caught while it loaded, as Optuna does. That keeps every frame on the
    stack, and so all of the callers' tensors, until the process ends. A new thread has no callers.
    """

    def load() -> None:
        with suppress(Exception):  # It is raised below.
            importlib.import_module(name)

    if name not in sys.modules:
        thread = threading.Thread(target=load, name=f"import {name}")
        thread.start()
        thread.join()
    return importlib.import_module(name)
