"""Pretends that the CPU is a GPU. Tests skip without one, and launchers refuse tensors that are not on one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NoReturn

import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda import streams
from tkernels.testing.cuda.autocast import autocast_served
from tkernels.testing.cuda.callers import for_libraries, is_library, returning
from tkernels.testing.cuda.dispatch import cuda_kernels_dispatched
from tkernels.testing.cuda.generators import generators_served
from tkernels.testing.cuda.poison_in_torch import keep_poison
from tkernels.testing.cuda.tensors import GPU, is_cuda, tensors_on_gpu
from tkernels.testing.cuda.watching import calls_watched
from tkernels.testing.private import cuda_internals
from tkernels.testing.standin.targets import DescribingDriver

if HAS_TRITON:
    import triton.testing

    from tkernels.core.private.triton_internals import replaced
    from tkernels.testing.private import compiler_internals

# What a build of torch without CUDA reports. It is recent enough for every target.
_CUDA_VERSION = "12.8"


@contextmanager
def cuda_on_cpu(
    left_out: Callable[[str], None], refuse: Callable[[str], NoReturn], ran_first_config: Callable[[str, int], None]
) -> Iterator[None]:
    """Make the process seem to have a GPU. Use it inside `execute`, which answers the questions about that GPU.

    Args:
        left_out: Is told of what goes on, but not as it would on a GPU.
        refuse: Is told of what cannot go on, and raises.
        ran_first_config: Is told the name and the number of configs of an autotuned kernel that Inductor launches.
    """

    def refuse_graph(*args: Any, **kwargs: Any) -> NoReturn:
        refuse("CUDA graphs cannot be captured without a GPU")

    with ExitStack() as stack:
        for owner, functions in _functions_for_libraries().items():
            for name, made_up in functions.items():
                stack.enter_context(replaced(owner, name, for_libraries(getattr(owner, name), made_up)))

        for owner, name, value in (
            # torch and tkernels must not use a real GPU either.
            (torch.cuda, "is_available", for_libraries(returning(False), returning(True))),
            (torch.cuda, "Stream", streams.Stream),
            (torch.cuda, "Event", streams.Event),
            (torch.cuda.CUDAGraph, "__new__", refuse_graph),
            (triton.testing, "do_bench", streams.time_once),
            *((torch.cuda.nvtx, name, returning(0)) for name in ("mark", "range_push", "range_pop")),
        ):
            stack.enter_context(replaced(owner, name, value))

        stack.enter_context(_cuda_version_reported())
        stack.enter_context(cuda_internals.switching_ignored())
        stack.enter_context(generators_served())
        stack.enter_context(autocast_served())
        stack.enter_context(cuda_kernels_dispatched())
        stack.enter_context(compiler_internals.compiler_adapted(ran_first_config))
        stack.enter_context(tensors_on_gpu(left_out))
        stack.enter_context(calls_watched(keep_poison))
        yield


def _functions_for_libraries() -> dict[object, dict[str, Callable[..., Any]]]:
    """What takes the place of each function, by its owner."""
    real_default_device = torch.get_default_device
    return {
        torch: {
            "get_default_device": lambda: GPU if is_cuda(cuda_internals.default_device()) else real_default_device()
        },
        torch.cuda: {
            "is_initialized": returning(True),
            "set_stream": streams.set_stream,
            "stream": streams.stream_context,
        },
        torch.backends.cuda: {"is_built": returning(True)},
        torch.accelerator: {
            "is_available": returning(True),
            "current_accelerator": returning(torch.device("cuda")),
            "current_device_index": returning(0),
            "current_stream": streams.current_stream,
            "device_count": returning(1),
            "empty_cache": returning(None),
            "set_device_index": returning(None),
            "set_stream": streams.set_stream,
            "synchronize": streams.synchronize,
        },
        DescribingDriver: {"get_active_torch_device": returning(GPU)},
    }


@contextmanager
def _cuda_version_reported() -> Iterator[None]:
    class Version(ModuleType):
        @property
        def cuda(self) -> str | None:
            version: str | None = vars(self)["cuda"]
            is_cpu_build = version is None and torch.version.hip is None
            return _CUDA_VERSION if is_cpu_build and is_library(sys._getframe(1)) else version

        @cuda.setter
        def cuda(self, version: str | None) -> None:
            vars(self)["cuda"] = version

    torch.version.__class__ = Version
    try:
        yield
    finally:
        torch.version.__class__ = ModuleType
