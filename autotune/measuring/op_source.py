"""Tells a worker process where to import an op from."""

import importlib.util
import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tkernels.autotune.measuring.workers import Failure
from tkernels.bridge.op import Op
from tkernels.bridge.registry import load_module, registry

# The module name under which a worker runs the user's script. Its `if __name__ == "__main__"` block is then skipped.
_SCRIPT_NAME = "__tkernels_script__"


class _ReachedTune(BaseException):
    """Stops the user's script in a worker. It is no `Exception`, so that the script does not catch it."""


def stop_if_in_worker() -> None:
    """A worker runs the user's script in order to find its op. Stop that script when it calls the tuner itself."""
    if _SCRIPT_NAME in sys.modules:
        raise _ReachedTune


@dataclass(frozen=True)
class OpSource:
    """Where a worker finds an op."""

    name: str
    code_hash: str
    # The module and the file of the op's launcher.
    module: str
    file: str
    # Files or modules to import first.
    modules: tuple[str, ...]
    # The program's command line, which a script may parse when it is run.
    argv: tuple[str, ...]

    @classmethod
    def of(cls, op: Op, modules: Sequence[str]) -> "OpSource":
        launcher = inspect.unwrap(op.launcher)
        return cls(
            name=op.name,
            code_hash=op.identity.code,
            module=launcher.__module__,
            file=launcher.__code__.co_filename,
            modules=tuple(modules),
            argv=tuple(sys.argv),
        )

    def load(self) -> None:
        """Import the op into this process, unless it is there already."""
        for module in self.modules:
            load_module(module)
        if self.name not in registry:
            if self._is_importable():
                importlib.import_module(self.module)
            elif Path(self.file).is_file():
                self._run_script()

        if self.name not in registry:
            raise Failure(f"a worker cannot import {self.name}; declare it at the top level of a .py file")
        if self.op.identity.code != self.code_hash:
            raise Failure(f"the source of {self.name} has changed since this program started")

    @property
    def op(self) -> Op:
        return registry[self.name]

    def _is_importable(self) -> bool:
        if self.module == "__main__":
            return False
        return self.module in sys.modules or importlib.util.find_spec(self.module) is not None

    def _run_script(self) -> None:
        spec = importlib.util.spec_from_file_location(_SCRIPT_NAME, self.file)
        if spec is not None and spec.loader is not None:
            sys.argv = list(self.argv)
            script = importlib.util.module_from_spec(spec)
            sys.modules[_SCRIPT_NAME] = script
            with suppress(_ReachedTune):
                spec.loader.exec_module(script)
