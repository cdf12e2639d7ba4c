"""How public functions and classes are pickled, and how the pickles of earlier releases are opened.

A pickle names a function or a class by its module. Ours give their public package, such as `tkernels` or
`tkernels.pyg`, so their files are free to move. This module's own name is in pickles, so it must not move.
"""

import copyreg
import importlib
import inspect
import pickle
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry

# For each public package, the modules inside it by which releases up to 31740e3 pickled its names. The list is
# closed: a later move needs no entry.
_RELEASED_MODULES = {
    "tkernels": """
        bridge.declaring bridge.explain bridge.function bridge.override core.backends core.keys core.op core.space
        integration integration.compatible integration.explain integration.functional integration.override
        ops.concats.cat ops.concats.gather_cat ops.concats.stack
        ops.gathers.embedding ops.gathers.gather ops.gathers.index_select ops.gathers.take_along_dim
        ops.graphs ops.graphs.factorize ops.graphs.graph ops.graphs.reindex ops.graphs.samples ops.graphs.sampling
        ops.numbering.factorize ops.numbering.reindex ops.pooling.embedding_bag
        ops.reductions ops.reductions.embedding_bag ops.reductions.gather_cat
        ops.sampling.graph ops.sampling.sample_neighbors ops.sampling.samples
        ops.searches.bucketize ops.searches.searchsorted
    """,
    "tkernels.autotune": "recording recording.recorder searching searching.search tuner",
    "tkernels.language": "addressing definitions launching",
    "tkernels.onnx": "lowering operators",
    "tkernels.pyg": "bidirectional loaders sampler",
    "tkernels.shapes": "concats gathers graphs reductions sampling searches tensor_meta",
    "tkernels.testing": "comparing compiled executor memory simulator standin",
}
_PACKAGE_OF = {f"{package}.{name}": package for package, names in _RELEASED_MODULES.items() for name in names.split()}


def publish(package_name: str) -> None:
    """Make the names in a package's `__all__` pickle by that package. Call it at the end of its `__init__`."""
    package = sys.modules[package_name]
    for name in package.__all__:
        value = getattr(package, name)
        if isinstance(value, type) and "__annotations__" in vars(value):
            # Annotations that are strings are looked up in the class's module, which is about to change.
            value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        if isinstance(value, (FunctionType, type)):
            value.__module__ = package_name
    # A released module may still exist, and yet no longer define the names that it did.
    for name, owner in _PACKAGE_OF.items():
        if owner == package_name and name in sys.modules:
            _forward_missing_names(sys.modules[name])


def find_op(module: str, name: str) -> Any:
    """Unpickle a declared op. Its variable may have another name than the op."""
    if module.startswith("tkernels.ops."):  # Releases pickled some public functions as their ops.
        return vars(sys.modules["tkernels"]).get(name, registry[name])
    found = getattr(importlib.import_module(module), name, None)
    if isinstance(found, Op):
        return found
    if name not in registry:
        raise pickle.UnpicklingError(f"importing {module} does not declare the op {name}; declare it at the top level")
    return registry[name]


def _reduce_op(op: Op) -> tuple[Any, ...]:
    """An op is pickled by name, as a function is. So that name must lead back to this very op."""
    variable = getattr(sys.modules.get(op.__module__), op.name, None)
    if (variable if isinstance(variable, Op) else registry.get(op.name)) is not op:
        raise pickle.PicklingError(f"a later op has taken the name {op.name}; give each op its own name=")
    return find_op, (op.__module__, op.name)


def _public_value(package_name: str, name: str) -> Any:
    if name == "_imported":  # The released name of `find_op`.
        return find_op
    package = sys.modules[package_name]
    if name not in package.__all__:
        raise AttributeError(f"{package_name} has no public name {name!r}")
    return getattr(package, name)


def _forward_missing_names(module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", partial(_public_value, _PACKAGE_OF[module.__name__]))


class _MovedModules(MetaPathFinder, Loader):
    """Makes an empty stand-in for a released module. As the last finder, it sees only those that are gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _PACKAGE_OF else None

    def exec_module(self, module: ModuleType) -> None:
        _forward_missing_names(module)


copyreg.pickle(Op, _reduce_op)
sys.meta_path.append(_MovedModules())
