"""A kernel's identity: a digest of its code and of every value that the code refers to.

It tells whether a tuned entry was made for the kernel that is here now. It is the same in every process, and comments,
line numbers and module names do not enter it.
"""

import ast
import dataclasses
import enum
import hashlib
import inspect
import numbers
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch

from tkernels.core.identity import sources
from tkernels.core.private.optional_triton import HAS_TRITON, tl

if HAS_TRITON:
    import triton

    from tkernels.core.private import triton_internals

# The walk does not enter the functions of these packages. It counts only their names.
_PLATFORM = sys.stdlib_module_names | {"torch", "triton", "numpy", "tkernels"}
# It does enter these parts of tkernels, which compute a kernel's arguments.
_BUILT_IN_LAUNCHERS = ("tkernels.ops.", "tkernels.language.addressing")


def _is_followed(module: str) -> bool:
    return module.partition(".")[0] not in _PLATFORM or module.startswith(_BUILT_IN_LAUNCHERS)


def _can_change(value: object) -> bool:
    is_instance = _is_followed(type(value).__module__) and not isinstance(value, type)
    return is_instance or isinstance(value, (dict, list, set))


class Identity(NamedTuple):
    """Three digests of what some functions reach."""

    # All the code, and all the values that it refers to.
    whole: str
    # Only the Triton functions, without the Python that launches them.
    kernels: str
    # Only the code, without the values, which may depend on the machine.
    code: str


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def identity_of(*roots: object) -> Identity:
    """`roots` are kernels, Python functions, and plain values that belong to them."""
    walk = _Walk()
    whole = walk.describe(roots, in_kernel=False)
    return Identity(digest(whole), digest(sorted(walk.kernels)), digest(sorted(walk.code)))


class _Walk:
    """Describes values as text. Triton finds what each function refers to, and this follows the references."""

    def __init__(self) -> None:
        self.kernels: set[str] = set()
        self.code: set[str] = set()
        # By `id`. The values are kept, so that no id is used twice.
        self._described: dict[tuple[int, bool], tuple[object, str]] = {}

    def describe(self, value: Any, in_kernel: bool) -> str:
        """Text that changes when the value's meaning does. It is empty for a value such as a tensor or a module.

        `in_kernel` says that Triton code refers to the value, and so holds it constant.
        """
        if value is None or isinstance(value, (numbers.Number, str, bytes, range, enum.Enum, torch.dtype)):
            return repr(value)
        place = (id(value), in_kernel)
        if place not in self._described:
            self._described[place] = value, "itself"  # What a cycle that leads back here will find.
            self._described[place] = value, self._describe_object(value, in_kernel)
        return self._described[place][1]

    def _describe_object(self, value: Any, in_kernel: bool) -> str:
        if HAS_TRITON and (described := self._describe_tritons(value, in_kernel)):
            return described
        if isinstance(value, FunctionType):
            return self._describe_python(value)
        if inspect.ismethod(value):
            return self.describe(value.__func__, in_kernel)
        if isinstance(value, partial):
            return self._all((value.func, value.args, *value.keywords.items()), in_kernel)
        if isinstance(value, tuple):
            return self._all(value, in_kernel)
        if isinstance(value, (dict, list, set, frozenset)):
            return self._describe_collection(value, in_kernel)
        if inspect.isbuiltin(value):
            return str(value.__qualname__)
        if isinstance(value, type):
            return self._describe_class(value)
        if dataclasses.is_dataclass(value) and (in_kernel or type(value).__hash__ is not None):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            return self._all([type(value), *fields], in_kernel)
        if callable(value) and hasattr(value, "cache_clear"):
            return self.describe(inspect.unwrap(value), in_kernel)
        if "declared_launcher" in getattr(value, "__dict__", ()):  # Another op. A built-in one is right in any release.
            return str(value.name) if value.is_built_in else self.describe(value.declared_launcher, in_kernel)
        return self.describe(type(value), in_kernel) if _is_followed(type(value).__module__) else ""

    def _describe_class(self, kind: type) -> str:
        own = (vars(base) for base in kind.__mro__ if _is_followed(base.__module__))
        members = {name: getattr(each, "__func__", each) for namespace in own for name, each in namespace.items()}
        # Without those that a decorator has generated, which differ between versions of Python.
        methods = {
            name: each
            for name, each in members.items()
            if isinstance(each, FunctionType) and each.__qualname__.endswith(f".{name}") and sources.tree_of(each)
        }
        return digest(kind.__qualname__, self._all(methods.items(), in_kernel=False))

    def _all(self, values: Iterable[Any], in_kernel: bool) -> str:
        return digest([self.describe(value, in_kernel) for value in values])

    def _describe_collection(self, collection: Any, in_kernel: bool) -> str:
        items = list(collection.items() if isinstance(collection, Mapping) else enumerate(collection))
        # Triton holds a kernel's values constant. Python code may keep a log or a cache in a list or a dict, so there
        # only the functions count.
        if not in_kernel and not isinstance(collection, frozenset):
            items = [(name, item) for name, item in items if isinstance(item, FunctionType) or hasattr(item, "fn")]
        if isinstance(collection, (set, frozenset)):
            return digest(sorted(self.describe(item, in_kernel) for _, item in items))
        return self._all(items, in_kernel)

    def _describe_tritons(self, value: Any, in_kernel: bool) -> str | None:
        if isinstance(value, tl.constexpr):
            return self.describe(value.value, in_kernel=True)
        if isinstance(value, tl.dtype):
            return str(value)
        if (members := triton_internals.aggregate_members(value)) is not None:
            return self._all(members, in_kernel=True)
        if isinstance(value, triton.runtime.Heuristics):
            return self._all((value.fn, *value.values.items()), in_kernel=False)
        if isinstance(value, triton.runtime.Autotuner):
            return self.describe(value.fn, in_kernel)
        source = triton_internals.jit_source(value)
        function: Any = value.fn if source is not None else triton_internals.python_function(value)
        if function is None:
            return None
        if function.__module__.startswith("triton."):  # An entry records the version of Triton separately.
            return str(function.__qualname__)
        tree = sources.tree_of(function) if source is None else sources.tree_of_source(source)
        self.kernels.add(described := self._describe_function(function, tree, in_kernel=True))
        return described

    def _describe_python(self, function: FunctionType) -> str:
        module = function.__globals__.get("__name__", "")
        if _is_followed(module):
            return self._describe_function(function, sources.tree_of(function), in_kernel=False)
        if function.__module__ != module and hasattr(function, "__wrapped__"):  # Such as `torch.no_grad()` makes.
            return self.describe(function.__wrapped__, in_kernel=False)
        return function.__qualname__

    def _describe_function(self, function: FunctionType, tree: ast.AST | None, in_kernel: bool) -> str:
        code = function.__code__
        text = code.co_code.hex() if tree is None else ast.unparse(tree)
        self.code.add(text)
        scope = {name: function.__globals__.get(name) for name in sources.global_names(code)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                scope[name] = cell.cell_contents
        if not in_kernel:
            # A value that the program changes would differ between runs. So take the statement that first sets it.
            reassigned = sources.reassigned_names(function)
            changeable = [name for name, value in scope.items() if name in reassigned or _can_change(value)]
            text += str([sources.assigned_text(function, name) for name in changeable if name not in code.co_freevars])
            scope = {name: value for name, value in scope.items() if name not in reassigned}
        if tree is not None and HAS_TRITON:
            referenced = triton_internals.referenced_values(tree, scope)
        else:
            referenced = [*scope.values(), *code.co_consts]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return digest(text, self._all((*referenced, *defaults), in_kernel))
