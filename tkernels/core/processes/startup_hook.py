"""`startup.in_new_processes` copies this file as `sitecustomize.py`, so every new Python process runs it first.

The hook does not import tkernels at once, because that imports torch, and programs set variables such as
CUDA_VISIBLE_DEVICES before they import torch. It waits until the program has made that import itself.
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
# These import one another, and tkernels can only be imported while none of them is half loaded.
_WATCHED = ("torch", "triton", "tkernels")


class _ImportWatcher:
    """An import hook that enters the block of `start.json` once the modules that it waits for are loaded."""

    def __init__(self) -> None:
        self._request = json.loads((FOLDER / "start.json").read_text(encoding="utf-8"))
        self._is_finding = False
        self._modules_loading = 0
        self._until_exit = ExitStack()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Let the other finders find a watched module, and wrap its loader so as to learn when it has loaded."""
        if name not in _WATCHED or self._is_finding:
            return None
        self._is_finding = True  # `find_spec` asks every finder, this one included.
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False

        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            exec_module = loader.exec_module
            loader.exec_module = lambda module: self._load(exec_module, module)
        return spec

    def _load(self, exec_module: Any, module: ModuleType) -> None:
        self._modules_loading += 1
        try:
            exec_module(module)
        finally:
            self._modules_loading -= 1

        has_imported_all = all(name in sys.modules for name in self._request["after"])
        if self._modules_loading == 0 and has_imported_all and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._enter_block()

    def _enter_block(self) -> None:
        try:
            block = getattr(import_module(self._request["module"]), self._request["name"])
        except ImportError as error:
            print(f"tkernels: {sys.executable} cannot import tkernels, and runs without it: {error}", file=sys.stderr)
        else:
            self._until_exit.enter_context(block(FOLDER, **self._request["options"]))


def _run_hidden_sitecustomize() -> None:
    """Run the next `sitecustomize` on the path, which Python would have run if this one were not there."""
    own_position = [Path(entry) for entry in sys.path].index(FOLDER)
    spec = PathFinder.find_spec("sitecustomize", sys.path[own_position + 1 :])
    if spec is not None and spec.loader is not None:
        module = module_from_spec(spec)
        sys.modules["sitecustomize"] = module  # A program that imports `sitecustomize` expects its own.
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    _run_hidden_sitecustomize()
