"""What can be learnt of an example at its declared size without the memory for it. Use `LargeTensorsUntouched`."""

from collections.abc import Sequence
from typing import Any

from tkernels.bridge.op import Op
from tkernels.core.arguments import span, tensors_in
from tkernels.core.inference import bytes_of_each_tensor
from tkernels.core.space import Config
from tkernels.testing.simulator.device import Grid, Launch, SimulationError, simulate

_STEPS = 100_000


def passes_int32(op: Op, args: Sequence[Any]) -> bool:
    """Whether an offset into an argument or a result may pass 2^31."""
    return max(bytes_of_each_tensor((), op.meta(*args)), *map(span, tensors_in(args))) >= 2**31


def _far_programs(launch: Launch) -> list[Grid]:
    """The last ones, and some before them: an offset near 2^32 wraps to the tensor's start, and so stays inside."""
    last = [size - 1 for size in launch.grid]
    places = {tuple(at * share // 16 for at in last) for share in (9, 12, 15, 16)}
    places |= {tuple(at if axis == far else 0 for axis, at in enumerate(last)) for far in range(3)}
    return sorted(places) if min(last) >= 0 else []


def _fault(op: Op, config: Config, args: Sequence[Any], allow_overflow: bool) -> SimulationError | None:
    try:
        with simulate(programs=_far_programs, allow_overflow=allow_overflow) as simulation:
            simulation.steps_left = _STEPS
            op.kernels.run_config(config, args)
    except SimulationError as fault:
        return fault
    return None


def check_offsets(op: Op, config: Config, args: Sequence[Any]) -> None:
    """Simulate the far programs of each launch, and raise if int32 arithmetic wraps and an access then strays.

    Any other fault may come of the zeros in the arguments or of the programs left out, so it decides nothing.
    """
    fault = _fault(op, config, args, allow_overflow=False)
    if fault is None:
        return
    if "int32 overflow" in str(fault) and "out of bounds" in str(_fault(op, config, args, allow_overflow=True)):
        raise SimulationError(f"{fault}, and then an access out of bounds; convert the offset with .to(tl.int64)")
    raise NotImplementedError(f"a few programs, run on zeros, gave no verdict ({fault})")
