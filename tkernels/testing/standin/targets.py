"""The GPUs that the test tools can stand in for, and the answers to questions about them.

A kernel's launcher often asks about the GPU, to size its grid for example. It asks either Triton's driver, for which
`DescribingDriver` answers, or `torch.cuda`, for which `cuda_answered_by` answers.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from tkernels.core.private.optional_triton import HAS_TRITON

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced
    from tkernels.testing.private import driver_internals


@dataclass(frozen=True)
class Target:
    """A GPU architecture, with the figures of one model of it. `shared_bytes` is the most that a program can use."""

    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int
    processors: int = 1
    name: str = ""


TARGETS = {
    "sm_80": Target("cuda", 80, warp_size=32, shared_bytes=163 * 1024, processors=108, name="NVIDIA A100"),
    "sm_90": Target("cuda", 90, warp_size=32, shared_bytes=227 * 1024, processors=132, name="NVIDIA H100"),
    "sm_100": Target("cuda", 100, warp_size=32, shared_bytes=227 * 1024, processors=148, name="NVIDIA B200"),
    "gfx942": Target("hip", "gfx942", warp_size=64, shared_bytes=64 * 1024, processors=304, name="AMD Instinct MI300X"),
    "gfx1100": Target(
        "hip", "gfx1100", warp_size=32, shared_bytes=64 * 1024, processors=48, name="AMD Radeon RX 7900 XTX"
    ),
}
_REGISTERS = 2**16
# This is less than any target has. Tests that need much GPU memory then skip, and do not exhaust the host's.
_MEMORY_BYTES = 4 * 2**30


class DescribingDriver:
    """The part of Triton's driver that describes the GPU."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.utils = self  # Triton calls some of these methods as `driver.utils.method`.

    def get_current_device(self) -> Any:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_target(self) -> Any:
        target = TARGETS[self.target]
        return driver_internals.gpu_target(target.backend, target.arch, target.warp_size)

    def get_device_properties(self, device: object) -> dict[str, int]:
        target = TARGETS[self.target]
        return {
            "max_shared_mem": target.shared_bytes,
            "multiprocessor_count": target.processors,
            "warpSize": target.warp_size,
            "max_num_regs": _REGISTERS,
        }


# Answering for `torch.cuda`


def _answers(target: Target) -> dict[str, object]:
    """What each function of `torch.cuda` returns."""
    # Libraries keep tuning results by this name, so it must differ from the real GPU's.
    name = f"{target.name} (stand-in)"
    major, minor = divmod(int(target.arch), 10)
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        multi_processor_count=target.processors,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=_REGISTERS,
        warp_size=target.warp_size,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes + 1024,
        total_memory=_MEMORY_BYTES,
    )
    return {
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "set_device": None,
        "synchronize": None,
    }


def is_library(frame: FrameType) -> bool:
    """Whether a frame belongs to a *library*, which here means any code outside torch and tkernels.

    Only libraries get made-up answers. torch and tkernels would go on to use the GPU that they were told of.
    """
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "tkernels")


def answering(real: Callable[..., object], answer: object) -> Callable[..., object]:
    """A function that returns `answer` to a library, and calls `real` for any other caller."""

    def function(*args: Any, **kwargs: Any) -> object:
        if is_library(sys._getframe(1)):
            return answer
        return real(*args, **kwargs)

    return function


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
def cuda_answered_by(target: str) -> Iterator[None]:
    """Answer the questions that libraries ask of `torch.cuda` as a CUDA target would. Tensors stay on the CPU."""
    real_is_available = torch.cuda.is_available
    real_select = torch.cuda.device.__init__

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

    def select(context: torch.cuda.device, device: object) -> None:
        # `torch.cuda.device(-1)` selects nothing.
        real_select(context, -1 if is_library(sys._getframe(1)) else device)

    with ExitStack() as stack:
        for name, answer in _answers(TARGETS[target]).items():
            stack.enter_context(replaced(torch.cuda, name, answering(getattr(torch.cuda, name), answer)))
        stack.enter_context(replaced(torch.cuda, "is_available", is_available))
        stack.enter_context(replaced(torch.cuda.device, "__init__", select))
        stack.enter_context(replaced(torch.Tensor, "device", property(device)))
        yield
