"""Searching sorted tables inside a kernel.

There are three methods, for a tuner to choose among: `binary` halves the range with loads that hit L1; `tree` first
walks the top levels in shared memory, where scattered reads are cheap; `count` compares with every boundary.
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.casts import promoted, widened
from tkernels.language.definitions import Value, Values, device_function


def method_arguments(method: str, longest: int, values_per_table: int) -> tuple[bool, int]:
    """The constexprs COUNTS and TREE_LEVELS of `count_below`, for the method "binary", "tree" or "count".

    `values_per_table` is how many values of one tile share a table. A tree gets no more nodes than that.
    """
    levels = min(longest.bit_length(), values_per_table.bit_length() - 1) if method == "tree" else 0
    return method == "count", levels


@device_function
def _is_below(boundary: Value, values: Value, RIGHT: tl.constexpr) -> Value:
    # This is False for a NaN boundary, so NaN lies above every number.
    return boundary <= values if RIGHT else boundary < values


@device_function
def _boundary(table: Values, number: Value, COMMON: tl.constexpr) -> Value:
    """Boundary `number`, counted from 1. Past the end it is the last one, which keeps the order with no padding."""
    table_ptrs, stride, length = table
    return widened(promoted(tl.load(table_ptrs + (tl.minimum(number, length) - 1) * stride, mask=length > 0), COMMON))


@device_function
def count_below(
    values: Value,
    table: Values,
    tile_tables: Values,
    longest: Value,
    COMMON: tl.constexpr,
    RIGHT: tl.constexpr,
    COUNTS: tl.constexpr,
    TREE_LEVELS: tl.constexpr,
    AXIS: tl.constexpr,
) -> Value:
    """For each value, how many boundaries of its table lie below it: the result of `torch.searchsorted`.

    A NaN value gets the table's length. NaNs at the end of a table lie above every number, as in NumPy. An unsorted
    table gives some count from 0 to its length. Every lane reads its table, so masked lanes need a valid one too.

    Args:
        values: A 2-D tile, flattened row by row. Triton 3.6 would lay a 2-D block out with its lanes down the rows.
        table: `(pointers, stride, length)` of each value's ascending table. Pointers and lengths have the shape of
            `values`, and the stride is in elements.
        tile_tables: The same once for each table of the tile, as 2-D blocks of size 1 along AXIS.
        longest: A scalar that no length exceeds. The result has its dtype, which must hold every offset in a table.
        COMMON: The dtype in which values and boundaries are compared.
        RIGHT: Also count the boundaries that equal the value.
        COUNTS: Compare with every boundary. `method_arguments` gives this and TREE_LEVELS.
        TREE_LEVELS: How many halvings read shared memory, before the rest read the table itself.
        AXIS: The axis of the tile along which values share a table: 1 for a table a row, 0 for a table a column.
    """
    values = widened(promoted(values, COMMON))
    found = tl.full(values.shape, 0, longest.dtype)
    if COUNTS:
        remaining = longest
        while remaining > 0:
            found += _is_below(_boundary(table, remaining, COMMON), values, RIGHT).to(longest.dtype)
            remaining -= 1
    else:
        # The tree narrows the answer to one of 2^TREE_LEVELS equal spans.
        span = (longest + (1 << TREE_LEVELS)) >> TREE_LEVELS
        if TREE_LEVELS > 0:
            found = _walk_tree(values, tile_tables, span, COMMON, RIGHT, TREE_LEVELS, AXIS).to(longest.dtype) * span
        while span > 1:
            half = span >> 1
            found += tl.where(_is_below(_boundary(table, found + half, COMMON), values, RIGHT), half, 0)
            span -= half
    found = tl.minimum(found, table[2])
    if values.dtype.is_floating():
        found = tl.where(values == values, found, table[2])
    return found


@device_function
def _walk_tree(
    values: Value,
    tables: Values,
    span: Value,
    COMMON: tl.constexpr,
    RIGHT: tl.constexpr,
    LEVELS: tl.constexpr,
    AXIS: tl.constexpr,
) -> Value:
    """Which of the 2^LEVELS spans of its table each value lies in."""
    # Each level is a block of its own, because `tl.gather` copies its whole source to shared memory.
    table_ptrs, strides, lengths = tables
    strides, _ = tl.broadcast(strides, lengths)
    TABLES: tl.constexpr = table_ptrs.shape[1 - AXIS]
    lane = tl.arange(0, values.shape[0])
    # All levels are loaded before the walk, so that their latencies overlap and do not sit between its barriers.
    tree = ()
    for level in tl.static_range(LEVELS):
        node = tl.expand_dims(tl.arange(0, 1 << level), 1 - AXIS)
        number = ((2 * node + 1) << (LEVELS - 1 - level)).to(span.dtype) * span
        flat_tables = (_flat(table_ptrs, number), _flat(strides, number), _flat(lengths, number))
        nodes = _boundary(flat_tables, _flat(number, lengths), COMMON)
        tree = tree + (nodes,)  # type: ignore[assignment]  # noqa: RUF005
    path = tl.full(values.shape, 0, tl.int32)
    for level in tl.static_range(LEVELS):
        if AXIS == 0:  # noqa: SIM108
            place = path * TABLES + lane % TABLES
        else:
            place = ((lane // (values.shape[0] // TABLES)) << level) + path
        met = tl.gather(tree[level], place, 0)
        path = 2 * path + _is_below(met, values, RIGHT).to(tl.int32)
    return path


@device_function
def _flat(block: Value, other: Value) -> Value:
    """`block`, broadcast with `other` and flattened. A 2-D load would give a thread many tables, and spill."""
    block, _ = tl.broadcast(block, other)
    return tl.reshape(block, (block.numel,))


@device_function
def search_sorted(table_ptr: Value, length: Value, values: Value, RIGHT: tl.constexpr) -> Value:
    """`torch.searchsorted` of a block of values in one contiguous table, which is compared in the values' dtype.

    `table_ptr` may also be a block of pointers, with a table of `length` boundaries for each value.
    """
    zeros = tl.full(values.shape, 0, tl.int32)
    longest = tl.full((), 0, tl.int32) + length
    table = (table_ptr + zeros, 1, zeros + longest)
    return count_below(values, table, table, longest, values.dtype, RIGHT, False, 0, 0)
