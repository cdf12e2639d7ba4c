"""Running an op's kernels on the best that this machine has: a GPU, else the executor, else the simulator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import map_tensors
from tkernels.core.context import backend
from tkernels.core.devices import Device, device_of
from tkernels.core.measuring.agreement import poison
from tkernels.core.space import Config
from tkernels.shapes import TensorMeta
from tkernels.testing.check import blame
from tkernels.testing.executor.device import EXECUTABLE_TARGETS, execute
from tkernels.testing.simulator.device import Grid, simulate
from tkernels.testing.standin.device import standin

_SIMULATED_STEPS = 500_000


def blank_copy_of(args: Sequence[Any]) -> tuple[Any, ...]:
    """CPU arguments for which Triton compiles the same kernels. Their memory is never touched, so it costs nothing."""

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes())
        return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_tensors(blank, args)


@contextmanager
def poisoned_outputs(device: Device) -> Iterator[None]:
    """Recycled memory may hold an earlier run's right answer; in this block it holds poison."""
    from tkernels.core.private.triton_internals import replaced

    allocate = device.empty

    def poisoned(meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        return poison(allocate(meta, where, scratch=scratch))

    with replaced(device, "empty", poisoned):
        yield


def run_poisoned(op: Op, config: Config, args: Sequence[Any], device: Device) -> Any:
    with poisoned_outputs(device):
        return op.kernels.run_config(config, args)


def executed_target(target: str | None) -> str:
    return target if target is not None and target in EXECUTABLE_TARGETS else "sm_90"


def this_gpu() -> Device:
    gpu = device_of(torch.empty(0, device="cuda"))
    if gpu is None:
        raise NotImplementedError("Triton cannot use this GPU")
    return gpu


def on_gpu(work: Callable[[], None]) -> None:
    with poisoned_outputs(this_gpu()), backend("triton"):
        work()


def on_cpu(work: Callable[[], None], target: str | None, seed: int, races: bool) -> tuple[list[Grid], str | None]:
    """The grids that `work` launched, and what the executor lacks, if the simulator had to run them."""
    try:
        with execute(executed_target(target), seed, races=races) as execution:
            work()
        return [launch.grid for launch in execution.launches], None
    except NotImplementedError as error:
        lack = blame.one_line(error)
    # Wrapping is what a hash wants. Where it does harm, an access strays or a result is wrong.
    with simulate(seed, max_steps=_SIMULATED_STEPS, allow_overflow=True) as simulation:
        simulation.steps_left = _SIMULATED_STEPS
        try:
            work()
        except (AssertionError, NotImplementedError):
            raise
        except Exception as error:
            if not blame.passed_through(error, "/tkernels/testing/simulator/device.py"):
                raise
            raise NotImplementedError(f"the simulator stops with {blame.one_line(error)}") from error
    return [launch.grid for launch in simulation.launches], lack


def launches_of(work: Callable[[], object], target: str) -> list[tuple[Any, ...]] | None:
    """Compile what `work` launches. Return each launch but for its tensors, or None if `work` raises."""
    with suppress(Exception), standin(target) as gpu, backend("triton"):
        work()
        return [(each.name, each.grid, map_tensors(lambda tensor: None, each.args)) for each in gpu.launches]
    return None
