"""The built-in ops: a folder for each family of kernels, and a module for each op. `ops.NAME` is its declaration."""

from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry


def __getattr__(name: str) -> Op:
    if name in registry:
        return registry[name]
    raise AttributeError(f"module 'tkernels.ops' has no attribute {name!r}")
