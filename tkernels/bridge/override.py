"""Plain torch calls sent to the kernels, by overriding aten's ops at the dispatcher.

The override sits at a device's own dispatch key, below autograd, autocast and vmap, so those keep working unchanged.
"""

import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tkernels.bridge.registry import built_in_ops
from tkernels.core.arguments import tensors_in
from tkernels.core.context import check_backend, context_with, current_backend, current_context
from tkernels.core.devices import placement
from tkernels.core.dispatch import serve_or_pass_to_torch
from tkernels.core.private import torch_internals
from tkernels.core.processes.forks import at_fork

_MOST_KEPT_ALIVE = 1024


@dataclass(eq=False)
class OverrideSummary:
    """What became of the plain torch calls, from all threads, during an `enabled()` block.

    `served` counts by op those that ran on the kernels, and `passed_on` by `(op, reason)` those that ran on torch's.
    """

    served: Counter[str] = field(default_factory=Counter)
    passed_on: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = [f"tkernels served {self.served.total()} calls and passed {self.passed_on.total()} on to torch"]
        lines += [f"{calls:>9}  {op} served" for op, calls in self.served.most_common()]
        lines += [f"{calls:>9}  {op} passed on: {reason}" for (op, reason), calls in self.passed_on.most_common()]
        if len(lines) == 1:
            lines.append("No call reached it: it takes calls on GPU tensors only, and leaves those on a CPU alone.")
        return "\n".join(lines)


class _Switch:
    """Whether aten's ops are overridden, and for whom. Change it only under `lock`.

    The process has one of these, as it has one dispatcher.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # The summary of each open `enabled()` block, and None for `enable()`. While it holds any, calls are served.
        self.holders: tuple[OverrideSummary | None, ...] = ()
        self.observing_blocks = 0
        self._libraries: dict[str, torch.library.Library] = {}
        # Another thread may be inside a kernel, waiting for the GIL, when the dispatcher lets go of it.
        self._kept_alive: deque[object] = deque(maxlen=_MOST_KEPT_ALIVE)

    def hold(self, holder: OverrideSummary | None) -> None:
        check_backend(current_backend())
        with self.lock:
            self.holders = (*[other for other in self.holders if other is not holder], holder)
            self.apply()

    def release(self, *holders: OverrideSummary | None) -> None:
        with self.lock:
            self.holders = tuple(other for other in self.holders if other not in holders)
            self.apply()

    def apply(self) -> None:
        """Register or remove the overrides, so that they match what the holders and the observers need."""
        accelerator = torch_internals.accelerator_dispatch_key()
        wanted = set()
        if self.observing_blocks:
            wanted |= {"CPU", accelerator or "CPU"}
        if self.holders and accelerator == "CUDA":
            wanted.add("CUDA")
        if self.holders and placement.on_cpu is not None:
            wanted.add("CPU")
        for key in self._libraries.keys() - wanted:
            torch_internals.unregister(self._libraries.pop(key))
        for key in wanted - self._libraries.keys():
            self._register(key)

    def _register(self, key: str) -> None:
        library = self._libraries[key] = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            functions = [function for op in built_in_ops() for function in op.functions]
            overrides = [pair for function in functions for pair in function.aten.items()]
            for overload, on_kernels in overrides:
                original = torch.library.get_kernel(f"aten::{overload}", key)
                kernel = _override(overload.partition(".")[0], on_kernels, original.call_boxed)
                library.impl(overload, kernel, key, with_keyset=True)
                self._kept_alive.append(torch.library.get_kernel(f"aten::{overload}", key))

    def count(self, op: str, reason: str | None) -> None:
        """Count a call that was served, or with a `reason` one that was passed on."""
        with self.lock:
            for summary in self.holders:
                if summary is None:
                    continue
                if reason is None:
                    summary.served[op] += 1
                else:
                    summary.passed_on[op, reason] += 1


_switch = _Switch()
at_fork(after_in_child=lambda: setattr(_switch, "lock", threading.RLock()))


def _override(op: str, on_kernels: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    note_passed = partial(_switch.count, op)

    def counted(*args: Any, **kwargs: Any) -> Any:
        if not _switch.holders:
            with context_with(backend="torch"):  # Only `record` is watching. This tells it, and declines.
                return on_kernels(*args, **kwargs)
        result = on_kernels(*args, **kwargs)
        _switch.count(op, None if tensors_in([result])[0].numel() else "the result is empty")
        return result

    @torch_internals.hidden_from_dynamo
    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if current_context().is_nested:  # Part of a call that has been given to torch already.
            return original(keyset, *args, **kwargs)
        return serve_or_pass_to_torch(
            op, counted, partial(original, keyset), args, kwargs, is_override=True, on_passed=note_passed
        )

    return kernel


def enable() -> None:
    """Send torch's own calls through tkernels, for the ops that both have.

    It holds for the whole process, until `disable()`. Each call is routed as a `tkernels` call would be.
    """
    _switch.hold(None)


def disable() -> None:
    """Give torch its own kernels back, however often they were overridden. Open `enabled()` blocks stop too."""
    _switch.release(*_switch.holders)


@contextmanager
def enabled() -> Iterator[OverrideSummary]:
    """`enable()` for a block. It yields a summary, which counts the calls served and those passed on, by reason."""
    summary = OverrideSummary()
    try:
        _switch.hold(summary)
        yield summary
    finally:
        _switch.release(summary)


@contextmanager
def observing() -> Iterator[None]:
    """Let `core.context.observers` hear of plain torch calls on any device, once each. Only `enable()` serves them."""
    try:
        with _switch.lock:
            _switch.observing_blocks += 1
            _switch.apply()
        yield
    finally:
        with _switch.lock:
            _switch.observing_blocks -= 1
            _switch.apply()
