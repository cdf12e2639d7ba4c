"""Runs an op's kernels on the best that this machine has: a GPU, or else the executor, or else the simulator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch

from tkernels.bridge.op import Op
from tkernels.core.context import backend
from tkernels.core.devices import Device, device_of
from tkernels.core.measuring.agreement import poison
from tkernels.core.space import Config
from tkernels.shapes import TensorMeta
from tkernels.testing.check import blame
from tkernels.testing.cuda.pointers import host_pointers_refused
from tkernels.testing.cuda.pretending import cuda_on_cpu
from tkernels.testing.executor.device import EXECUTABLE_TARGETS, execute
from tkernels.testing.grids import Grid
from tkernels.testing.simulator.device import Simulation, simulate
from tkernels.testing.standin.device import standin

DEFAULT_TARGET = "sm_90"

_SIMULATED_STEPS = 500_000


# On a GPU


def this_gpu() -> Device:
    gpu = device_of(torch.empty(0, device="cuda"))
    if gpu is None:
        raise NotImplementedError("Triton cannot use this GPU")
    return gpu


def on_gpu(work: Callable[[], None]) -> None:
    """Do `work` on the `triton` backend, with poisoned outputs."""
    with poisoned_outputs(this_gpu()), backend("triton"):
        work()


@contextmanager
def poisoned_outputs(device: Device) -> Iterator[None]:
    """Fill each tensor that an op allocates with a marker value.

    Otherwise recycled memory could hold the right answer of an earlier run, and hide an element that is not written.
    """
    from tkernels.core.private.triton_internals import replaced

    allocate = device.empty

    def poisoned(meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        return poison(allocate(meta, where, scratch=scratch))

    with replaced(device, "empty", poisoned):
        yield


def run_poisoned(op: Op, config: Config, args: Sequence[Any], device: Device) -> Any:
    """Run the op's kernels with `config`, on poisoned outputs."""
    with poisoned_outputs(device):
        return op.kernels.run_config(config, args)


# On a CPU


class CpuRun(NamedTuple):
    """What `on_cpu` learnt."""

    grids: list[Grid]  # One for each launch.
    why_simulated: str | None  # What the executor lacks, or None if the executor ran the kernels.


def executed_target(target: str | None) -> str:
    """The target whose code runs on a CPU: the given one if the executor supports it, and otherwise the default."""
    return target if target is not None and target in EXECUTABLE_TARGETS else DEFAULT_TARGET


@contextmanager
def gpu_pretended_for(op: Op, left_out: Callable[[str], None] = lambda message: None) -> Iterator[None]:
    """Make a user's op take the paths that it takes on a GPU, such as that behind `if x.is_cuda`.

    `left_out` is told of whatever still differs from a GPU. Built-in ops ask no such questions, and run faster without.
    """
    if op.is_built_in:
        yield
        return

    def refuse(message: str) -> NoReturn:
        raise blame.CannotCheckError(message)

    def ran_first_config(kernel: str, config_count: int) -> None:
        left_out(f"under Inductor, {kernel} runs only the first of its {config_count} configs")

    with cuda_on_cpu(left_out, refuse, ran_first_config), host_pointers_refused(is_for_gpu=lambda: True):
        yield


def on_cpu(work: Callable[[], None], target: str | None, seed: int, *, races: bool) -> CpuRun:
    """Do `work` in the executor. If that lacks something, do it again in the simulator."""
    try:
        with execute(executed_target(target), seed, races=races) as execution:
            work()
        return CpuRun([launch.grid for launch in execution.launches], why_simulated=None)
    except blame.CannotCheckError:
        raise
    except NotImplementedError as error:
        why_simulated = blame.describe_for_report(error)

    try:
        return CpuRun(_in_simulator(work, seed), why_simulated)
    except NotImplementedError as error:
        reason = blame.describe_for_report(error)
        # The same error from outside a launch, under both tools, is the op's own refusal.
        if reason == why_simulated and not blame.raised_during(Simulation.run, error):
            raise
        raise blame.CannotCheckError(reason) from error


def _in_simulator(work: Callable[[], None], seed: int) -> list[Grid]:
    # A hash overflows on purpose. An overflow that does harm still shows, as a bad access or a wrong result.
    with simulate(seed, max_steps=_SIMULATED_STEPS, allow_overflow=True) as simulation:
        simulation.steps_left = _SIMULATED_STEPS
        try:
            work()
        except (AssertionError, NotImplementedError):
            raise
        except Exception as error:
            # Any other error from inside a launch may be a gap in the simulator, so it is not held against the op.
            if not blame.raised_during(Simulation.run, error):
                raise
            raise NotImplementedError(f"the simulator stops with {blame.describe_for_report(error)}") from error
    return [launch.grid for launch in simulation.launches]


# Compiling without running


def compile_quietly(work: Callable[[], object], target: str) -> None:
    """Do `work` on a stand-in GPU, which compiles its kernels. An error is left for the real run to report."""
    with suppress(Exception), standin(target), backend("triton"):
        work()
