"""Copied as `sitecustomize.py` by `startup.in_new_processes`, so every new Python process runs it.

It waits for the program to import torch, since programs set variables such as CUDA_VISIBLE_DEVICES before they do.
"""

import json
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER = Path(__file__).parent
# These import one another, and tkernels can only be imported when none of them is half done.
_WATCHED = ("torch", "triton", "tkernels")


class _ImportWatcher:
    def __init__(self) -> None:
        self._order = json.loads((FOLDER / "start.json").read_text(encoding="utf-8"))
        self._is_finding = False
        self._depth = 0
        self._until_exit = ExitStack()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _WATCHED or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module
            loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: ModuleType) -> None:
        self._depth += 1
        try:
            execute(module)
        finally:
            self._depth -= 1
        if not self._depth and sys.modules.keys() >= {*self._order["after"]} and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._start()

    def _start(self) -> None:
        try:
            block = getattr(import_module(self._order["module"]), self._order["name"])
        except ImportError as error:
            print(f"tkernels: {sys.executable} runs without it: {error}", file=sys.stderr)
        else:
            self._until_exit.enter_context(block(FOLDER, **self._order["options"]))


def _run_hidden_sitecustomize() -> None:
    later = sys.path[[Path(entry) for entry in sys.path].index(FOLDER) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)  # What the program gets when it imports it.
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    _run_hidden_sitecustomize()
