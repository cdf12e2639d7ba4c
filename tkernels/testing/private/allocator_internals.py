"""torch's CPU allocator, a C++ object that allocator.c takes over so that the executor can poison new memory."""

import ctypes
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("allocator.c")

_GET_CURRENT = "_ZN3c1015GetCPUAllocatorEv"
_GET_DEFAULT = "_ZN3c1022GetDefaultCPUAllocatorEv"
# The one virtual method that is exported. It lies between the two that are replaced, so its place confirms theirs.
_IS_SIMPLE_DATA_PTR = "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE"
_ITS_PLACE = 3


def cpu_allocator() -> int | None:
    """The address of the allocator, or None if it is not the one that allocator.c was written for."""
    library = ctypes.CDLL(torch._C.__file__)  # A search from torch's extension module reaches libc10.
    try:
        get_current, get_default, method = (library[name] for name in (_GET_CURRENT, _GET_DEFAULT, _IS_SIMPLE_DATA_PTR))
    except AttributeError:
        return None
    get_current.restype = get_default.restype = ctypes.c_void_p
    allocator: int = get_default()
    methods = ctypes.POINTER(ctypes.c_void_p).from_address(allocator)
    is_known = get_current() == allocator and methods[_ITS_PLACE] == ctypes.cast(method, ctypes.c_void_p).value
    return allocator if is_known else None
