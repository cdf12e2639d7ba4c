"""`execute`, and the stand-in GPU behind it, which hands each launch to the PTX interpreter."""

import random
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.core.context import backend
from tkernels.core.devices import Device
from tkernels.core.measuring.agreement import poison
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.shapes import TensorMeta
from tkernels.testing import memory
from tkernels.testing.cuda.answers import cuda_answered_by
from tkernels.testing.executor import ptx
from tkernels.testing.executor.addresses import AddressTables
from tkernels.testing.executor.arguments import Arguments
from tkernels.testing.executor.poisoning import can_poison, new_memory_poisoned
from tkernels.testing.grids import Grid, three_coordinates
from tkernels.testing.standin.device import RecordedLaunch, StandIn, check_target, installed
from tkernels.testing.standin.targets import TARGETS

if HAS_TRITON:
    from tkernels.testing.private import driver_internals

EXECUTABLE_TARGETS = ("sm_80", "sm_90")

# Given a launch, it returns the programs to run, or None to run them all.
Programs = Callable[[RecordedLaunch], Iterable[int | Grid] | None]

_assemble = lru_cache(maxsize=256)(ptx.assemble)


@dataclass(frozen=True)
class ExecutedLaunch(RecordedLaunch):
    """A launch that has run. `counts` is summed over the programs that ran, and `programs_run` is their number."""

    programs_run: int
    counts: ptx.Counts


class Execution(memory.Watcher, StandIn):
    """The device that `execute` yields. `launches` lists the kernels that have run."""

    launches: list[ExecutedLaunch]  # type: ignore[assignment]
    runs_kernels = True

    def __init__(
        self,
        target: str,
        seed: int,
        *,
        model: str | None,
        races: bool,
        allow_races: Collection[str],
        tensors: list[torch.Tensor],
        programs: Programs | None,
        max_steps: int,
    ) -> None:
        super().__init__(target, model=model or f"stand-in {target}", index=0, timer=None)
        self.seed = seed
        self.races = races
        self.allow_races = frozenset([allow_races] if isinstance(allow_races, str) else allow_races)
        self.tensors = tensors
        self.programs = programs
        self.max_steps = max_steps
        # The addresses of each tensor that the latest launch wrote to.
        self.last_written: list[range] = []
        self._random = random.Random(seed)
        self._outputs: list[memory.Output] = []
        self._lock = threading.RLock()

    def empty(self, meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        """Allocate a tensor for an op. Unlike an output, scratch memory need not be written in full."""
        if self.programs:  # An output may stay unwritten, as it does on a plain stand-in.
            tensor = StandIn.empty(self, meta, where)
            self.tensors.append(tensor)
            return tensor
        tensor = Device.empty(self, meta, where)
        self.tensors.append(tensor)
        if not scratch:
            return self.output(tensor)
        return tensor if can_poison() else poison(tensor)

    @contextmanager
    def calling(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        with self._lock, super().calling(tensors), self._memory_of_call(tensors):
            yield

    def launch(self, launch: RecordedLaunch) -> None:
        """Run a launch, and raise `SimulationError` if it faults."""
        kernel = _assembled(launch.compiled)
        arguments = Arguments(launch)
        chosen = self.programs(launch) if self.programs else None
        places = None if chosen is None else _flat_places(launch, chosen)
        # The last parameter points to a profiler's scratch memory. It is passed as null.
        parameters = arguments.bits + [0] * (len(kernel.parameters) - len(arguments.bits))

        with self._lock:
            tensors = [*self.tensors, *arguments.tensors]
            self.last_written = []
            counts, fault = ptx.launch(
                kernel,
                launch.grid,
                parameters,
                tensors,
                outputs=self._outputs,
                places=places,
                seed=self._random.getrandbits(64),
                races=self.races and launch.name not in self.allow_races,
                poison=self.programs is None,
                max_steps=self.max_steps,
                processors=TARGETS[self.arch].processors,
                reach=AddressTables(tensors, arguments.integers).follow,
                written=self.last_written,
            )
            programs_run = int(np.prod(launch.grid)) if places is None else len(places)
            self.launches.append(ExecutedLaunch(**vars(launch), programs_run=programs_run, counts=counts))

        if fault is not None:
            error_type = memory.KernelAssertError if fault.is_assert else memory.SimulationError
            raise error_type(f"{launch.name}, {fault.source}, program {fault.program}, seed {self.seed}: {fault.cause}")


def _assembled(compiled: Any) -> ptx.AssembledKernel:
    if lacking := driver_internals.special_launch_needs(compiled):
        raise NotImplementedError(f"{compiled.name}: the executor lacks {lacking}")
    threads = ptx.WARP_SIZE * compiled.metadata.num_warps
    return _assemble(compiled.asm["ptx"], threads, compiled.metadata.shared)


def _flat_places(launch: RecordedLaunch, programs: Iterable[int | Grid]) -> NDArray[np.int64]:
    """The sorted positions of programs in the flattened grid, in which axis 0 varies fastest."""
    places = set()
    for program in programs:
        x, y, z = three_coordinates(program)
        if any(not 0 <= coordinate < size for coordinate, size in zip((x, y, z), launch.grid, strict=True)):
            raise ValueError(f"{launch.name}: the program {(x, y, z)} is outside the grid {launch.grid}")
        places.add(x + launch.grid[0] * (y + launch.grid[1] * z))
    return np.array(sorted(places), np.int64)


@contextmanager
def execute(
    target: str = "sm_90",
    seed: int = 0,
    *,
    model: str | None = None,
    races: bool = True,
    allow_races: Collection[str] = (),
    tensors: Iterable[torch.Tensor] = (),
    programs: Programs | None = None,
    max_steps: int = ptx.MAX_STEPS,
) -> Iterator[Execution]:
    """Compile every Triton launch in the block and run its PTX on CPU tensors. Put tkernels on its `triton` backend.

    A fault raises `SimulationError`, and an instruction that the executor lacks raises `NotImplementedError`.
    Memory from `torch.empty` and its kin is poisoned, so that a use of what nothing wrote shows in the result.

    Args:
        target: `sm_80` or `sm_90`.
        seed: Fixes the order of programs, of warps and of the lanes of an atomic, and the garbage in unwritten memory.
        model: The GPU model whose tuning tables apply.
        races: Look for races, which takes more time and memory.
        allow_races: The names of kernels whose races are meant, and so are not reported.
        tensors: Further tensors that kernels may access. The arguments of an op or a launch need no mention, and nor
            does a live tensor whose address they hold.
        programs: Given a launch, returns the programs to run, or None for all. New memory is then not poisoned,
            and outputs are not checked.
        max_steps: It counts as a livelock if no program ends or touches new memory in this many warp instructions.
    """
    check_target(target)
    if target not in EXECUTABLE_TARGETS:
        raise NotImplementedError(f"the executor runs code for {' and '.join(EXECUTABLE_TARGETS)}, not for {target}")
    execution = Execution(
        target,
        seed,
        model=model,
        races=races,
        allow_races=allow_races,
        tensors=list(tensors),
        programs=programs,
        max_steps=max_steps,
    )
    with installed(execution), cuda_answered_by(target), backend("triton"), new_memory_poisoned(programs is None):
        yield execution
    execution.check_outputs()
