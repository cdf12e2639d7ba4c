"""Runs an assembled kernel in the C interpreter, and describes the fault if there is one."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.testing import memory
from tkernels.testing.executor.ptx.assembling import WARP_SIZE, AssembledKernel
from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS, library
from tkernels.testing.executor.ptx.printing import vprintf

MAX_STEPS = 5_000_000
# The interpreter returns after this many warp instructions, because Python sees Ctrl-C only between calls.
_STEPS_PER_CALL = 1_000_000
# A race that still leads to further races after this many reruns is reported.
_MAX_ROUNDS = 8


@dataclass(frozen=True)
class Counts:
    """What a launch did, summed over the programs that ran. A request is one warp's load, store or atomic.

    Attributes:
        instructions: PTX instructions, one for each warp that issued it.
        sectors: Distinct 32-byte units in each request to global memory.
        lines: Distinct 128-byte units in each such request.
        line_cycles: For each such request, a quarter of its lines or its bank conflicts, whichever is more.
        wavefronts: Passes over the 32 banks that requests to shared memory need.
        shuffles: Shuffles and warp reductions, one for each warp.
        barriers: Arrivals of a warp at a barrier.
        atomics: Lanes that took part in an atomic on global memory.
        atomic_sectors: The part of `sectors` that is due to atomics.
    """

    instructions: int
    sectors: int
    lines: int
    line_cycles: int
    wavefronts: int
    shuffles: int
    barriers: int
    atomics: int
    atomic_sectors: int


@dataclass(frozen=True)
class Fault:
    """Why a launch stopped, and where."""

    cause: str
    source: str  # The line of Python.
    program: tuple[int, ...]  # Its coordinates in the grid.
    is_assert: bool


def _names(prefix: str) -> dict[int, str]:
    """The lower-case names of one enum of interface.h, by their values."""
    return {value: name.removeprefix(prefix).lower() for name, value in ENUMS.items() if name.startswith(prefix)}


_OPCODES = _names("OP_")
_SPACES = _names("SPACE_")
_STATUSES = _names("STATUS_")


def launch(
    kernel: AssembledKernel,
    grid: Sequence[int],
    parameters: Sequence[int],
    tensors: Sequence[torch.Tensor],
    *,
    outputs: Sequence[memory.Output] = (),
    places: NDArray[np.int64] | None = None,
    seed: int = 0,
    races: bool = True,
    max_steps: int = MAX_STEPS,
    processors: int = 1,
    reach: Callable[[], Sequence[torch.Tensor]] | None = None,
    written: list[range] | None = None,
) -> tuple[Counts, Fault | None]:
    """Run a kernel until it ends or faults.

    Args:
        grid: The three sizes of the grid.
        parameters: The bits of each parameter.
        tensors: The memory that the kernel may touch.
        outputs: Each of these has its written bytes marked.
        places: The programs to run, by their positions in the grid with axis 0 fastest. All of them run by default.
        seed: Fixes the schedule, and the garbage in registers and shared memory.
        races: Whether to look for races.
        max_steps: This many warp instructions without progress count as a livelock.
        processors: The number of multiprocessors that the kernel is told of.
        reach: Returns further tensors that the kernel may touch. It is called when an access lies in none so far.
        written: Receives the addresses of each tensor that the kernel writes to.
    """
    if places is None:
        places = np.arange(grid[0] * grid[1] * grid[2])
    randomness = np.random.default_rng(seed)
    order = randomness.permutation(places)

    # `state` holds only the addresses of these, so they must stay in variables until the kernel has run.
    constant_memory = _constant_memory(kernel, parameters)
    c_outputs = _c_outputs(outputs)
    state = STRUCTS["Launch"](
        code=ctypes.addressof(kernel.steps),
        all_flags=kernel.all_flags,
        constants=kernel.constants.ctypes.data,
        constant_memory=ctypes.addressof(constant_memory),
        constant_bytes=len(kernel.constant_memory),
        registers=kernel.registers,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        local_bytes=kernel.local_bytes,
        grid=tuple(grid),
        processors=processors,
        outputs=ctypes.addressof(c_outputs),
        output_count=len(c_outputs),
        programs=order.ctypes.data,
        program_count=len(order),
        seed=int(randomness.integers(2**63)),
        max_steps=min(max_steps, 2**63 - 1),
        checks_races=races,
        print=ctypes.cast(vprintf, ctypes.c_void_p),
    )
    regions = _Regions(state, [*tensors, *map(torch.from_numpy, kernel.global_variables)], reach)

    status, cause = _run(kernel, state, order)
    if regions.error is not None:
        raise regions.error
    if written is not None:
        written += regions.written()
    if status == "no_memory":
        raise MemoryError(f"{kernel.name}: the executor ran out of memory; races=False or programs= needs less")
    counts = Counts(*(getattr(state.counts, field.name) for field in fields(Counts)))
    if status == "done":
        return counts, None
    fault = Fault(
        cause=cause,
        source=kernel.sources[state.fault.pc],
        program=_coordinates(state.fault.program, grid),
        is_assert=status == "assert",
    )
    return counts, fault


def _constant_memory(kernel: AssembledKernel, parameters: Sequence[int]) -> Any:
    """A copy of the kernel's constant memory, with the parameters filled in."""
    buffer = ctypes.create_string_buffer(kernel.constant_memory)
    for place, bits in zip(kernel.parameters, parameters, strict=True):
        size = place.stop - place.start
        buffer[place] = (bits % 256**size).to_bytes(size, "little")
    return buffer


