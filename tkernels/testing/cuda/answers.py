"""What `torch.cuda` tells a library about the GPU. A launcher often asks, to size its grid for example."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda import streams
from tkernels.testing.cuda.callers import for_libraries, is_library, returning
from tkernels.testing.standin.targets import REGISTERS, TARGETS, DescribingDriver, Target

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced
    from tkernels.testing.private import driver_internals

# This is less than any target has. Tests that need much GPU memory then skip, and do not exhaust the host's.
_MEMORY_BYTES = 4 * 2**30
_DO_NOTHING = (
    "empty_cache",
    "init",
    "ipc_collect",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "set_sync_debug_mode",
)
_COUNT_BYTES = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")


def _functions(target: Target, name: str | None) -> dict[str, Callable[..., Any]]:
    """What takes the place of each function of `torch.cuda`."""
    # Libraries keep tuning results by this name, so it must differ from the real GPU's wherever anything is timed.
    name = name or f"{target.name} (stand-in)"
    major, minor = target.capability
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        gcnArchName=target.arch if target.backend == "hip" else name,
        is_integrated=0,
        is_multi_gpu_board=0,
        multi_processor_count=target.processors,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=REGISTERS,
        warp_size=target.warp_size,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes + 1024,
        L2_cache_size=target.l2_mib * 2**20,
        total_memory=_MEMORY_BYTES,
    )
    answers: dict[str, object] = {
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "memory_stats": defaultdict(int),
        "device_count": 1,
        "current_device": 0,
        "default_stream": streams.DEFAULT_STREAM,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        **dict.fromkeys(_COUNT_BYTES, 0),
        **dict.fromkeys(_DO_NOTHING),
    }
    functions = {function: returning(answer) for function, answer in answers.items()}
    return {**functions, "current_stream": streams.current_stream, "synchronize": streams.synchronize}


@contextmanager
def cuda_answered_by(target: str, *, counts_processors: bool = True, name: str | None = None) -> Iterator[None]:
    """Answer the questions that libraries ask of `torch.cuda` as the target would. Tensors stay on the CPU.

    `counts_processors` lets a launcher find the number of processors. It makes each `tensor.device` slower.
    `name` is that of a real GPU model to pass for.
    """
    real_select = torch.cuda.device.__init__

    def select(context: torch.cuda.device, device: object) -> None:
        # `torch.cuda.device(-1)` selects nothing.
        real_select(context, -1 if is_library(sys._getframe(1)) else device)

    with ExitStack() as stack:
        for function, made_up in _functions(TARGETS[target], name).items():
            stack.enter_context(replaced(torch.cuda, function, for_libraries(getattr(torch.cuda, function), made_up)))
        stack.enter_context(replaced(torch.cuda.device, "__init__", select))
        if counts_processors:
            stack.enter_context(_gpu_for_counting_processors())
        yield


@contextmanager
def gpu_described(target: str) -> Iterator[None]:
    """Answer the questions that libraries ask of both `torch.cuda` and Triton's driver. No kernel can be launched."""
    with cuda_answered_by(target), driver_internals.active_driver(DescribingDriver(target)):
        yield


def _counts_processors(frame: FrameType | None) -> bool:
    """Whether a frame is that of a library's function that reads `multi_processor_count`.

    Such a function first asks whether there is a GPU. If it is told no, it fails or launches a single program.
    So it alone is told that there is a GPU, and that its tensors are on it.
    """
    return frame is not None and "multi_processor_count" in frame.f_code.co_names and is_library(frame)


class _CpuAsCuda(str):
    """A device that torch reads as "cpu", but whose `type` also compares equal to "cuda"."""

    index = None  # type: ignore[assignment]
    __hash__ = str.__hash__

    @property
    def type(self) -> str:
        return self

    def __eq__(self, other: object) -> bool:
        return str(other) in ("cpu", "cuda")

    def __ne__(self, other: object) -> bool:
        return not self == other


@contextmanager
def _gpu_for_counting_processors() -> Iterator[None]:
    real_is_available = torch.cuda.is_available

    def is_available() -> bool:
        # The function that counts the processors may ask directly, or through a helper.
        caller = sys._getframe(1)
        if is_library(caller) and (_counts_processors(caller) or _counts_processors(caller.f_back)):
            return True
        return real_is_available()

    def device(tensor: torch.Tensor) -> object:
        real = super(torch.Tensor, tensor).device
        if _counts_processors(sys._getframe(1)) and real.type == "cpu":
            return _CpuAsCuda("cpu")
        return real

    with replaced(torch.cuda, "is_available", is_available), replaced(torch.Tensor, "device", property(device)):
        yield
