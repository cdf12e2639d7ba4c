"""Triton's interpreter made hostile: programs race under a seed, and every access and every promise is checked."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from tkernels.core.arguments import tensors_in
from tkernels.core.context import backend
from tkernels.core.devices import DeviceAssertError, Interpreter, cpu_tensors_on
from tkernels.core.measuring.agreement import poison
from tkernels.core.private.optional_triton import HAS_TRITON, tl
from tkernels.shapes import TensorMeta
from tkernels.testing import memory
from tkernels.testing.memory import SimulationError as SimulationError
from tkernels.testing.standin.targets import DescribingDriver, cuda_answered_by

if HAS_TRITON:
    from tkernels.core.private.triton_internals import bound_arguments, replaced
    from tkernels.testing import triton_internals
    from tkernels.testing.simulator import arithmetic, reductions, syntax

Grid = tuple[int, ...]

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_WRAPPING = (np.add, np.subtract, np.multiply, np.left_shift)
# For each access of the interpreter's builder: its name in messages, and the places of its pointer and its mask.
_ACCESSES = {
    "create_masked_load": ("load", 0, 1),
    "create_masked_store": ("store", 0, 2),
    "create_atomic_rmw": ("atomic", 1, 3),
    "create_atomic_cas": ("atomic_cas", 0, None),
}


class _AssertFailed(SimulationError, DeviceAssertError):
    pass


@dataclass
class Launch:
    """One `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Grid
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Lanes that took part in each kind of access: `load`, `store`, `atomic` and `atomic_cas`.
    accesses: Counter[str] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def arguments(self) -> dict[str, Any]:
        """The kernel's parameters by name, and options such as `num_warps`."""
        return {**self.kwargs, **bound_arguments(self.kernel, self.args, self.kwargs)}


def launch_of(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
    """Describe a launch, and refuse a grid that a GPU would: Triton itself does not check."""
    launch = Launch(kernel, (), args, kwargs)
    launch.grid = (*(grid(launch.arguments) if callable(grid) else grid), 1, 1)[:3]
    check_grid(launch.name, launch.grid)
    return launch


def check_grid(name: str, grid: Grid) -> None:
    if any(not 0 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise SimulationError(f"{name}: the grid {grid} exceeds a GPU's limits {_GRID_LIMITS}")


@dataclass(eq=False)
class Simulation(memory.Watcher, Interpreter):
    """What `simulate` yields. `launches` lists the kernels that have run."""

    seed: int
    resident: int
    tensors: list[torch.Tensor]
    programs: Callable[[Launch], Iterable[int | Grid]] | None
    max_steps: int
    allow_overflow: bool
    launches: list[Launch] = field(default_factory=list)
    # The operations, of all programs together, after which a job is given up as too long to simulate.
    steps_left: float = math.inf

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._outputs: list[memory.Output] = []

    def empty(self, meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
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
        launch = launch_of(kernel, grid, args, kwargs)
        if self.programs is None:
            programs: list[Grid] = list(itertools.product(*map(range, launch.grid)))
        else:
            programs = [(at, 0, 0) if isinstance(at, int) else (*at, 0, 0)[:3] for at in self.programs(launch)]
        given = [getattr(arg, "base", arg) for arg in (*args, *kwargs.values())]
        with Interpreter.lock:
            self.launches.append(launch)
            regions = memory.regions_of([*self.tensors, *tensors_in(given)])
            try:
                _Race(self, launch, regions, self._outputs, self._random).run(programs)
            except AttributeError as error:
                if error.obj is not triton_internals.builder:
                    raise
                raise arithmetic.cannot_check(str(error.name).removeprefix("create_")) from error


class _Race:
    """One launch. Each program is a greenlet, and before every access another may take its turn."""

    def __init__(
        self,
        simulation: Simulation,
        launch: Launch,
        regions: list[memory.Region],
        outputs: list[memory.Output],
        randomness: random.Random,
    ) -> None:
        self.simulation, self.launch, self.regions, self.outputs = simulation, launch, regions, outputs
        self.random = randomness
        self.program: Grid = ()
        self.steps: Counter[Grid] = Counter()

    def fail(self, cause: str, error: type[SimulationError] = SimulationError) -> SimulationError:
        return error(f"{self.launch.name}, program {self.program}, seed {self.simulation.seed}: {cause}")

    def run(self, programs: list[Grid]) -> None:
        from greenlet import getcurrent, greenlet

        builder = triton_internals.builder
        arguments = bound_arguments(self.launch.kernel, self.launch.args, self.launch.kwargs)
        self.scheduler = getcurrent()
        self.random.shuffle(programs)
        running: list[tuple[Grid, Any]] = []
        with ExitStack() as stack:
            interpreted = triton_internals.interpreted(self.launch.kernel, arguments, syntax.as_python)
            run_program = stack.enter_context(interpreted)
            stack.enter_context(arithmetic.as_on_a_gpu())
            stack.enter_context(reductions.on_whole_blocks())
            for module in (tl, tl.core):
                stack.enter_context(replaced(module, "static_assert", self.static_assert))
            stack.enter_context(replaced(tl, "range", syntax.loop))
            stack.enter_context(replaced(builder, "create_assume", self.assume))
            for method in _ACCESSES:
                stack.enter_context(replaced(builder, method, partial(self.access, method, getattr(builder, method))))
            stack.enter_context(replaced(builder, "binary_op", partial(self.arithmetic, builder.binary_op)))
            stack.enter_context(replaced(builder, "create_assert", self.device_assert))
            stack.enter_context(replaced(tl, "multiple_of", self.multiple_of))
            builder.set_grid_dim(*self.launch.grid)
            while running or programs:
                while programs and len(running) < self.simulation.resident:
                    running.append((programs.pop(), greenlet(np.errstate(all="ignore")(run_program))))
                turn = self.random.randrange(len(running))
                self.program, thread = running[turn]
                builder.set_grid_idx(*self.program)
                thread.switch()
                if thread.dead:
                    del running[turn]

    def count_step(self) -> None:
        self.steps[self.program] += 1
        self.simulation.steps_left -= 1
        if self.simulation.steps_left < 0:
            raise NotImplementedError("cannot be checked here: it takes too long in the simulator")
        if self.steps[self.program] > self.simulation.max_steps:
            raise self.fail(f"livelock: still running after {self.simulation.max_steps} operations")

    def access(self, method: str, perform: Callable[..., Any], *args: Any, **options: Any) -> Any:
        perform = partial(perform, **options)
        kind, pointer_at, mask_at = _ACCESSES[method]
        self.count_step()
        self.scheduler.switch()
        pointers = args[pointer_at]
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data.astype(np.int64)
        if mask_at is not None:
            addresses = addresses[np.broadcast_to(args[mask_at].data, addresses.shape).astype(bool)]
        addresses = addresses.ravel()
        self.launch.accesses[kind] += addresses.size
        if (strays := memory.strays(self.regions, addresses, width)).size:
            raise self.fail(f"{kind} out of bounds in {strays.size} lanes, the first at {strays[0]:#x}")
        if (addresses % width).any():
            raise self.fail(f"misaligned {kind} of {width} bytes")
        if kind != "load":
            for output in self.outputs:
                output.note_store(addresses, width)
        return self.in_random_lane_order(perform, args, pointers) if kind.startswith("atomic") else perform(*args)

    def in_random_lane_order(self, atomic: Callable[..., Any], args: tuple[Any, ...], pointers: Any) -> Any:
        handle, shape = triton_internals.Handle, pointers.data.shape
        order = np.random.default_rng(self.random.getrandbits(32)).permutation(pointers.data.size)
        shuffled = [
            handle(np.broadcast_to(arg.data, shape).ravel()[order], arg.dtype) if isinstance(arg, handle) else arg
            for arg in args
        ]
        previous = atomic(*shuffled)
        return handle(previous.data[np.argsort(order)].reshape(shape), previous.dtype)

    def arithmetic(self, perform: Callable[..., Any], left: Any, right: Any, operation: Any) -> Any:
        self.count_step()
        result = perform(left, right, operation)
        is_checked = result.data.dtype == np.int32 and operation in _WRAPPING and not self.simulation.allow_overflow
        if is_checked and (operation(left.data.astype(np.int64), right.data) != result.data).any():
            raise self.fail(f"int32 overflow in {operation.__name__}")
        return result

    def device_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise self.fail(f"device assert: {message}", _AssertFailed)

    def static_assert(self, condition: Any, msg: Any = "") -> None:
        """A compiler refuses the kernel before it runs, and an autotuner then takes its next config."""
        if condition:
            return
        if any(lanes and kind != "load" for kind, lanes in self.launch.accesses.items()):
            raise NotImplementedError(f"cannot be checked here: {self.launch.name} stores before a false static_assert")
        self.simulation.launches.pop()
        raise triton_internals.StaticAssertError(None, None, f"static assert in {self.launch.name}: {msg}")

    def assume(self, condition: Any) -> None:
        if not condition.data.all():
            raise self.fail("tl.assume claims something false")

    def multiple_of(self, value: Any, claims: Any) -> Any:
        """Along each dimension, every run of consecutive values must start at a multiple of the claim."""
        if not isinstance(value, tl.tensor):
            return value
        data = np.atleast_1d(value.handle.data).astype(np.int64)
        step = max(value.dtype.element_ty.primitive_bitwidth // 8, 1) if value.dtype.is_ptr() else 1
        for axis, claim in enumerate(claims if isinstance(claims, (list, tuple)) else [claims]):
            multiple = int(getattr(claim, "value", claim))
            starts_run = np.diff(data, axis=axis, prepend=np.take(data, [0], axis=axis)) != step
            if (data[starts_run] % multiple).any():
                raise self.fail(f"tl.multiple_of claims a multiple of {multiple}, but the value is not one")
        return value


@contextmanager
def simulate(
    seed: int = 0,
    *,
    resident: int = 8,
    tensors: Iterable[torch.Tensor] = (),
    programs: Callable[[Launch], Iterable[int | Grid]] | None = None,
    max_steps: int = 200_000,
    allow_overflow: bool = False,
) -> Iterator[Simulation]:
    """Run every Triton launch in the block on CPU tensors, checked, and put tkernels on its `triton` backend.

    Args:
        seed: Fixes the order of programs, of their accesses, and of the lanes of an atomic.
        resident: How many programs are in flight at once.
        tensors: Memory that bare kernels reach by address. An op's arguments and a launch's are known already.
        programs: From a launch to the programs to run, for huge grids. Outputs are then neither poisoned nor checked.
        max_steps: The operations after which one program counts as a livelock.
        allow_overflow: Let int32 arithmetic wrap, as a hash may want to. Unsigned arithmetic always may.
    """
    if not HAS_TRITON:
        raise RuntimeError("simulating a kernel needs Triton, which is not installed; it is in the extra [triton]")
    simulation = Simulation(seed, resident, list(tensors), programs, max_steps, allow_overflow)
    with (
        cpu_tensors_on(simulation),
        cuda_answered_by(simulation.arch),
        triton_internals.active_driver(DescribingDriver(simulation.arch)),
        backend("triton"),
        triton_internals.launches_sent_to(simulation.run),
        triton_internals.autotuning_skipped(),
    ):
        yield simulation
    simulation.check_outputs()