class _Regions:
    """Gives a `Launch` of interface.h its regions, and adds those of `reach` whenever the interpreter asks."""

    def __init__(
        self, state: Any, tensors: list[torch.Tensor], reach: Callable[[], Sequence[torch.Tensor]] | None
    ) -> None:
        self.error: BaseException | None = None  # An exception cannot pass through C, so it waits here.
        self._state = state
        self._tensors = tensors
        self._reach = reach
        self._written_before: list[range] = []  # From the arrays that a wider one has replaced.
        self._publish()
        if reach is not None:
            # The callback refers to this object weakly, so that the tensors are freed as soon as the launch ends.
            proxy = weakref.proxy(self)
            self._callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: proxy._widen())
            state.reach = ctypes.cast(self._callback, ctypes.c_void_p).value

    def written(self) -> list[range]:
        return self._written_before + [range(each.start, each.end) for each in self._array if each.is_written]

    def _publish(self) -> None:
        self._array, self._dims = _c_regions(self._tensors)
        self._state.regions = ctypes.addressof(self._array)
        self._state.region_count = len(self._array)

    def _widen(self) -> bool:
        assert self._reach is not None
        try:
            further = self._reach()
            if further:
                self._written_before = self.written()
                self._tensors += further
                self._publish()
        except BaseException as error:
            self.error = error
            return False
        return bool(further)


def _c_regions(tensors: Sequence[torch.Tensor]) -> tuple[Any, list[NDArray[np.int64]]]:
    """A C array with a `Region` for each tensor, and the arrays of dimensions that it points to."""
    regions = []
    all_dims = []
    shift_by_allocation: dict[int, int] = {}
    for tensor in tensors:
        if not tensor.numel():
            continue
        region = memory.Region(tensor)
        dims = np.array(region.dims, np.int64)
        all_dims.append(dims)

        # torch aligns an allocation to 64 bytes on a CPU, and to whole cache lines of 128 on a GPU. So, for the counts
        # only, each allocation is shifted to an aligned address of its own.
        allocation = tensor.untyped_storage().data_ptr() // 64 * 64
        aligned_address = len(shift_by_allocation) * (2**40 + 2**26)
        shift = shift_by_allocation.setdefault(allocation, aligned_address - allocation)
        regions.append((region.start, region.end, region.itemsize, len(region.dims), dims.ctypes.data, shift))
    return (STRUCTS["Region"] * len(regions))(*regions), all_dims


def _c_outputs(outputs: Sequence[memory.Output]) -> Any:
    """A C array with an `Output` for each of these. The interpreter writes straight into their flags."""
    items = []
    for output in outputs:
        start = output.tensor.data_ptr()
        items.append((start, start + output.written.size, output.written.ctypes.data))
    return (STRUCTS["Output"] * len(items))(*items)


def _run(kernel: AssembledKernel, state: Any, order: NDArray[np.int64]) -> tuple[str, str]:
    """Run a `Launch` of interface.h, whose `programs` is `order`. Return the name of its `Status`, and the cause."""
    machine = library().machine_create(ctypes.addressof(state))
    if not machine:
        return "no_memory", ""
    first_order = order.copy()  # The interpreter may sort the programs that have not started.

    def rerun(store_pc: int, round_number: int) -> tuple[str, bool]:
        order[:] = first_order
        library().machine_rewind(machine, store_pc, round_number)
        try:
            status = _run_to_end(machine)
        finally:
            differed = library().machine_restore(machine)
        if status == "no_memory":
            raise MemoryError("the executor ran out of memory; races=False or programs= needs less")
        return status, bool(differed)

    try:
        status = _run_to_end(machine)
        if state.suspect_count and status != "no_memory":
            return _judge_suspects(kernel, state, status, rerun)
        return status, _describe_fault(status, kernel, state)
    finally:
        library().machine_destroy(machine)


def _run_to_end(machine: int) -> str:
    status = "running"
    while status == "running":
        status = _STATUSES[library().machine_run(machine, _STEPS_PER_CALL)]
    return status


