"""Refuses a launch that is given a tensor on the host, as Triton's launcher does on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tkernels.core.context import current_context
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda import tensors

if HAS_TRITON:
    from tkernels.testing.private import launch_internals


@contextmanager
def host_pointers_refused(is_for_gpu: Callable[[], bool]) -> Iterator[None]:
    """`is_for_gpu` says whether the program means to use a GPU. One that was written for the executor need not."""

    def check(kernel: str, arguments: dict[str, Any]) -> None:
        # An op that is called with host tensors would run its reference on a GPU's machine.
        tensors_of_op: Sequence[Any] = getattr(current_context().device, "tensors", ())
        if not is_for_gpu() or any(map(tensors.is_on_host, tensors_of_op)):
            return

        given = [(name, tensor) for name in arguments for tensor in tensors.tensors_among([arguments[name]])]
        on_host = [name for name, tensor in given if tensors.is_out_of_reach(tensor)]
        if 0 < len(on_host) < len(given):
            raise ValueError(f"{kernel}: pointer argument {on_host[0]} cannot be accessed from Triton (cpu tensor?)")

    with launch_internals.launches_checked(check):
        yield
