"""One launch of a decoded kernel: handing it to the C interpreter, and putting a fault into words."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.testing import memory
from tkernels.testing.executor.ptx.assembling import WARP_SIZE, Program
from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS, library
from tkernels.testing.executor.ptx.printing import vprintf

MAX_STEPS = 5_000_000
# Python sees Ctrl-C only between calls.
_STEPS_A_CALL = 1_000_000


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
    source: str
    program: tuple[int, ...]
    is_assert: bool


def _names(prefix: str) -> dict[int, str]:
    return {value: name.removeprefix(prefix).lower() for name, value in ENUMS.items() if name.startswith(prefix)}


_OPCODES, _SPACES, _STATUSES = _names("OP_"), _names("SPACE_"), _names("STATUS_")


def _coordinates(place: int, grid: Sequence[int]) -> tuple[int, ...]:
    return place % grid[0], place // grid[0] % grid[1], place // (grid[0] * grid[1])


def _cause(status: str, program: Program, state: Any) -> str:
    fault = state.fault
    kind, other_kind = (_OPCODES[program.steps[pc].opcode].replace("_", " ") for pc in (fault.pc, fault.other_pc))
    space, other_source = _SPACES[fault.space], program.sources[fault.other_pc]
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
        case "in_flight" if kind == "wait":
            return f"missing wait: an operand of a product was overwritten before this wait for it ({access})"
        case "in_flight":
            return f"missing wait: this {kind} meets the copy at {other_source}, which is still in flight ({access})"
        case "unfinished":
            return f"missing wait: this uses the result of the product at {other_source}, which is still in flight"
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


def _regions(program: Program, tensors: Sequence[torch.Tensor]) -> tuple[Any, list[NDArray[np.int64]]]:
    """The C array of regions, and the arrays that it points to."""
    regions, dims = [], []
    origins: dict[int, int] = {}
    for tensor in (*tensors, *map(torch.from_numpy, program.global_variables)):
        if tensor.numel():
            region = memory.Region(tensor)
            dims.append(np.array(region.dims, np.int64))
            # torch aligns a CPU allocation to half a line, and a GPU one to whole lines.
            origin = tensor.untyped_storage().data_ptr() // 64 * 64
            shift = origins.setdefault(origin, len(origins) * (2**40 + 2**26) - origin)
            regions.append((region.start, region.end, region.itemsize, len(region.dims), dims[-1].ctypes.data, shift))
    return (STRUCTS["Region"] * len(regions))(*regions), dims


def _run_to_end(state: Any) -> str:
    interpreter = library()
    machine, status = interpreter.machine_create(ctypes.addressof(state)), "running"
    if not machine:
        return "no_memory"
    try:
        while status == "running":
            status = _STATUSES[interpreter.machine_run(machine, _STEPS_A_CALL)]
    finally:
        interpreter.machine_destroy(machine)
    return status


def launch(
    program: Program,
    grid: Sequence[int],
    parameters: Sequence[int],
    tensors: Sequence[torch.Tensor],
    *,
    outputs: Sequence[memory.Output] = (),
    places: NDArray[np.int64] | None = None,
    seed: int = 0,
    races: bool = True,
    max_steps: int = MAX_STEPS,
) -> tuple[Counts, Fault | None]:
    """Run a kernel until it ends or faults.

    Args:
        program: The kernel.
        grid: Its three sizes.
        parameters: The bits of each parameter.
        tensors: All the memory that it may touch.
        outputs: Told which of their bytes are written.
        places: The programs to run, by their places in the grid with axis 0 fastest. All of them by default.
        seed: Fixes the schedule, and the garbage in registers and shared memory.
        races: Whether to look for races.
        max_steps: The warp instructions without progress that count as a livelock.
    """
    constant_memory = ctypes.create_string_buffer(program.constant_memory)
    for place, bits in zip(program.parameters, parameters, strict=True):
        size = place.stop - place.start
        constant_memory[place] = (bits % 256**size).to_bytes(size, "little")
    randomness = np.random.default_rng(seed)
    order = randomness.permutation(np.arange(grid[0] * grid[1] * grid[2]) if places is None else places)
    regions, _dims = _regions(program, tensors)
    spans = [
        (each.tensor.data_ptr(), each.tensor.data_ptr() + each.written.size, each.written.ctypes.data)
        for each in outputs
    ]
    written = (STRUCTS["Output"] * len(spans))(*spans)
    state = STRUCTS["Launch"](
        code=ctypes.addressof(program.steps),
        constants=program.constants.ctypes.data,
        constant_memory=ctypes.addressof(constant_memory),
        constant_bytes=len(program.constant_memory),
        registers=program.registers,
        threads=program.threads,
        shared_bytes=program.shared_bytes,
        local_bytes=program.local_bytes,
        grid=tuple(grid),
        regions=ctypes.addressof(regions),
        region_count=len(regions),
        outputs=ctypes.addressof(written),
        output_count=len(written),
        programs=order.ctypes.data,
        program_count=len(order),
        seed=int(randomness.integers(2**63)),
        max_steps=min(max_steps, 2**63 - 1),
        checks_races=races,
        print=ctypes.cast(vprintf, ctypes.c_void_p),
    )
    status = _run_to_end(state)
    if status == "no_memory":
        raise MemoryError(f"{program.name}: the executor ran out of memory; races=False or programs= needs less")
    counts = Counts(*(getattr(state.counts, field.name) for field in fields(Counts)))
    if status == "done":
        return counts, None
    where = program.sources[state.fault.pc], _coordinates(state.fault.program, grid)
    return counts, Fault(_cause(status, program, state), *where, is_assert=status == "assert")
