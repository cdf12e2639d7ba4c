"""What the runner measures: a call, its arguments and its rivals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import tensors_in
from tkernels.core.context import backend, observers
from tkernels.ops.random_inputs import Draw

# From a full size to the one that fits this machine.
Sizer = Callable[[int], int]

_PROBE_SCALE = 1 / 1024
# Arguments, and the results and intermediates of the rivals that are being compared.
_COPIES_ALIVE = 4


@dataclass(frozen=True, kw_only=True)
class Case:
    """`function(*args)` is ours and `baseline(*args)` is torch's. The other fields are those of `Row`."""

    name: str
    op: str
    shapes: str
    function: Callable[..., Any]
    baseline: Callable[..., Any]
    args: Sequence[Any]
    group: Literal["workload", "sweep", "host"] = "workload"
    scale: float = 1.0
    target: float | None = None
    streams: bool = False

    def op_calls(self) -> list[tuple[Op, Sequence[Any]]]:
        """The declared ops that the function calls, with their arguments."""
        calls: list[tuple[Op, Sequence[Any]]] = []
        observers.append(lambda op, args: calls.append((op, args)))
        try:
            with backend("torch"):
                self.function(*self.args)
        finally:
            observers.pop()
        return calls


@dataclass(frozen=True)
class Workload:
    """A case whose arguments are still to be drawn, by `build(draw, sized)`."""

    name: str
    op: str
    shapes: str
    function: Callable[..., Any]
    baseline: Callable[..., Any]
    build: Callable[[Draw, Sizer], Sequence[Any]]
    target: float | None = None
    streams: bool = False
    group: Literal["workload", "sweep"] = "workload"
    shrinks: bool = True

    def at_scale(self, device: torch.device, scale: float) -> Case:
        return Case(
            name=self.name,
            op=self.op,
            shapes=self.shapes,
            function=self.function,
            baseline=self.baseline,
            args=self.build(Draw(device, seed=0), lambda size: max(round(size * scale), 1)),
            group=self.group,
            scale=scale if self.shrinks else 1.0,
            target=self.target,
            streams=self.streams,
        )

    def within(self, device: torch.device, memory_bytes: int) -> Case:
        """At full size if that fits, else halved until it does."""
        if not self.shrinks:
            return self.at_scale(device, 1.0)
        probe = self.at_scale(device, _PROBE_SCALE)
        stored = sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(probe.args))
        results = sum(tensor.nbytes for tensor in tensors_in([probe.baseline(*probe.args)]))
        needed, scale = (stored + _COPIES_ALIVE * results) / _PROBE_SCALE, 1.0
        while needed * scale > memory_bytes and scale > _PROBE_SCALE:
            scale /= 2
        return self.at_scale(device, scale)
