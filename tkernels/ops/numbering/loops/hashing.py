"""The CPU's hash table, which numbers ids in order of first appearance. Numbering and sampling both use it.

It has open addressing and linear probing. A slot holds a code plus one, or 0 if it is empty. The id itself is found at
`uniques[code]`, so no id has to be reserved to mean "empty".
"""

from typing import Any

from numba import types
from numpy import int64, uint32, uint64

from tkernels.cpu.compiling import inlined
from tkernels.cpu.memory import Vector, prefetch

# numba's type of a table, and the annotation for one. `tables.new_table` makes one.
TABLE = types.uint32[::1]
Table = Any

MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(uint64, MULTIPLIERS)
_HALF_BITS = uint64(32)
# A table of more slots than this does not stay in the cache.
_CACHED_SLOTS = 2**17
# How many ids ahead the loop prefetches.
_AHEAD = 16


@inlined
def home_slot(node: Any, salt: Any, table: Table) -> Any:
    """The slot at which the search for an id starts. `salt` is `tables.SALT`."""
    mixed = uint64(node ^ salt) * _FIRST_MULTIPLIER
    mixed = (mixed ^ (mixed >> _HALF_BITS)) * _SECOND_MULTIPLIER
    # Scale the top 32 bits to the table's length. Unlike a remainder, this needs no division.
    return ((mixed >> _HALF_BITS) * uint64(len(table))) >> _HALF_BITS


@inlined
def code_in(table: Table, slot: Any, if_empty: Any) -> Any:
    """The code in a slot, or `if_empty`, which must be at least as large as every code in the table."""
    # Subtracting 1 turns an empty slot into the largest uint32, so there is no branch to mispredict.
    return min(int64(uint32(table[slot] - uint32(1))), if_empty)


@inlined
def next_slot(table: Table, slot: Any) -> Any:
    """The slot to try next. The first slot follows the last."""
    following = slot + uint64(1)
    return following if following < uint64(len(table)) else uint64(0)


@inlined
def number_by_hash(ids: Vector, codes: Vector, uniques: Vector, found: Any, table: Table, salt: Any) -> Any:
    """Write the code of each id, append the new ids to `uniques`, and return how many ids `uniques` then holds.

    Args:
        codes: It may be `ids` itself.
        uniques: Whenever an id is looked up, it must have room for one more entry, even if that id is not new.
        found: How many ids `uniques` and `table` hold already.
        table: At least one of its slots must stay empty.
    """
    prefetch_until = len(ids) - 2 * _AHEAD if len(table) > _CACHED_SLOTS else 0
    for at in range(len(ids)):
        if at < prefetch_until:  # A lookup misses the cache twice: for its slot, and for the id that the slot names.
            prefetch(table, home_slot(ids[at + 2 * _AHEAD], salt, table))
            prefetch(uniques, code_in(table, home_slot(ids[at + _AHEAD], salt, table), found))

        # Append the id in case it is new. An empty slot then matches it, so new and known ids take the same path.
        node = ids[at]
        uniques[found] = node

        slot = home_slot(node, salt, table)
        code = code_in(table, slot, found)
        while uniques[code] != node:
            slot = next_slot(table, slot)
            code = code_in(table, slot, found)

        table[slot] = code + 1
        codes[at] = code
        found += code == found  # Keep the appended id if it was new. An `if` here would often be mispredicted.
    return found
