"""The loops of `reindex` and `factorize`."""

from numba.types import int64

from tkernels.cpu.compiling import loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, is_dense, prefetch
from tkernels.ops.numbering.loops.hashing import TABLE, Table, number_by_hash

_AHEAD = 32


@loop(VECTOR, VECTOR, VECTOR, int64, TABLE, int64)
def number(ids: Vector, codes: Vector, uniques: Vector, found: int, table: Table, salt: int) -> int:
    if is_dense(ids) and is_dense(codes) and is_dense(uniques):
        return number_by_hash(as_dense(ids), as_dense(codes), as_dense(uniques), found, table, salt)
    return number_by_hash(ids, codes, uniques, found, table, salt)


@loop(VECTOR, VECTOR, VECTOR, int64, VECTOR)
def number_in_buffer(ids: Vector, codes: Vector, uniques: Vector, found: int, buffer: Vector) -> int:
    """`number` with each id's code at `buffer[id]`. At an id outside the buffer it stops, and returns `~found`."""
    for at in range(len(ids)):
        if at + _AHEAD < len(ids):
            prefetch(buffer, ids[at + _AHEAD])
        node = ids[at]
        if not 0 <= node < len(buffer):
            return ~found
        code = buffer[node]
        if not 0 <= code < found or uniques[code] != node:  # So a buffer that was left dirty does no harm.
            code = found
            uniques[found] = node
            buffer[node] = code
            found += 1
        codes[at] = code
    return found


@loop(VECTOR, int64, VECTOR)
def restore_buffer(uniques: Vector, found: int, buffer: Vector) -> None:
    for code in range(found):
        if code + _AHEAD < found:
            prefetch(buffer, uniques[code + _AHEAD])
        buffer[uniques[code]] = -1


@loop(VECTOR, VECTOR, VECTOR)
def repeat(codes: Vector, counts: Vector, repeated: Vector) -> bool:
    """Fill `repeated` with each code `counts` times, the codes starting over as they run out. False on bad counts."""
    filled = seed = 0
    for entry in range(len(counts)):
        count, code = counts[entry], codes[seed]
        if not 0 <= count <= len(repeated) - filled:
            return False
        for at in range(filled, filled + count):
            repeated[at] = code
        filled += count
        seed = seed + 1 if seed + 1 < len(codes) else 0
    return filled == len(repeated)
