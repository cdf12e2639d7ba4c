"""The GPUs that can be stood in for, and their answers to what libraries ask of Triton's driver and of `torch.cuda`."""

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
    from tkernels.testing import triton_internals


@dataclass(frozen=True)
class Target:
    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int
    processors: int = 1
    name: str = ""


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 163 * 1024, 108, "NVIDIA A100"),
    "sm_90": Target("cuda", 90, 32, 227 * 1024, 132, "NVIDIA H100"),
    "sm_100": Target("cuda", 100, 32, 227 * 1024, 148, "NVIDIA B200"),
    "gfx942": Target("hip", "gfx942", 64, 64 * 1024, 304, "AMD Instinct MI300X"),
    "gfx1100": Target("hip", "gfx1100", 32, 64 * 1024, 48, "AMD Radeon RX 7900 XTX"),
}
_REGISTERS = 2**16
# Less than any target has, so that tests which fill a GPU skip, and do not fill the host.
_MEMORY_BYTES = 4 * 2**30


class DescribingDriver:
    """The part of Triton's driver that describes the GPU. It is its own `utils`."""

    def __init__(self, target: str) -> None:
        self.target, self.utils = target, self

    def get_current_device(self) -> Any:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_target(self) -> Any:
        target = TARGETS[self.target]
        return triton_internals.target(target.backend, target.arch, target.warp_size)

    def get_device_properties(self, device: object) -> dict[str, int]:
        target = TARGETS[self.target]
        return {
            "max_shared_mem": target.shared_bytes,
            "multiprocessor_count": target.processors,
            "warpSize": target.warp_size,
            "max_num_regs": _REGISTERS,
        }


def _answers(target: Target) -> dict[str, object]:
    """What each function of `torch.cuda` returns."""
    # Libraries keep tuning results by this name, so it must differ from the real GPU's.
    name, capability = f"{target.name} (stand-in)", divmod(int(target.arch), 10)
    properties = SimpleNamespace(
        name=name,
        major=capability[0],
        minor=capability[1],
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
        "get_device_capability": capability,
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
    """torch and tkernels are told the truth, as they would go on to use the GPU that they heard of."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "tkernels")


def _counts_processors(frame: FrameType | None) -> bool:
    """Such a function first asks whether there is a GPU, and launches one program or fails if it hears of none."""
    return frame is not None and "multi_processor_count" in frame.f_code.co_names and is_library(frame)


class _CpuAsCuda(str):
    """A device that torch reads as "cpu", and whose `type` equals "cuda" too."""

    index = None  # type: ignore[assignment]
    __hash__ = str.__hash__

    @property
    def type(self) -> str:
        return self

    def __eq__(self, other: object) -> bool:
        return str(other) in ("cpu", "cuda")

    def __ne__(self, other: object) -> bool:
        return not self == other


def answering(real: Callable[..., object], answer: object) -> Callable[..., object]:
    """A function that gives libraries `answer`."""
    return lambda *args, **kwargs: answer if is_library(sys._getframe(1)) else real(*args, **kwargs)


@contextmanager
def cuda_answered_by(target: str) -> Iterator[None]:
    """Give a CUDA target's answers to the questions that libraries ask of `torch.cuda`. Tensors stay on the CPU."""
    real_is_available, real_select = torch.cuda.is_available, torch.cuda.device.__init__

    def is_available() -> bool:
        caller = sys._getframe(1)  # It may be a helper of the function that counts.
        return (is_library(caller) and any(map(_counts_processors, (caller, caller.f_back)))) or real_is_available()

    def device(tensor: torch.Tensor) -> object:
        real = super(torch.Tensor, tensor).device
        return _CpuAsCuda("cpu") if _counts_processors(sys._getframe(1)) and real.type == "cpu" else real

    def select(context: torch.cuda.device, device: object) -> None:
        real_select(context, -1 if is_library(sys._getframe(1)) else device)  # -1 selects nothing.

    with ExitStack() as stack:
        for name, answer in _answers(TARGETS[target]).items():
            stack.enter_context(replaced(torch.cuda, name, answering(getattr(torch.cuda, name), answer)))
        stack.enter_context(replaced(torch.cuda, "is_available", is_available))
        stack.enter_context(replaced(torch.cuda.device, "__init__", select))
        stack.enter_context(replaced(torch.Tensor, "device", property(device)))
        yield
