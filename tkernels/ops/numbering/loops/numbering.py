"""The compiled loops of `reindex` and `factorize`. `on_cpu.py` calls them."""

from numba.types import UniTuple, int64

from tkernels.cpu.compiling import loop, stage, vectorised
from tkernels.cpu.memory import VECTOR, Vector, as_dense, is_dense, prefetch
from tkernels.ops.numbering.loops.hashing import TABLE, Table, number_by_hash

# How many ids ahead the loops prefetch.
_AHEAD = 32
# `repeat` writes this many entries at once.
_RUN = 16


@stage
def _number(ids: Vector, codes: Vector, uniques: Vector, found: int, table: Table, salt: int) -> int:
    """`number_by_hash`. It is compiled twice, so that contiguous int64 vectors get a faster copy."""
    if is_dense(ids) and is_dense(codes) and is_dense(uniques):
        return number_by_hash(as_dense(ids), as_dense(codes), as_dense(uniques), found, table, salt)
    return number_by_hash(ids, codes, uniques, found, table, salt)


@loop(VECTOR, VECTOR, VECTOR, int64, TABLE, int64)
def number(ids: Vector, codes: Vector, uniques: Vector, found: int, table: Table, salt: int) -> int:
    return _number(ids, codes, uniques, found, table, salt)


@loop(VECTOR, VECTOR, VECTOR, int64, VECTOR)
def number_in_buffer(ids: Vector, codes: Vector, uniques: Vector, found: int, buffer: Vector) -> int:
    """`number` without hashing: each id's code is kept at `buffer[id]`.

    It stops at an id that lies outside the buffer. It then returns `~found`, which is negative, but still tells the
    caller how many slots to restore.
    """
    for at in range(len(ids)):
        if at + _AHEAD < len(ids):
            prefetch(buffer, ids[at + _AHEAD])
        node = ids[at]
        if not 0 <= node < len(buffer):
            return ~found

        # A code is trusted only if it leads back to this id, so a buffer that did not hold -1 does no harm.
        code = buffer[node]
        if not 0 <= code < found or uniques[code] != node:
            code = found
            uniques[found] = node
            buffer[node] = code
            found += 1
        codes[at] = code
    return found


@loop(VECTOR, int64, VECTOR)
def restore_buffer(uniques: Vector, found: int, buffer: Vector) -> None:
    """Set the slots that `number_in_buffer` wrote back to -1."""
    for code in range(found):
        if code + _AHEAD < found:
            prefetch(buffer, uniques[code + _AHEAD])
        buffer[uniques[code]] = -1


@vectorised
def _write_runs(codes: Vector, counts: Vector, repeated: Vector) -> bool:
    filled = 0
    seed = 0
    for entry in range(len(counts)):
        count = counts[entry]
        code = codes[seed]
        if not 0 <= count <= len(repeated) - filled:
            return False

        # A loop of constant length is quicker than a short one. The next seeds overwrite what it writes too much.
        if count <= _RUN <= len(repeated) - filled:
            for at in range(_RUN):
                repeated[filled + at] = code
        else:
            for at in range(filled, filled + count):
                repeated[at] = code
        filled += count
        seed = seed + 1 if seed + 1 < len(codes) else 0
    return filled == len(repeated)


@stage
def _repeat(codes: Vector, counts: Vector, repeated: Vector) -> bool:
    if is_dense(repeated):
        return _write_runs(codes, counts, as_dense(repeated))
    return _write_runs(codes, counts, repeated)


@loop(VECTOR, VECTOR, VECTOR)
def repeat(codes: Vector, counts: Vector, repeated: Vector) -> bool:
    """Fill `repeated` as `repeat_interleave(codes, counts)` would. If there are more counts, the codes start over.

    It returns False if a count is negative, or if the counts do not sum to the length of `repeated`.
    """
    return _repeat(codes, counts, repeated)


@loop(UniTuple(VECTOR, 3), UniTuple(VECTOR, 4), TABLE, int64)
def reindex(inputs: tuple[Vector, ...], outputs: tuple[Vector, ...], table: Table, salt: int) -> int:
    """`number` and `repeat` for one edge type. It returns the number of nodes, or -1 for bad counts."""
    seeds, neighbors, counts = inputs
    seed_codes, src, dst, nodes = outputs
    found = _number(seeds, seed_codes, nodes, 0, table, salt)
    found = _number(neighbors, src, nodes, found, table, salt)
    return found if _repeat(seed_codes, counts, dst) else -1
