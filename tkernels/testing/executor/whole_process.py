"""The part of `tkernels run --execute` that runs inside each process of the command.

The process stays inside `execute()` until it ends, so its Triton kernels run on the CPU. The program was written for a
GPU, so torch is also made to report one, and to put on the CPU whatever is asked for on "cuda".
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.processes.ledger import Ledger, read_ledgers
from tkernels.testing.executor.device import execute
from tkernels.testing.standin.device import RecordedLaunch
from tkernels.testing.standin.targets import answering, is_library

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced
    from tkernels.testing.private import driver_internals


@contextmanager
def executing(folder: Path, target: str) -> Iterator[None]:
    """Execute this process's kernels on the CPU, and count their launches into `folder`."""
    ledger = Ledger(folder)
    with execute(target) as execution, driver_internals.interpreting_refused(), _cuda_on_cpu():
        execute_launch = execution.launch

        def count_and_launch(launch: RecordedLaunch) -> None:
            ledger.add(launch.name, 1)
            try:
                execute_launch(launch)
            finally:
                # The execution remembers every launch. Nobody reads their tensors, which would fill the memory.
                if execution.launches:
                    execution.launches[-1] = replace(execution.launches[-1], args=())

        with replaced(execution, "launch", count_and_launch):
            yield


def executed_in(folder: Path) -> Counter[str]:
    """Count the launches of each kernel, over all the processes that wrote into `folder`."""
    launches: Counter[str] = Counter()
    for name, (count,) in read_ledgers(folder):
        launches[name] += count
    return launches


@contextmanager
def _cuda_on_cpu() -> Iterator[None]:
    """Pretend that the CPU is a GPU. Tests skip without one, and launchers refuse tensors that are not on one."""
    set_default_device = torch.set_default_device
    is_cuda = property(lambda tensor: tensor.is_cpu and is_library(sys._getframe(1)))
    with (
        _CudaOnCpu(),
        replaced(torch.Tensor, "is_cuda", is_cuda),
        replaced(torch.cuda, "is_available", answering(lambda: False, True)),
        replaced(torch, "set_default_device", lambda device: set_default_device(_on_cpu(device))),
    ):
        yield


class _CudaOnCpu(TorchFunctionMode):
    """Rewrites each request for a CUDA device into one for the CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])

        if func is torch.device and args and _is_cuda(args[0]) and is_library(sys._getframe(1)):
            return func("cpu")
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        return func(*args, **kwargs)


def _is_cuda(device: object) -> bool:
    if type(device) is int:  # torch takes a bare number for a GPU's index.
        return True
    return isinstance(device, (str, torch.device)) and str(device).startswith("cuda")


def _on_cpu(device: Any) -> Any:
    return "cpu" if _is_cuda(device) else device
