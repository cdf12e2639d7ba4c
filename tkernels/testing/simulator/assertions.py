"""The simulator's checks of what a kernel takes to be true: its asserts, its hints, and that int32 does not wrap."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl

from tkernels.core.private.triton_internals import replaced
from tkernels.testing.memory import KernelAssertError
from tkernels.testing.private.interpreter_internals import StaticAssertError, builder
from tkernels.testing.simulator.scheduling import Scheduler

_MAY_OVERFLOW = (np.add, np.subtract, np.multiply, np.left_shift)


@dataclass
class AssertionChecks:
    """The checks for one launch."""

    scheduler: Scheduler
    allow_overflow: bool

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Put the checks in place of the interpreter's own functions."""
        with (
            replaced(tl, "static_assert", self._static_assert),
            replaced(tl.core, "static_assert", self._static_assert),
            replaced(tl, "multiple_of", self._multiple_of),
            replaced(builder, "create_assert", self._device_assert),
            replaced(builder, "create_assume", self._assume),
            replaced(builder, "binary_op", partial(self._binary_op, builder.binary_op)),
        ):
            yield

    def _static_assert(self, condition: Any, msg: Any = "") -> None:
        if condition:
            return
        # The compiler refuses such a kernel before it runs, and an autotuner then takes its next config.
        # The simulator can imitate that only while the kernel has written nothing.
        launch = self.scheduler.launch
        if any(lanes and kind != "load" for kind, lanes in launch.accesses.items()):
            raise NotImplementedError(f"cannot be checked here: {launch.name} stores before a false static_assert")
        raise StaticAssertError(None, None, f"static assert in {launch.name}: {msg}")

    def _device_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise self.scheduler.fault(f"device assert: {message}", KernelAssertError)

    def _assume(self, condition: Any) -> None:
        if not condition.data.all():
            raise self.scheduler.fault("tl.assume claims something false")

    def _multiple_of(self, value: Any, claims: Any) -> Any:
        """Along each dimension, every run of consecutive values must start at a multiple of that dimension's claim."""
        if not isinstance(value, tl.tensor):
            return value
        if not isinstance(claims, (list, tuple)):
            claims = [claims]

        data = np.atleast_1d(value.handle.data).astype(np.int64)
        # Consecutive pointers are one element apart.
        step = max(value.dtype.element_ty.primitive_bitwidth // 8, 1) if value.dtype.is_ptr() else 1
        for axis, claim in enumerate(claims):
            multiple = int(getattr(claim, "value", claim))
            first = np.take(data, [0], axis=axis)
            starts_run = np.diff(data, axis=axis, prepend=first) != step
            if (data[starts_run] % multiple).any():
                raise self.scheduler.fault(f"tl.multiple_of claims a multiple of {multiple}, but the value is not one")
        return value

    def _binary_op(self, perform: Callable[..., Any], left: Any, right: Any, operation: Any) -> Any:
        self.scheduler.count_step()
        result = perform(left, right, operation)
        if result.data.dtype == np.int32 and operation in _MAY_OVERFLOW and not self.allow_overflow:
            exact = operation(left.data.astype(np.int64), right.data)
            if (exact != result.data).any():
                raise self.scheduler.fault(f"int32 overflow in {operation.__name__}")
        return result
