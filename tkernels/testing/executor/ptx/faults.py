"""Puts the fault at which the C interpreter stopped into words."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tkernels.testing.executor.ptx.assembling import WARP_SIZE, AssembledKernel
from tkernels.testing.executor.ptx.native import names_in_enum

_OPCODES = names_in_enum("OP")
_SPACES = names_in_enum("SPACE")


def coordinates(place: int, grid: Sequence[int]) -> tuple[int, ...]:
    """The coordinates of a program, from its position in the flattened grid."""
    rest, x = divmod(place, grid[0])
    z, y = divmod(rest, grid[1])
    return x, y, z


def describe_fault(status: str, kernel: AssembledKernel, state: Any, harm: str = "") -> str:
    """`state` is a `Launch` of interface.h. `harm` says what a race between the warps of one program changes."""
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
            other = f"warp {fault.other_warp} of program {coordinates(fault.other_program, state.grid)}"
            return (
                f"race in {space} memory: nothing orders this {kind} by warp {fault.thread // WARP_SIZE} "
                f"after the {other_kind} at {other_source} by {other} ({access}); "
                "if that is meant, name the kernel in --allow-race or allow_races="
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
