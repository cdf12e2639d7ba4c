"""`simulate`, and the device that it installs, which runs each launch in Triton's interpreter with our checks."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from tkernels.core.arguments import tensors_in
from tkernels.core.context import backend
from tkernels.core.devices import Interpreter, cpu_tensors_on
from tkernels.core.measuring.agreement import poison
from tkernels.core.private.optional_triton import HAS_TRITON, tl
from tkernels.shapes import TensorMeta
from tkernels.testing import memory
from tkernels.testing.cuda.answers import gpu_described
from tkernels.testing.grids import Grid, three_coordinates
from tkernels.testing.simulator.launches import SimulatedLaunch, launch_of

if HAS_TRITON:
    from tkernels.core.private.triton_internals import bound_arguments, replaced
    from tkernels.testing.private import interpreter_internals, launch_internals
    from tkernels.testing.simulator import arithmetic, reductions, syntax
    from tkernels.testing.simulator.accesses import AccessChecks
    from tkernels.testing.simulator.assertions import AssertionChecks
    from tkernels.testing.simulator.scheduling import Scheduler


@dataclass(eq=False)
class Simulation(memory.Watcher, Interpreter):
    """The device that `simulate` yields. Its first six fields are the arguments of `simulate`."""

    seed: int
    resident: int
    tensors: list[torch.Tensor]
    programs: Callable[[SimulatedLaunch], Iterable[int | Grid]] | None
    max_steps: int
    allow_overflow: bool
    # The kernels that have run, in order.
    launches: list[SimulatedLaunch] = field(default_factory=list)
    # A budget of operations for all launches together. When it is spent, the job is given up as too long to simulate.
    steps_left: float = math.inf

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._outputs: list[memory.Output] = []

    def empty(self, meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        """Allocate a tensor for an op. Unlike an output, scratch memory need not be written in full."""
        tensor = super().empty(meta, where)
        self.tensors.append(tensor)
        if scratch:
            return tensor if self.programs else poison(tensor)
        return self.output(tensor)

    @contextmanager
    def calling(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        with Interpreter.lock, self._memory_of_call(tensors):
            yield

    def run(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Simulate `kernel[grid](*args, **kwargs)`."""
        launch = launch_of(kernel, grid, args, kwargs)
        if self.programs is None:
            programs: list[Grid] = list(itertools.product(*map(range, launch.grid)))
        else:
            programs = [three_coordinates(program) for program in self.programs(launch)]

        with Interpreter.lock:
            self.launches.append(launch)
            try:
                self._interpret(launch, programs)
            except interpreter_internals.StaticAssertError:
                self.launches.pop()  # On a GPU this kernel would not have compiled, so it was never launched.
                raise
            except AttributeError as error:
                if error.obj is not interpreter_internals.builder:
                    raise
                # The interpreter has no method for this operation.
                raise arithmetic.cannot_check(str(error.name).removeprefix("create_")) from error

    def _interpret(self, launch: SimulatedLaunch, programs: list[Grid]) -> None:
        # A reinterpreted tensor or a tensor descriptor keeps its tensor in `base`.
        given = [getattr(arg, "base", arg) for arg in (*launch.args, *launch.kwargs.values())]
        regions = memory.regions_of([*self.tensors, *tensors_in(given)])
        arguments = bound_arguments(launch.kernel, launch.args, launch.kwargs)
        scheduler = Scheduler(launch, limits=self, randomness=self._random)

        # The order matters: the checks wrap the methods that the patches above them have put on the builder.
        with (
            interpreter_internals.interpreted(launch.kernel, arguments, syntax.as_python) as run_program,
            arithmetic.as_on_a_gpu(),
            reductions.on_whole_blocks(),
            replaced(tl, "range", syntax.loop),
            AccessChecks(scheduler, regions, self._outputs).installed(),
            AssertionChecks(scheduler, self.allow_overflow).installed(),
        ):
            scheduler.run(programs, run_program)


@contextmanager
def simulate(
    seed: int = 0,
    *,
    resident: int = 8,
    tensors: Iterable[torch.Tensor] = (),
    programs: Callable[[SimulatedLaunch], Iterable[int | Grid]] | None = None,
    max_steps: int = 200_000,
    allow_overflow: bool = False,
) -> Iterator[Simulation]:
    """Run and check every Triton launch in the block on CPU tensors, and put tkernels on its `triton` backend.

    Args:
        seed: Fixes the order of programs, of their accesses, and of the lanes of an atomic.
        resident: How many programs are in flight at once.
        tensors: Further tensors that kernels may access by address. The arguments of an op or a launch need no mention.
        programs: Given a launch, returns the programs to run. Use it for huge grids. Outputs are then neither poisoned
            nor checked.
        max_steps: A program that makes more operations than this counts as a livelock.
        allow_overflow: Let int32 arithmetic wrap, as a hash may want to. Unsigned arithmetic may always wrap.
    """
    if not HAS_TRITON:
        raise RuntimeError("simulating a kernel needs Triton, which is not installed; it is in the extra [triton]")
    simulation = Simulation(
        seed=seed,
        resident=resident,
        tensors=list(tensors),
        programs=programs,
        max_steps=max_steps,
        allow_overflow=allow_overflow,
    )
    with (
        cpu_tensors_on(simulation),
        gpu_described(simulation.arch),
        backend("triton"),
        launch_internals.launches_sent_to(simulation.run),
        launch_internals.autotuning_skipped(),
    ):
        yield simulation
    simulation.check_outputs()
