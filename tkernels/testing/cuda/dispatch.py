"""Runs the kernels that a library registers for CUDA with torch's dispatcher.

The dispatcher sees only CPU tensors. So each CUDA kernel gets a *switch* under the matching CPU key, which runs the
CUDA kernel if the arguments count as on the GPU, and otherwise the kernel that the switch has covered.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.library import Library

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda import tensors
from tkernels.testing.cuda.callers import works_for_tkernels
from tkernels.testing.private import cuda_internals

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced

_real_impl: Callable[..., None] = Library.impl
# The keys of the kernels that may launch. Those of others, such as Meta, need no GPU.
_LAUNCHING_KEYS = ("CPU", "Composite", "Autograd")


class _Switch:
    """The registration, under a CPU key, of one op's CUDA kernel."""

    def __init__(self, op: str, key: str, kernel: Callable[..., Any], *, with_keyset: bool) -> None:
        self.op = op
        self._key = key
        self._kernel = tensors.with_mode_on(kernel)
        self._with_keyset = with_keyset
        self._library: Library | None = None
        self._covered: Any = None

    def register(self) -> None:
        """Cover whichever kernel the op now has for the CPU."""
        self._unregister()
        try:
            self._covered = torch.library.get_kernel(self.op, self._key)
        except RuntimeError:
            self._covered = None
        self._library = cuda_internals.registered(self.op, self._key, self._run)

    def destroy(self) -> None:
        """torch calls this when it destroys the library that registered the CUDA kernel."""
        self._unregister()
        _switches.remove(self)

    def _unregister(self) -> None:
        if self._library is not None:
            cuda_internals.destroy(self._library)
            self._library = None

    @cuda_internals.skipped_by_dynamo
    def _run(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = list(tensors.tensors_among([*args, *kwargs.values()]))
        are_on_host = bool(inputs) and all(map(tensors.is_on_host, inputs))
        is_for_cpu = tensors.running.is_host_call or are_on_host
        if self._covered is None:
            if are_on_host:
                raise NotImplementedError(f"Could not run '{self.op}' with arguments from the '{self._key}' backend")
        elif is_for_cpu or works_for_tkernels(sys._getframe(1)):
            return cuda_internals.call_kernel(self._covered, self.op, keyset, args, kwargs)

        if kwargs.get("device") == torch.device("cpu"):
            kwargs["device"] = tensors.GPU
        return self._kernel(keyset, *args, **kwargs) if self._with_keyset else self._kernel(*args, **kwargs)


_switches: list[_Switch] = []


def _impl(library: Library, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
    key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
    is_kernel = callable(fn) and fn is not torch.library.fallthrough_kernel
    may_launch = is_kernel and key.startswith(_LAUNCHING_KEYS)
    _real_impl(library, op_name, tensors.with_mode_on(fn) if may_launch else fn, dispatch_key, **options)

    op = cuda_internals.qualified_name(library, op_name)
    # Where tkernels overrides an op for CUDA, it overrides it for the CPU too.
    if is_kernel and key.endswith("CUDA") and not works_for_tkernels(sys._getframe(1)):
        switch = _Switch(op, key.removesuffix("CUDA") + "CPU", fn, with_keyset=options.get("with_keyset", False))
        switch.register()
        _switches.append(switch)
        cuda_internals.destroy_with(library, switch)
    elif may_launch:
        # The op's kernel for the CPU may have changed, or may have covered the switch.
        for switch in _switches:
            if switch.op == op:
                switch.register()


@contextmanager
def cuda_kernels_dispatched() -> Iterator[None]:
    """Serve the kernels that are registered in the block, with `torch.library.Library` or anything built on it."""
    with replaced(Library, "impl", _impl):
        yield
