"""Gets a launcher past a guard such as `assert x.is_cuda`, which a check's CPU tensors would otherwise fail."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

import torch

from tkernels.testing.check import blame

Result = TypeVar("Result")


def past_cuda_guards(work: Callable[[], Result]) -> Result:
    """Do `work`. If the op raises, do it again while its tensors claim to be on a GPU. Any other error comes again."""
    try:
        return work()
    except Exception as error:
        if torch.cuda.is_available() or blame.is_finding(error) or blame.gives_no_verdict(error):
            raise
    with _tensors_claim_cuda():
        return work()


class _ClaimedDevice(str):
    """A device that torch reads as "cpu", but whose `type` is "cuda"."""

    type = "cuda"
    index = 0  # type: ignore[assignment]


@contextmanager
def _tensors_claim_cuda() -> Iterator[None]:
    from tkernels.core.private.triton_internals import replaced

    def is_told(tensor: torch.Tensor, caller: FrameType) -> bool:
        # These packages would go on to use the GPU that they were told of.
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        return tensor.is_cpu and package not in ("torch", "triton", "tkernels")

    def is_cuda(tensor: torch.Tensor) -> bool:
        return is_told(tensor, sys._getframe(1))

    def device(tensor: torch.Tensor) -> object:
        return _ClaimedDevice("cpu") if is_told(tensor, sys._getframe(1)) else super(torch.Tensor, tensor).device

    with replaced(torch.Tensor, "is_cuda", property(is_cuda)), replaced(torch.Tensor, "device", property(device)):
        yield
