"""Looks for int32 offsets that overflow in an example of 2 GiB or more, without the memory for that example.

Only a few programs are simulated, from the far end of each grid.
Call these functions under the dispatch mode of `untouched.py`, so that the huge tensors take no memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from tkernels.bridge.op import Op
from tkernels.core.arguments import span, tensors_in
from tkernels.core.inference import bytes_of_each_tensor, listed
from tkernels.core.space import Config
from tkernels.testing.check.running import gpu_pretended_for
from tkernels.testing.grids import Grid
from tkernels.testing.memory import SimulationError
from tkernels.testing.simulator.device import simulate
from tkernels.testing.simulator.launches import SimulatedLaunch

_SIMULATED_STEPS = 100_000


def exceeds_int32(op: Op, args: Sequence[Any]) -> bool:
    """Whether an offset into an argument or a result may reach 2^31."""
    result_bytes = bytes_of_each_tensor(args=(), outputs=op.meta(*args))
    argument_spans = [span(tensor) for tensor in tensors_in(args)]
    return max(result_bytes, *argument_spans) >= 2**31


def has_offsets_past_int32(op: Op, args: Sequence[Any]) -> bool:
    """Whether an offset that counts elements, as most do, passes 2^31 in an argument or a result."""
    spans = [span(tensor) // tensor.itemsize for tensor in tensors_in(args)]
    result_sizes = [math.prod(result.shape) for result in listed(op.meta(*args))]
    return max([*spans, *result_sizes], default=0) > 2**31


def check_offsets(op: Op, config: Config, args: Sequence[Any]) -> None:
    """Raise `SimulationError` if int32 arithmetic wraps in a far program, and an access then goes out of bounds.

    Any other fault raises NotImplementedError. It proves nothing, because it may be due to the zeros in the arguments
    or to the programs that were left out.
    """
    fault = _simulated_fault(op, config, args, allow_overflow=False)
    if fault is None:
        return
    if "int32 overflow" in str(fault):
        consequence = _simulated_fault(op, config, args, allow_overflow=True)
        if "out of bounds" in str(consequence):
            raise SimulationError(f"{fault}, and then an access out of bounds; convert the offset with .to(tl.int64)")
    raise NotImplementedError(f"a few programs, run on zeros, gave no verdict ({fault})")


def _simulated_fault(op: Op, config: Config, args: Sequence[Any], *, allow_overflow: bool) -> SimulationError | None:
    try:
        with simulate(programs=_far_programs, allow_overflow=allow_overflow) as simulation, gpu_pretended_for(op):
            simulation.steps_left = _SIMULATED_STEPS
            op.kernels.run_config(config, args)
    except SimulationError as fault:
        return fault
    return None


def _far_programs(launch: SimulatedLaunch) -> list[Grid]:
    """The last program of the grid, a few before it, and the last one along each axis."""
    if 0 in launch.grid:
        return []
    last = [size - 1 for size in launch.grid]

    programs = set()
    # The last program is not enough. An offset just past 2^32 wraps to the tensor's start, and so stays in bounds.
    for sixteenths in (9, 12, 15, 16):
        programs.add(tuple(coordinate * sixteenths // 16 for coordinate in last))
    programs.update([(last[0], 0, 0), (0, last[1], 0), (0, 0, last[2])])
    return sorted(programs)
