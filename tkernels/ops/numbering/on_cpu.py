"""`factorize` and `reindex` on a CPU. This allocates the outputs and calls the compiled loops in `loops/`.

The arguments have already passed their shape rules.
"""

from collections.abc import Sequence

from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import Vector, keep_heap_for, new_output, new_vector, part, vector
from tkernels.ops.numbering.tables import SALT, new_table

# At most, for the outputs and the table.
_BYTES_AN_ID = 40

# Vectors of ids that are numbered one after another, each with the vector that gets its codes.
IdsAndCodes = list[tuple[Vector, Vector]]


def factorize(ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """`(codes, uniques, found)`. `uniques` is as long as `ids`, but only its first `found` entries are written."""
    length = ids.numel()
    keep_heap_for(_BYTES_AN_ID * length)
    flat_ids = ids if ids.ndim == 1 else ids.reshape(-1)
    codes = new_output(ids, length if ids.ndim == 1 else ids.shape)  # Passing a shape costs more than a length.
    uniques = new_output(ids, length)

    number = loops("numbering", "numbering").number
    found = number(vector(flat_ids), new_vector(codes), new_vector(uniques), 0, new_table(length), SALT)
    return codes, uniques, found


def reindex_one_type(x: Tensor, neighbors: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The result of `tkernels.reindex` for the usual call, from one compiled call. It is None for bad counts."""
    seeds, edges = x.numel(), neighbors.numel()
    ids = seeds + edges
    keep_heap_for(_BYTES_AN_ID * ids)
    src, dst, nodes = new_output(x, edges), new_output(x, edges), new_output(x, ids)
    inputs = (vector(x), vector(neighbors), vector(count))
    outputs = (new_vector(x.new_empty(seeds)), new_vector(src), new_vector(dst), new_vector(nodes))
    found = loops("numbering", "numbering").reindex(inputs, outputs, new_table(ids), SALT)
    return None if found < 0 else (src, dst, nodes.resize_(found))


def reindex(
    x: Tensor, neighbors: Sequence[Tensor], count: Tensor, buffer: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, int] | None:
    """`(src, dst, nodes, found)`, or None for bad counts or ids. Only the first `found` of `nodes` are written.

    `count` holds the counts of all edge types, one type after another.
    """
    edges = sum(map(Tensor.numel, neighbors))
    keep_heap_for(_BYTES_AN_ID * (x.numel() + edges))
    src = new_output(x, edges)
    dst = new_output(x, edges)
    nodes = new_output(x, x.numel() + edges)

    seed_codes = new_vector(x.new_empty(x.numel()))
    counts = vector(count)
    src_codes = new_vector(src)
    dst_codes = new_vector(dst)
    uniques = new_vector(nodes)

    # Each edge type has its own stretch of `count`, `src` and `dst`.
    to_number = [(vector(x), seed_codes)]
    to_repeat = []
    counts_per_type = count.numel() // len(neighbors)
    first_edge = 0
    for edge_type, ids in enumerate(neighbors):
        length = ids.numel()
        own_counts = part(counts, edge_type * counts_per_type, counts_per_type)
        to_number.append((vector(ids), part(src_codes, first_edge, length)))
        to_repeat.append((own_counts, part(dst_codes, first_edge, length)))
        first_edge += length

    found = _number_by_hash(to_number, uniques) if buffer is None else _number_in_buffer(to_number, uniques, buffer)
    if found < 0:
        return None

    for own_counts, own_dst in to_repeat:
        if not loops("numbering", "numbering").repeat(seed_codes, own_counts, own_dst):
            return None
    return src, dst, nodes, found


def _number_by_hash(to_number: IdsAndCodes, uniques: Vector) -> int:
    """Write the codes and `uniques`, and return the number of unique ids."""
    most_ids = uniques[1]  # The vector's length.
    table = new_table(most_ids)
    found = 0
    for ids, codes in to_number:
        found = loops("numbering", "numbering").number(ids, codes, uniques, found, table, SALT)
    return found


def _number_in_buffer(to_number: IdsAndCodes, uniques: Vector, buffer: Tensor) -> int:
    """`_number_by_hash` with the caller's buffer as the table. The result is negative if an id lies outside it."""
    compiled = loops("numbering", "numbering")
    slots = vector(buffer)
    found = 0
    try:
        for ids, codes in to_number:
            found = compiled.number_in_buffer(ids, codes, uniques, found, slots)
            if found < 0:
                break
        written = found if found >= 0 else ~found
        compiled.restore_buffer(uniques, written, slots)
    except BaseException:  # An interrupt may come before `found` is assigned, so the written slots are not known.
        buffer.data.fill_(-1)
        raise
    return found
