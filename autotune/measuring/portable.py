"""An op and its arguments, in forms that can be sent to a worker."""

import importlib.util
import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tkernels.autotune.measuring.workers import Failure
from tkernels.bridge.op import Op
from tkernels.bridge.registry import load_module, registry
from tkernels.core.arguments import map_tensors

_SCRIPT_NAME = "__tkernels_script__"


class _ReachedTune(BaseException):
    pass


def stop_if_in_worker() -> None:
    """A worker runs the script that declares an op only as far as the script's own call of the tuner."""
    if _SCRIPT_NAME in sys.modules:
        raise _ReachedTune


@dataclass(frozen=True)
class OpSource:
    """Where a worker finds an op."""

    name: str
    code_hash: str
    module: str
    file: str
    modules: tuple[str, ...]
    argv: tuple[str, ...]

    @classmethod
    def of(cls, op: Op, modules: Sequence[str]) -> "OpSource":
        launcher = inspect.unwrap(op.launcher)
        file = launcher.__code__.co_filename
        return cls(op.name, op.identity.code, launcher.__module__, file, tuple(modules), tuple(sys.argv))

    def load(self) -> None:
        for module in self.modules:
            load_module(module)
        if self.name not in registry:
            if self.module != "__main__" and (self.module in sys.modules or importlib.util.find_spec(self.module)):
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

    def _run_script(self) -> None:
        spec = importlib.util.spec_from_file_location(_SCRIPT_NAME, self.file)
        if spec is not None and spec.loader is not None:
            sys.argv = list(self.argv)
            script = sys.modules[_SCRIPT_NAME] = importlib.util.module_from_spec(spec)
            with suppress(_ReachedTune):
                spec.loader.exec_module(script)


@dataclass(frozen=True)
class _Outline:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage_bytes: int


def outline(args: Sequence[Any]) -> tuple[Any, ...]:
    """All that decides how a kernel is compiled for these arguments, and none of their data."""

    def of(tensor: torch.Tensor) -> _Outline:
        stored = tensor.untyped_storage().nbytes()
        return _Outline(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, stored)

    return map_tensors(of, args)


def blank(outlined: Any) -> Any:
    """Arguments for an outline, on the CPU. Their memory is never touched, so any size is free."""
    if isinstance(outlined, _Outline):
        memory = torch.empty(outlined.storage_bytes // outlined.dtype.itemsize, dtype=outlined.dtype)
        return memory.as_strided(outlined.shape, outlined.strides, outlined.offset)
    return type(outlined)(map(blank, outlined)) if type(outlined) in (list, tuple) else outlined
