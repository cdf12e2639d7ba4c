"""The devices that kernels run on, and which of them a tensor gets.

A real GPU and Triton's interpreter are here. `tkernels.testing` has devices that stand in for a GPU.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tkernels.core.measuring.timers import GpuTimer, Timer
from tkernels.core.private import torch_internals
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.processes.forks import at_fork
from tkernels.shapes import TensorMeta

_NOTHING_TO_DO = nullcontext()


class DeviceAssertError(AssertionError):
    """A `tl.device_assert` failed on CPU tensors."""


class Device:
    """Somewhere that kernels run. `model` names the product, and `arch` the architecture, such as sm_90."""

    model: str
    arch: str
    is_gpu = False
    # False for a stand-in that only records launches, and leaves outputs unwritten.
    runs_kernels = True
    # The reason why the `auto` backend never takes the kernels on this device, or None if it may.
    not_for_auto: str | None = "the tensors are not on a GPU"
    # Whether a call may reuse the compiled kernels of an earlier call with the same signature.
    replays = False
    # The cache of `language.launch`. For each kernel and its options, it holds the function by which Triton
    # specialises arguments, and the compiled variant for each result of that function.
    compiled: dict[tuple[Any, ...], tuple[Any, Any]] = {}  # noqa: RUF012 (each GPU has its own; here it stays empty)
    # The cache of `language.launch_over`: the same variants, under a key that is cheaper to make.
    shortcuts: dict[tuple[Any, ...], Callable[..., None] | None]

    def calling(self, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[object]:
        """The context in which one op, given these tensors, allocates and launches."""
        raise NotImplementedError

    def empty(self, meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        """Allocate an output, or scratch memory. A checking device demands that an output be written in full."""
        # torch parses `size=` faster than a positional tuple, and each keyword costs it time.
        if len(meta.shape) < 4:
            return torch.empty(size=meta.shape, dtype=meta.dtype, device=where)
        return torch.empty(size=meta.shape, dtype=meta.dtype, device=where, memory_format=meta.memory_format)

    def reach(self, tensor: torch.Tensor) -> None:
        """Note a tensor that a launcher made itself and will pass by address. A checking device allows access to it."""

    def stream(self) -> int:
        """The handle of the stream that launches go to."""
        raise NotImplementedError

    def timer(self) -> Timer:
        raise RuntimeError(f"the {self.model} cannot be timed: its times say nothing about a GPU")


@dataclass(frozen=True)
class GpuRuntime:
    """The calls that need a GPU driver. The stand-in supplies its own, so the rest of `Gpu` runs anywhere."""

    current_gpu: Callable[[], int]
    selected: Callable[[int], AbstractContextManager[object]]
    current_stream: Callable[[int], int]
    timer: Callable[[int], Timer]


class Gpu(Device):
    is_gpu = True

    def __init__(self, index: int, model: str, arch: str, runtime: GpuRuntime) -> None:
        self.index, self.model, self.arch, self.runtime = index, model, arch, runtime
        self.compiled, self.shortcuts = {}, {}
        is_too_old = arch.startswith("sm_") and int(arch[3:]) < 80
        self.not_for_auto = "the kernels are untested before sm_80" if is_too_old else None
        # On ROCm, Triton also specialises on the size of a tensor's storage, which a call's signature lacks.
        self.replays = arch.startswith("sm_")

    def calling(self, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[object]:
        # Triton launches on the current GPU, not on the tensors'.
        return _NOTHING_TO_DO if self.runtime.current_gpu() == self.index else self.runtime.selected(self.index)

    def stream(self) -> int:
        return self.runtime.current_stream(self.index)

    def timer(self) -> Timer:
        return self.runtime.timer(self.index)


@cache
def real_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    runtime = GpuRuntime(
        torch_internals.current_gpu(), torch.cuda.device, torch_internals.current_raw_stream(), GpuTimer
    )
    return Gpu(index, properties.name, arch, runtime)


class Interpreter(Device):
    """Triton's interpreter, on CPU tensors. It takes the configs of sm_90."""

    model = "interpreter"
    arch = "sm_90"
    # The interpreter keeps its state in globals.
    lock = threading.RLock()

    @contextmanager
    def calling(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        with Interpreter.lock, triton_internals.interpreter_asserts(), triton_internals.interpreter_masks():
            yield


class _Placement:
    """Where kernels run in this process."""

    # What runs the kernels that are given CPU tensors: nothing, the interpreter, or a stand-in.
    on_cpu: Device | None = None
    # False without Triton, and under TRITON_INTERPRET=1.
    gpus_compile = False


placement = _Placement()
if HAS_TRITON:
    from tkernels.core.private import triton_internals

    placement.gpus_compile = not triton_internals.interprets()
    placement.on_cpu = None if placement.gpus_compile else Interpreter()
    at_fork(after_in_child=lambda: setattr(Interpreter, "lock", threading.RLock()))


def device_of(tensor: torch.Tensor) -> Device | None:
    """The device that would run a kernel on `tensor`, if there is one."""
    if tensor.is_cuda:
        return real_gpu(tensor.get_device()) if placement.gpus_compile else None
    return placement.on_cpu if tensor.is_cpu else None


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for the GPU."""
    with suppress(RuntimeError):  # There is no CUDA.
        return torch.cuda.is_current_stream_capturing()
    return False


def why_no_device(tensor: torch.Tensor, wants_kernels: bool = False) -> str:
    """The reason why no kernel can run on this tensor.

    The interpreter is slow, so it is suggested only to a caller that `wants_kernels` at any cost.
    """
    if not HAS_TRITON:
        return "Triton is not installed"
    if tensor.is_cuda:
        return "under TRITON_INTERPRET=1 the kernels take CPU tensors only"
    hint = "; set TRITON_INTERPRET=1 to interpret the kernels" if tensor.is_cpu and wants_kernels else ""
    return f"the tensors are on {tensor.device.type}, not on a GPU{hint}"


@contextmanager
def cpu_tensors_on(device: Device) -> Iterator[None]:
    """Let `device` run the kernels that are given CPU tensors, in the whole process."""
    previous, placement.on_cpu = placement.on_cpu, device
    try:
        yield
    finally:
        placement.on_cpu = previous
