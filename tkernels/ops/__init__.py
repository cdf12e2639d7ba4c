"""The built-in ops. Each folder holds a family of ops that share kernels, and each op has a module of its own.

`ops.NAME` is the declared `Op` of that name, for example `ops.index_select`.
"""

from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry


def __getattr__(name: str) -> Op:
    if name in registry:
        return registry[name]
    raise AttributeError(f"module 'tkernels.ops' has no attribute {name!r}")
