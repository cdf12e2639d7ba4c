"""`tkernels run --execute`: a process that stays inside `execute`, and whose "cuda" is its CPU."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.executor.device import execute
from tkernels.testing.standin.device import RecordedLaunch
from tkernels.testing.standin.targets import answering, is_library

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced
    from tkernels.testing.private import driver_internals

_LOG = "launches.txt"


def _is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))


def _on_cpu(device: Any) -> Any:
    return "cpu" if _is_cuda(device) else device


class _CudaOnCpu(TorchFunctionMode):
    """Puts on the CPU what is asked for on a GPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = {name: _on_cpu(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        if func is torch.device and args and _is_cuda(args[0]) and is_library(sys._getframe(1)):
            return func("cpu")
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        return func(*args, **kwargs)


@contextmanager
def _cuda_on_cpu() -> Iterator[None]:
    """Tests skip unless there is a GPU, and launchers refuse tensors that are not on it."""
    set_default_device = torch.set_default_device
    is_cuda = property(lambda tensor: tensor.is_cpu and is_library(sys._getframe(1)))
    with (
        _CudaOnCpu(),
        replaced(torch.Tensor, "is_cuda", is_cuda),
        replaced(torch.cuda, "is_available", answering(lambda: False, True)),
        replaced(torch, "set_default_device", lambda device: set_default_device(_on_cpu(device))),
    ):
        yield


@contextmanager
def executing(folder: Path, target: str) -> Iterator[None]:
    """What each process of the command stays in until it ends."""
    with execute(target) as execution, driver_internals.interpreting_refused(), _cuda_on_cpu():
        run = execution.launch

        def launch(launch: RecordedLaunch) -> None:
            # At once, as workers run no exit handlers. A process may also outlive the command, and its folder.
            with suppress(FileNotFoundError), (folder / _LOG).open("a", encoding="utf-8") as log:
                print(launch.name, file=log)
            try:
                run(launch)
            finally:  # Nobody reads the launches' tensors, and they would fill the memory.
                execution.launches[-1:] = [replace(last, args=()) for last in execution.launches[-1:]]

        with replaced(execution, "launch", launch):
            yield


def executed_in(folder: Path) -> Counter[str]:
    """The launches of each kernel, in all the processes that wrote into `folder`."""
    log = folder / _LOG
    return Counter(log.read_text(encoding="utf-8").split() if log.exists() else ())
