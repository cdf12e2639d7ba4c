"""A *sweep* times one function at growing sizes. In the benchmark, it shows where the kernels overtake torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tkernels.core.declaration import SweepPoint
from tkernels.ops.random_inputs import Draw

# From 64 KiB to 256 MiB, each four times the one before.
_RESULT_BYTES = [2**power for power in range(16, 29, 2)]


def by_size(
    function: Callable[..., Any], unit: str, unit_bytes: int, arguments: Callable[[int, Draw], Sequence[Any]]
) -> list[SweepPoint]:
    """A sweep over the size of the result, for the `sweep` field of a declaration.

    Args:
        function: The public function to time.
        unit: What the sweep counts, in words, such as "rows of 16 float32".
        unit_bytes: How many bytes one unit adds to the result.
        arguments: `(count, draw)` to the function's arguments for a call of `count` units.
    """
    points = []
    for result_bytes in _RESULT_BYTES:
        count = result_bytes // unit_bytes
        point = SweepPoint(
            name=f"{function.__name__}, {result_bytes // 1024:,} KiB result",
            shapes=f"{count:,} {unit}",
            result_bytes=result_bytes,
            function=function,
            arguments=partial(arguments, count),
        )
        points.append(point)
    return points
