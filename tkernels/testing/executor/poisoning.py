"""Poisons the memory of `torch.empty` and its kin. The allocator does it, for every thread and for compiled code."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tkernels.testing.executor.ptx import build_library
from tkernels.testing.private import allocator_internals

CANNOT_POISON = "this build of torch cannot poison `torch.empty`, so uses of unwritten memory are not checked"


@cache
def _poisoner() -> ctypes.CDLL | None:
    allocator = allocator_internals.cpu_allocator()
    if allocator is None:
        return None
    library = build_library("poisoner", [allocator_internals.SOURCE])
    library.take_over.argtypes = [ctypes.c_void_p]
    library.take_over.restype = None
    library.set_poisoning.argtypes = [ctypes.c_bool]
    library.set_poisoning.restype = ctypes.c_bool
    library.take_over(allocator)
    return library


def can_poison() -> bool:
    return _poisoner() is not None


@contextmanager
def new_memory_poisoned(is_on: bool) -> Iterator[None]:
    """Set whether each new CPU allocation of torch holds the repeated 16 bits 0x7FFD.

    That is a NaN in every float of 16 bits or more, and huge as an integer.
    """
    poisoner = _poisoner()
    if poisoner is None:
        if is_on:
            warnings.warn(CANNOT_POISON, stacklevel=1)
        yield
        return
    was_on = poisoner.set_poisoning(is_on)
    try:
        yield
    finally:
        poisoner.set_poisoning(was_on)
