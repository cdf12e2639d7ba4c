"""Finds the results that are used, and lets short-lived values share registers.

PTX gives nearly every instruction a new register. With that many, a few warps would overflow the host's caches.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS

_FIRST_FREE = ENUMS["REG_FIRST_FREE"]
# The fields of a step that name the operands that it reads.
_READ_FIELDS = ("guard", "address", "members", "sources")


def mark_observed(steps: Any) -> None:
    """Flag each strong access whose result a step reads. Do this before registers are shared."""
    table = np.frombuffer(steps, np.dtype(STRUCTS["Instruction"]))
    strong = np.flatnonzero(table["flags"] >> ENUMS["FLAG_STRONG"] & 1)
    reads = np.column_stack([table[field] for field in _READ_FIELDS])
    is_read = np.isin(table["targets"][strong], reads[reads >= _FIRST_FREE]).any(axis=1)
    table["flags"][strong[is_read]] |= 1 << ENUMS["FLAG_OBSERVED"]


def share_registers(steps: Any, count: int) -> int:
    """Renumber the `count` registers in a C array of steps, and return how many are now needed.

    A register is shared only if all its uses lie in one basic block, and the first use writes it in every lane.
    So a register that may be read before it is written keeps its initial garbage.
    """
    table = np.frombuffer(steps, np.dtype(STRUCTS["Instruction"]))
    reads = np.column_stack([table[field] for field in _READ_FIELDS])
    operands = np.column_stack([reads, table["targets"]])

    # Each of these arrays has an element for each use of a register, in the order of the steps.
    pcs, columns = np.nonzero(operands >= _FIRST_FREE)
    uses = operands[pcs, columns]

    # From here on, each array has an element for each register that is used.
    registers, first_uses = np.unique(uses, return_index=True)
    first_pcs = pcs[first_uses]
    last_pc_by_number = np.zeros(count, np.int64)
    np.maximum.at(last_pc_by_number, uses, pcs)
    last_pcs = last_pc_by_number[registers]

    is_in_one_block = _basic_blocks(table, first_pcs) == _basic_blocks(table, last_pcs)
    is_written_first = columns[first_uses] >= reads.shape[1]
    is_unguarded = table["guard"][first_pcs] == ENUMS["REG_NONE"]
    is_shared = is_in_one_block & is_written_first & is_unguarded

    new_numbers = np.arange(count)
    unshared = registers[~is_shared]
    total = _FIRST_FREE + len(unshared)
    new_numbers[unshared] = range(_FIRST_FREE, total)
    total = _number_shared(new_numbers, total, registers[is_shared], first_pcs[is_shared], last_pcs[is_shared])

    for field in (*_READ_FIELDS, "targets"):
        is_register = table[field] >= 0  # A negative operand is a constant.
        table[field][is_register] = new_numbers[table[field][is_register]]
    return total


def _basic_blocks(table: NDArray[Any], pcs: NDArray[Any]) -> NDArray[np.intp]:
    """The number of the basic block of each of these steps. A block begins after a branch, and at its destination."""
    branches = np.flatnonzero(table["opcode"] == ENUMS["OP_BRANCH"])
    starts = np.sort(np.concatenate([branches + 1, table["offset"][branches]]))
    return np.searchsorted(starts, pcs, side="right")


def _number_shared(
    new_numbers: NDArray[Any], total: int, registers: NDArray[Any], first_pcs: NDArray[Any], last_pcs: NDArray[Any]
) -> int:
    """Fill in the new numbers of the shared registers by a linear scan, from `total` on. Return the new total."""
    # Within one step the starts sort before the ends, so a step's target never takes the register of its source.
    starts = [(pc, False, register) for pc, register in zip(first_pcs, registers, strict=True)]
    ends = [(pc, True, register) for pc, register in zip(last_pcs, registers, strict=True)]

    free: list[int] = []
    for _, is_end, register in sorted(starts + ends):
        if is_end:
            free.append(new_numbers[register])
        elif free:
            new_numbers[register] = free.pop()
        else:
            new_numbers[register] = total
            total += 1
    return total
