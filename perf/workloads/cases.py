"""The two forms of a thing to measure. A `Workload` is a recipe, and a `Case` has its arguments drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import tensors_in
from tkernels.core.context import backend, observers
from tkernels.ops.random_inputs import Draw

# Maps a workload's full size along one dimension to the size to use on this machine.
Sizer = Callable[[int], int]
# Draws a workload's arguments. It passes the sizes that may shrink through the `Sizer`.
Build = Callable[[Draw, Sizer], Sequence[Any]]

# A workload's memory is estimated from a case at this scale, which is also the smallest that it is shrunk to.
_PROBE_SCALE = 1 / 1024
# The results and intermediates of the rivals take about this many times the memory of one result.
_COPIES_ALIVE = 4


def sizer_for(scale: float) -> Sizer:
    return lambda size: max(round(size * scale), 1)


@dataclass(frozen=True, kw_only=True)
class Case:
    """A call to measure. `function(*args)` is ours, and `baseline(*args)` is torch's. `Row` describes the rest."""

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
        """Run the function on the `torch` backend, and list the ops that it calls, with their arguments."""
        calls: list[tuple[Op, Sequence[Any]]] = []
        observers.append(lambda op, args: calls.append((op, args)))
        try:
            with backend("torch"):
                self.function(*self.args)
        finally:
            observers.pop()
        return calls


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A case whose arguments are still to be drawn."""

    name: str
    op: str
    # A description of the arguments at full size.
    shapes: str
    function: Callable[..., Any]
    baseline: Callable[..., Any]
    build: Build
    target: float | None = None
    streams: bool = False
    group: Literal["workload", "sweep"] = "workload"
    # False if `build` ignores its `Sizer`.
    shrinks: bool = True

    def at_scale(self, device: torch.device, scale: float) -> Case:
        """Draw the arguments, always from the same seed, at `scale` times their full size."""
        return Case(
            name=self.name,
            op=self.op,
            shapes=self.shapes,
            function=self.function,
            baseline=self.baseline,
            args=self.build(Draw(device, seed=0), sizer_for(scale)),
            group=self.group,
            scale=scale if self.shrinks else 1.0,
            target=self.target,
            streams=self.streams,
        )

    def within(self, device: torch.device, memory_bytes: int) -> Case:
        """Draw the arguments at full size if that fits in `memory_bytes`, and otherwise halved until it does."""
        if not self.shrinks:
            return self.at_scale(device, 1.0)

        probe = self.at_scale(device, _PROBE_SCALE)
        argument_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(probe.args))
        result_bytes = sum(tensor.nbytes for tensor in tensors_in([probe.baseline(*probe.args)]))
        bytes_at_full_size = (argument_bytes + _COPIES_ALIVE * result_bytes) / _PROBE_SCALE

        scale = 1.0
        while bytes_at_full_size * scale > memory_bytes and scale > _PROBE_SCALE:
            scale /= 2
        return self.at_scale(device, scale)
