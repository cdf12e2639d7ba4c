"""Letting short-lived values share registers.

PTX gives nearly every instruction a new register. Kept so, a few warps' registers overflow the host's caches.
"""

from typing import Any

import numpy as np

from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS

_FIRST_FREE = ENUMS["REG_FIRST_FREE"]


def share_registers(steps: Any, count: int) -> int:
    """Renumber the registers in a C array of steps, and return how many are left.

    A register is shared only if it lives within one straight run of steps, which begins by writing it in every lane.
    So one that may be read before it is written keeps its garbage.
    """
    table = np.frombuffer(steps, np.dtype(STRUCTS["Instruction"]))
    read = np.column_stack([table[field] for field in ("guard", "address", "members", "sources")])
    operands = np.column_stack([read, table["targets"]])
    pcs, columns = np.nonzero(operands >= _FIRST_FREE)
    used, first_uses = np.unique(operands[pcs, columns], return_index=True)
    first, last = pcs[first_uses], np.zeros(count, np.int64)
    np.maximum.at(last, operands[pcs, columns], pcs)

    branches = np.flatnonzero(table["opcode"] == ENUMS["OP_BRANCH"])
    run_starts = np.sort(np.concatenate([branches + 1, table["offset"][branches]]))
    is_local = np.searchsorted(run_starts, first, "right") == np.searchsorted(run_starts, last[used], "right")
    is_shared = is_local & (columns[first_uses] >= read.shape[1]) & (table["guard"][first] == ENUMS["REG_NONE"])

    numbers, total = np.arange(count), _FIRST_FREE + int((~is_shared).sum())
    numbers[used[~is_shared]] = range(_FIRST_FREE, total)
    births = [(pc, False, register) for pc, register in zip(first[is_shared], used[is_shared], strict=True)]
    free: list[int] = []
    for _, dies, register in sorted([*births, *((last[register], True, register) for *_, register in births)]):
        if dies:
            free.append(numbers[register])
        elif free:
            numbers[register] = free.pop()
        else:
            numbers[register], total = total, total + 1
    for field in ("guard", "address", "members", "sources", "targets"):
        is_register = table[field] >= 0
        table[field][is_register] = numbers[table[field][is_register]]
    return total
