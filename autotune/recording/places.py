"""Finds the name under which another process can import an object, such as a kernel."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from tkernels.core.private.optional_triton import HAS_TRITON

if HAS_TRITON:
    from tkernels.core.private import compile_internals

# A script has the first name itself, and the second in the processes that it spawns.
_SCRIPT_MODULES = ("__main__", "__mp_main__")

# The code of the kernels that a search of every module has not found. A program may make such a kernel at each call.
_searched_in_vain: set[object] = set()


class Place(NamedTuple):
    module: str
    name: str  # It has dots if the object is an attribute of a global.
    is_script: bool  # Whether the module is the program itself, so that importing it might run the program.


def place_in(module: str, name: str) -> Place:
    """The place of a name in a loaded module. A script is named as it would be if it were imported."""
    if module not in _SCRIPT_MODULES:
        return Place(module, name, is_script=False)
    script = sys.modules[module]
    spec = getattr(script, "__spec__", None)
    return Place(spec.name if spec else Path(getattr(script, "__file__", module)).stem, name, is_script=True)


def place_of(value: Any) -> Place | None:
    """Where a kernel, a function or a class is, or None if no global name leads to it."""
    if HAS_TRITON and compile_internals.is_kernel(value):
        if "tkernels_place" not in vars(value):  # Hashing a kernel is slow, so this is cached on the kernel itself.
            value.tkernels_place = _place_of_kernel(value)
        place: Place | None = value.tkernels_place
        return place

    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    return place_in(module, name) if _look_up(module, name) is value else None


def _look_up(module: str, name: str) -> Any:
    with suppress(KeyError, AttributeError):
        return reduce(getattr, name.split("."), sys.modules[module])
    return None


def _place_of_kernel(kernel: Any) -> Place | None:
    function = compile_internals.jit_function_of(kernel).fn
    for module, name, candidate in _named_kernels(function):
        for depth, layer in enumerate(compile_internals.layers_of(candidate)):
            if layer is kernel:
                return place_in(module, name + ".fn" * depth)
    _searched_in_vain.add(function.__code__)
    return None


def _named_kernels(function: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield modules, names and their values. Those most likely to hold a kernel with this function come first."""
    own_module = function.__module__
    yield own_module, function.__qualname__, _look_up(own_module, function.__qualname__)

    # A factory's kernel, or an autotuner around a kernel, may be kept in any module.
    other_modules = [] if function.__code__ in _searched_in_vain else list(sys.modules)
    for module in (own_module, *other_modules):
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if compile_internals.is_kernel(value):
                yield module, name, value