def _judge_suspects(
    kernel: AssembledKernel, state: Any, first_status: str, rerun: Callable[[int, int], tuple[str, bool]]
) -> tuple[str, str]:
    """Rerun a launch to see whether the races that may be harmless are so. csrc/contests.c explains these."""
    counts = STRUCTS["Counts"].from_buffer_copy(state.counts)
    first_fault = STRUCTS["Fault"].from_buffer_copy(state.fault)
    first_cause = _describe_fault(first_status, kernel, state)
    state.print = None
    state.output_count = 0

    def harm_of(store_pc: int) -> str:
        """What changes if the loads that race with this store, or with any if it is -1, come late."""
        if first_status != "done":
            if rerun(store_pc, 1)[0] != "done":
                return ""
            return f", and if the load is first, the launch fails at {kernel.sources[first_fault.pc]} [{first_cause}]"
        for round_number in range(1, _MAX_ROUNDS + 1):
            status, differed = rerun(store_pc, round_number)
            if status != "done":
                cause = _describe_fault(status, kernel, state)
                return f", and if the load is last, the launch fails at {kernel.sources[state.fault.pc]} [{cause}]"
            if differed:
                return ", and the result depends on which is first"
            if not state.needs_next_round:
                return ""
        return ", and which is first decides what else races"

    harm = harm_of(-1)
    suspects = state.suspects[: state.suspect_count]
    unrepeated = [each for at, each in enumerate(suspects) if not state.is_repeated[at]]
    # A launch that failed may have stopped before the storing warp came to its load.
    culprits = unrepeated if first_status == "done" else []
    if harm:
        culprits = unrepeated + suspects
        stores = dict.fromkeys(each.pc for each in culprits)
        for store_pc in stores if len(stores) > 1 else ():
            if own_harm := harm_of(store_pc):
                harm, culprits = own_harm, [each for each in culprits if each.pc == store_pc]
                break
    state.counts = counts
    state.fault = culprits[0] if culprits else first_fault
    return ("contest", _describe_fault("contest", kernel, state, harm)) if culprits else (first_status, first_cause)


def _coordinates(place: int, grid: Sequence[int]) -> tuple[int, ...]:
    """The coordinates of a program, from its position in the flattened grid."""
    rest, x = divmod(place, grid[0])
    z, y = divmod(rest, grid[1])
    return x, y, z


def _describe_fault(status: str, kernel: AssembledKernel, state: Any, harm: str = "") -> str:
    fault = state.fault
    kind = _OPCODES[kernel.steps[fault.pc].opcode].replace("_", " ")
    other_kind = _OPCODES[kernel.steps[fault.other_pc].opcode].replace("_", " ")
    other_source = kernel.sources[fault.other_pc]
    space = _SPACES[fault.space]
    access = f"thread {fault.thread}, {fault.bytes} bytes of {space} memory at {fault.address % 2**64:#x}"

    match status:
        case "stray":
            return f"{kind} out of bounds ({access})"
        case "misaligned":
            return f"misaligned {kind} ({access})"
        case "race":
            other = f"warp {fault.other_warp} of program {_coordinates(fault.other_program, state.grid)}"
            return (
                f"race in {space} memory: nothing orders this {kind} by warp {fault.thread // WARP_SIZE} "
                f"after the {other_kind} at {other_source} by {other} ({access})"
            )
        case "contest":
            return (
                f"race in global memory: nothing orders this {kind} by warp {fault.thread // WARP_SIZE} and the "
                f"{other_kind} at {other_source} by warp {fault.other_warp}{harm}; "
                f"put tl.debug_barrier() between them ({access})"
            )
        case "overwritten" if other_kind == "bulk store":
            return f"missing wait: the source of the bulk store at {other_source} was overwritten in flight ({access})"
        case "overwritten":
            return f"missing wait: an operand of a product was overwritten before this wait for it ({access})"
        case "in_flight":
            return f"missing wait: this {kind} meets the copy at {other_source}, which is still in flight ({access})"
        case "unfinished":
            return f"missing wait: this uses the result of the product at {other_source}, which is still in flight"
        case "bad_map":
            return f"invalid tensor descriptor in a {kind}: its base and strides must be multiples of 16 bytes"
        case "bad_corner":
            return f"misaligned {kind}: the offset in the last dimension must be a multiple of 16 bytes"
        case "lane_race":
            return f"race in {space} memory: two lanes store different values to one address ({access})"
        case "divergent" if fault.other_pc != fault.pc:
            return f"divergent barrier: thread {fault.thread} waits here, and others at {other_source}"
        case "divergent":
            return f"divergent {kind}: thread {fault.thread} waits here for threads that never come"
        case "assert":
            return f"device assert: {ctypes.string_at(fault.address).decode(errors='replace')}"
        case "livelock":
            return f"livelock: no program ended or reached new memory in max_steps={state.max_steps} instructions"
    return f"{status} in thread {fault.thread}"
