"""Imports what a recording names as `module:name`, without running the program that was recorded."""

import ast
import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from tkernels.autotune.recording.shapes_file import Recording
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry
from tkernels.core.private.triton_internals import replaced

_IF_MISSING = "install it or put its folder on PYTHONPATH; one that is generated at run time cannot be compiled ahead"


class NotFoundError(LookupError):
    """A recorded name leads nowhere. The message says why."""


class Finder:
    """Finds the names of one recording. Modules are looked for in the current folder too, as `python -m` does."""

    def __init__(self, recording: Recording) -> None:
        self._scripts = recording.scripts
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        for launch in recording.launches:
            module, _, name = launch.name.partition(":")
            self._wanted[module].add(name.partition(".")[0])
        # Each module that has been asked for, or why it cannot be imported.
        self._modules: dict[str, ModuleType | str] = {}
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))

    def find(self, full_name: str) -> Any:
        module, _, name = full_name.partition(":")
        if "<locals>" in name:
            raise NotFoundError("a function makes it, and no global holds it; assign it to a name in a module")
        try:
            return reduce(getattr, name.split("."), self._module(module))
        except AttributeError:
            advice = "define it at the top level, or record again"
            raise NotFoundError(f"{module} has no {name} once imported; {advice}") from None

    def find_op(self, full_name: str) -> Op:
        module, _, name = full_name.partition(":")
        if name not in registry:
            self._module(module)
        if name not in registry:
            raise NotFoundError(f"no op is named {name}; give the file that declares it with --module")
        return registry[name]

    def _module(self, name: str) -> ModuleType:
        if name not in self._modules:
            try:
                self._modules[name] = self._load(name)
            except (Exception, SystemExit) as error:
                self._modules[name] = f"importing {name} raised {type(error).__name__}: {error}"
                if isinstance(error, ModuleNotFoundError):
                    self._modules[name] = f"{error}; {_IF_MISSING}"

        module = self._modules[name]
        if isinstance(module, str):
            raise NotFoundError(module)
        return module

    def _load(self, name: str) -> ModuleType:
        if name in self._scripts and name not in sys.modules:
            return _definitions_of(name, self._wanted[name])
        return importlib.import_module(name)


def _definitions_of(script: str, wanted: Collection[str]) -> ModuleType:
    """Import a script as far as its last recorded kernel. Of what follows, take only the definitions."""
    spec = importlib.util.find_spec(script)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {script!r}")
    origin = spec.origin
    statements = ast.parse(Path(origin).read_bytes(), origin).body
    end = max((at + 1 for at, statement in enumerate(statements) if _binds(statement, wanted)), default=0)

    module = importlib.util.module_from_spec(spec)
    sys.modules[script] = module

    def run(part: list[ast.stmt]) -> None:
        exec(compile(ast.Module(part, type_ignores=[]), origin, "exec"), vars(module))

    with replaced(sys, "argv", [origin]):
        run(statements[:end])
        for statement in filter(_only_defines, statements[end:]):
            with suppress(Exception):  # It may need a value that the program computes.
                run([statement])
    return module


def _binds(statement: ast.stmt, wanted: Collection[str]) -> bool:
    return any(
        (isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name in wanted)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in wanted)
        for node in ast.walk(statement)
    )


def _only_defines(statement: ast.stmt) -> bool:
    """Whether a statement defines a function or a class, or assigns a value without calling anything."""
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, (ast.FunctionDef, ast.ClassDef))
