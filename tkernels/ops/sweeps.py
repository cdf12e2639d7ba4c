"""Sweeps: one function at growing sizes, which show in the benchmark where the kernels overtake torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tkernels.core.declaration import SweepPoint
from tkernels.ops.random_inputs import Draw


def by_size(
    function: Callable[..., Any], unit: str, unit_bytes: int, arguments: Callable[[int, Draw], Sequence[Any]]
) -> list[SweepPoint]:
    """Results of 64 KiB to 256 MiB. `arguments(n, draw)` makes a call of n units, each with `unit_bytes` of result."""
    counts = {size: size // unit_bytes for size in (2**power for power in range(16, 29, 2))}
    return [
        SweepPoint(
            f"{function.__name__}, {size // 1024:,} KiB result", f"{n:,} {unit}", size, function, partial(arguments, n)
        )
        for size, n in counts.items()
    ]
