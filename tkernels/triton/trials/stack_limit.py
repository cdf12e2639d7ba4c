"""Restores CUDA's stack limit after trials.

A launch raises the limit to its kernel's stack frame, and CUDA never lowers it. That much memory is reserved for every
thread that the GPU can hold, so one trial of a config that spills its registers can leave gigabytes reserved.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CU_LIMIT_STACK_SIZE = 0


@contextmanager
def stack_limit_kept() -> Iterator[None]:
    """If the block raises the limit, lower it again afterwards."""
    driver = _driver()
    before = None if driver is None else _read_limit(driver)
    try:
        yield
    finally:
        if driver is not None and before:
            after = _read_limit(driver)
            if after is not None and after > before:
                driver.cuCtxSetLimit(_CU_LIMIT_STACK_SIZE, ctypes.c_size_t(before))


def _driver() -> ctypes.CDLL | None:
    if not torch.cuda.is_initialized() or torch.version.hip:
        return None
    return ctypes.CDLL("libcuda.so.1")


def _read_limit(driver: ctypes.CDLL) -> int | None:
    size = ctypes.c_size_t()
    error_code = driver.cuCtxGetLimit(ctypes.byref(size), _CU_LIMIT_STACK_SIZE)
    return None if error_code else size.value
