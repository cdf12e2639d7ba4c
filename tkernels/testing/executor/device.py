"""A stand-in GPU that runs what it is given: the PTX that Triton emitted, thread by thread, on CPU tensors."""

import random
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.core.context import backend
from tkernels.core.devices import Device, DeviceAssertError
from tkernels.core.measuring.agreement import poison
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.shapes import TensorMeta
from tkernels.testing import memory
from tkernels.testing.executor import ptx
from tkernels.testing.simulator.device import Grid, SimulationError
from tkernels.testing.standin.device import RecordedLaunch, StandIn, check_target, installed
from tkernels.testing.standin.targets import cuda_answered_by

if HAS_TRITON:
    from tkernels.testing import triton_internals

EXECUTABLE_TARGETS = ("sm_80", "sm_90")

Programs = Callable[[RecordedLaunch], Iterable[int | Grid] | None]


class _AssertFailed(SimulationError, DeviceAssertError):
    pass


@dataclass(frozen=True)
class ExecutedLaunch(RecordedLaunch):
    """A launch that has run. `counts` is summed over the `programs_run`."""

    programs_run: int
    counts: ptx.Counts


_assemble = lru_cache(maxsize=256)(ptx.assemble)


def _program_of(compiled: Any) -> ptx.Program:
    if lacking := triton_internals.special_launch_needs(compiled):
        raise NotImplementedError(f"{compiled.name}: the executor lacks {lacking}")
    return _assemble(compiled.asm["ptx"], 32 * compiled.metadata.num_warps, compiled.metadata.shared)


def _bits(type: str, value: Any) -> int:
    """An argument as Triton's launcher passes it."""
    if type.startswith("*"):
        return int(value.data_ptr() if hasattr(value, "data_ptr") else value or 0)
    if type == "fp64":
        return int.from_bytes(struct.pack(">d", value))
    if type in ("fp32", "f32", "fp16", "bf16"):
        with np.errstate(over="ignore"):
            bits = int.from_bytes(np.array(value, ">f2" if type == "fp16" else ">f4").tobytes())
        return bits >> 16 if type == "bf16" else bits
    return int(value)


def _places(launch: RecordedLaunch, programs: Iterable[int | Grid]) -> NDArray[np.int64]:
    places = set()
    for program in programs:
        x, y, z = (*program, 0, 0)[:3] if isinstance(program, Iterable) else (program, 0, 0)
        if any(not 0 <= at < size for at, size in zip((x, y, z), launch.grid, strict=True)):
            raise ValueError(f"{launch.name}: the program {(x, y, z)} is outside the grid {launch.grid}")
        places.add(x + launch.grid[0] * (y + launch.grid[1] * z))
    return np.array(sorted(places), np.int64)


class Execution(memory.Watcher, StandIn):
    """What `execute` yields. `launches` lists the kernels that have run."""

    launches: list[ExecutedLaunch]  # type: ignore[assignment]
    runs_kernels = True

    def __init__(
        self, target: str, seed: int, races: bool, tensors: list[torch.Tensor], programs: Programs | None, steps: int
    ) -> None:
        super().__init__(target, f"stand-in {target}", 0, None)
        self.seed, self.races, self.tensors, self.programs, self.max_steps = seed, races, tensors, programs, steps
        self._random = random.Random(seed)
        self._outputs: list[memory.Output] = []
        self._lock = threading.RLock()

    def empty(self, meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        tensor = (StandIn if self.programs else Device).empty(self, meta, where)
        self.tensors.append(tensor)
        return poison(tensor) if scratch and not self.programs else self.output(tensor)

    @contextmanager
    def calling(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        with self._lock, super().calling(tensors), self._memory_of_call(tensors):
            yield

    def launch(self, launch: RecordedLaunch) -> None:
        program = _program_of(launch.compiled)
        arguments = triton_internals.typed_arguments(launch.compiled, launch.args)
        # A reinterpreted tensor is known by its base.
        given = [getattr(value, "base", value) for _, value in arguments]
        tensors = [value for value in given if isinstance(value, torch.Tensor)]
        if elsewhere := {str(tensor.device) for tensor in tensors if not tensor.is_cpu}:
            raise ValueError(f"{launch.name}: the executor takes CPU tensors, but one is on {min(elsewhere)}")
        chosen = self.programs(launch) if self.programs else None
        places = None if chosen is None else _places(launch, chosen)
        parameters = [_bits(*argument) for argument in arguments]
        parameters += [0] * (len(program.parameters) - len(parameters))  # Triton adds pointers to scratch memory.
        with self._lock:
            counts, fault = ptx.launch(
                program,
                launch.grid,
                parameters,
                [*self.tensors, *tensors],
                outputs=self._outputs,
                places=places,
                seed=self._random.getrandbits(64),
                races=self.races,
                max_steps=self.max_steps,
            )
            programs_run = int(np.prod(launch.grid)) if places is None else len(places)
            self.launches.append(ExecutedLaunch(**vars(launch), programs_run=programs_run, counts=counts))
        if fault is not None:
            error = _AssertFailed if fault.is_assert else SimulationError
            raise error(f"{launch.name}, {fault.source}, program {fault.program}, seed {self.seed}: {fault.cause}")


@contextmanager
def execute(
    target: str = "sm_90",
    seed: int = 0,
    *,
    races: bool = True,
    tensors: Iterable[torch.Tensor] = (),
    programs: Programs | None = None,
    max_steps: int = ptx.MAX_STEPS,
) -> Iterator[Execution]:
    """Compile every Triton launch in the block and run its PTX on CPU tensors. Put tkernels on its `triton` backend.

    A fault raises `SimulationError`, and an instruction that the executor lacks raises `NotImplementedError`.

    Args:
        target: `sm_80` or `sm_90`.
        seed: Fixes the order of programs, of warps and of the lanes of an atomic, and the garbage in unwritten memory.
        races: Look for races, which takes more time and memory.
        tensors: Memory that bare kernels reach by address. An op's arguments and a launch's are known already.
        programs: From a launch to the programs to run, or to None for all. Outputs are neither poisoned nor checked.
        max_steps: The warp instructions in which no program ends or reaches new memory that count as a livelock.
    """
    check_target(target)
    if target not in EXECUTABLE_TARGETS:
        raise NotImplementedError(f"the executor runs code for {' and '.join(EXECUTABLE_TARGETS)}, not for {target}")
    execution = Execution(target, seed, races, list(tensors), programs, max_steps)
    with installed(execution), cuda_answered_by(target), backend("triton"):
        yield execution
    execution.check_outputs()
