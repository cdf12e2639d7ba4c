"""`reindex` and `factorize` on CPU tensors that have passed their shape rules."""

from collections.abc import Sequence

from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import Vector, new_vector, part, vector
from tkernels.ops.numbering.tables import SALT, new_table

IdsAndCodes = list[tuple[Vector, Vector]]


def factorize(ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """The codes, room for as many uniques as there are ids, and how many of those were written."""
    length, is_flat = ids.numel(), ids.ndim == 1
    codes, uniques = ids.new_empty(length) if is_flat else ids.new_empty(ids.shape), ids.new_empty(length)
    flat = vector(ids if is_flat else ids.reshape(-1))
    found = loops("numbering", "numbering").number(
        flat, new_vector(codes), new_vector(uniques), 0, new_table(length), SALT
    )
    return codes, uniques, found


def _number_by_hash(pieces: IdsAndCodes, uniques: Vector) -> int:
    found, table = 0, new_table(uniques[1])
    for ids, codes in pieces:
        found = loops("numbering", "numbering").number(ids, codes, uniques, found, table, SALT)
    return found


def _number_in_buffer(pieces: IdsAndCodes, uniques: Vector, buffer: Tensor) -> int:
    """Negative if an id lies outside the buffer."""
    compiled, slots, found = loops("numbering", "numbering"), vector(buffer), 0
    try:
        for ids, codes in pieces:
            found = compiled.number_in_buffer(ids, codes, uniques, found, slots)
            if found < 0:
                break
        compiled.restore_buffer(uniques, max(found, ~found), slots)
    except BaseException:  # An interrupt, which may have come before `found` was assigned.
        buffer.data.fill_(-1)
        raise
    return found


def reindex(
    x: Tensor, neighbors: Sequence[Tensor], count: Tensor, buffer: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, int] | None:
    """`src`, `dst`, room for as many nodes as there are ids, and how many were written. None for bad counts or ids."""
    seeds, seed_codes, counts = vector(x), new_vector(x.new_empty(x.numel())), vector(count)
    edges = sum(map(Tensor.numel, neighbors))
    src, dst, nodes = x.new_empty(edges), x.new_empty(edges), x.new_empty(x.numel() + edges)
    sources, targets, uniques = new_vector(src), new_vector(dst), new_vector(nodes)
    pieces, repeats, start, entries = [(seeds, seed_codes)], [], 0, count.numel() // len(neighbors)
    for edge_type, ids in enumerate(neighbors):
        length = ids.numel()
        pieces.append((vector(ids), part(sources, start, length)))
        repeats.append((part(counts, edge_type * entries, entries), part(targets, start, length)))
        start += length
    found = _number_by_hash(pieces, uniques) if buffer is None else _number_in_buffer(pieces, uniques, buffer)
    if found < 0:
        return None
    for own_counts, own_targets in repeats:
        if not loops("numbering", "numbering").repeat(seed_codes, own_counts, own_targets):
            return None
    return src, dst, nodes, found


def padded(uniques: Tensor, found: int) -> tuple[Tensor, Tensor]:
    """As the ops give them: zeros after the uniques, and their number as a tensor."""
    uniques[found:] = 0
    return uniques, uniques.new_full((), found)
