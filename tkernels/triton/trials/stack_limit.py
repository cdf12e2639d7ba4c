"""CUDA's stack limit. A launch raises it to the kernel's frame, for every thread that the GPU can hold, and for good.

One config that spills its registers can thus leave gigabytes reserved.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CU_LIMIT_STACK_SIZE = 0


def _driver() -> ctypes.CDLL | None:
    return ctypes.CDLL("libcuda.so.1") if torch.cuda.is_initialized() and not torch.version.hip else None


def _limit(driver: ctypes.CDLL) -> int | None:
    size = ctypes.c_size_t()
    has_failed = driver.cuCtxGetLimit(ctypes.byref(size), _CU_LIMIT_STACK_SIZE)
    return None if has_failed else size.value


@contextmanager
def stack_limit_kept() -> Iterator[None]:
    driver = _driver()
    before = driver and _limit(driver)
    try:
        yield
    finally:
        if driver and before and (_limit(driver) or 0) > before:
            driver.cuCtxSetLimit(_CU_LIMIT_STACK_SIZE, ctypes.c_size_t(before))
