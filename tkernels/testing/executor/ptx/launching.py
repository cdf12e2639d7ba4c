"""Runs an assembled kernel in the C interpreter, and returns its counts, and its fault if there is one."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.testing import memory
from tkernels.testing.executor.ptx.assembling import AssembledKernel
from tkernels.testing.executor.ptx.faults import coordinates
from tkernels.testing.executor.ptx.native import STRUCTS, enumerator
from tkernels.testing.executor.ptx.printing import vprintf
from tkernels.testing.executor.ptx.rerunning import run_and_judge

MAX_STEPS = 5_000_000
# Of the other dtypes, only the width matters.
_FLOAT_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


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
    poison: bool = True,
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
        poison: Whether to poison each result that depends on unwritten memory.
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
        checks_poison=poison,
        print=ctypes.cast(vprintf, ctypes.c_void_p),
    )
    regions = _Regions(state, [*tensors, *map(torch.from_numpy, kernel.global_variables)], reach)

    status, cause = run_and_judge(kernel, state, order)
    if regions.error is not None:
        raise regions.error
    if written is not None:
        written += regions.written()
    counts = Counts(*(getattr(state.counts, field.name) for field in fields(Counts)))
    if status == "done":
        return counts, None
    fault = Fault(
        cause=cause,
        source=kernel.sources[state.fault.pc],
        program=coordinates(state.fault.program, grid),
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
        c_region = STRUCTS["Region"](
            start=region.start,
            end=region.end,
            itemsize=region.itemsize,
            dim_count=len(region.dims),
            dims=dims.ctypes.data,
            shift=shift,
            type=_element_type(tensor.dtype),
            is_bool=tensor.dtype == torch.bool,
        )
        regions.append(c_region)
    return (STRUCTS["Region"] * len(regions))(*regions), all_dims


def _element_type(dtype: torch.dtype) -> int:
    """The `Type` of interface.h for a dtype, or for its real part."""
    real = dtype.to_real()
    return enumerator("TYPE", _FLOAT_TYPES.get(real, f"u{8 * real.itemsize}"))


def _c_outputs(outputs: Sequence[memory.Output]) -> Any:
    """A C array with an `Output` for each of these. The interpreter writes straight into their flags."""
    items = []
    for output in outputs:
        start = output.tensor.data_ptr()
        items.append((start, start + output.written.size, output.written.ctypes.data))
    return (STRUCTS["Output"] * len(items))(*items)
