"""The private switch of torch's CPU allocator, which the executor uses."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _junk_flag() -> ctypes.c_bool:
    try:  # The flag lies in libc10, which a search from torch's extension module reaches.
        return ctypes.c_bool.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    except ValueError:
        warnings.warn("this build of torch cannot poison `torch.empty`, so uses of it are not checked", stacklevel=1)
        return ctypes.c_bool()


@contextmanager
def junk_in_new_memory(is_on: bool) -> Iterator[None]:
    """Set whether torch fills each new CPU allocation with the repeated word 0x7FEDBEEF.

    That is a NaN as a float32, and huge as a float64 or an integer. Of 16-bit floats, every second one is a NaN.
    The allocator does it, so it covers every thread and compiled code too, and no tracer sees it.
    """
    flag = _junk_flag()
    was_on = flag.value
    flag.value = is_on
    try:
        yield
    finally:
        flag.value = was_on
