"""The CPU's hash table, which numbers ids in order of first appearance. Numbering and sampling both use it.

It has open addressing and linear probing. A slot holds a code plus one, or 0 if it is empty. The id itself is found at
`uniques[code]`, so no id has to be reserved to mean "empty".
"""

from typing import Any

from numba import types
from numpy import int64, uint32, uint64

from tkernels.cpu.compiling import inlined, vectorised
from tkernels.cpu.memory import Vector, on_stack, prefer_wide_vectors, prefetch

# numba's type of a table, and the annotation for one. `tables.new_table` makes one.
TABLE = types.uint32[::1]
Table = Any

MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(uint64, MULTIPLIERS)
_HALF_BITS = uint64(32)
# A table of more slots than this does not stay in the cache.
_CACHED_SLOTS = 2**17
# The ids are taken in blocks of this many.
_BLOCK = 256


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


@vectorised
def number_by_hash(ids: Vector, codes: Vector, uniques: Vector, found: Any, table: Table, salt: Any) -> Any:
    """Write the code of each id, append the new ids to `uniques`, and return how many ids `uniques` then holds.

    Args:
        codes: It may be `ids` itself.
        uniques: Whenever an id is looked up, it must have room for one more entry, even if that id is not new.
        found: How many ids `uniques` and `table` hold already.
        table: At least one of its slots must stay empty.
    """
    prefer_wide_vectors()
    homes = on_stack(_BLOCK, uint32(0))
    for first in range(0, len(ids), _BLOCK):
        # Each short loop does one thing for a whole block. So the hashes are vectorised, and many misses are in flight.
        count = min(_BLOCK, len(ids) - first)
        for at in range(count):
            homes[at] = home_slot(ids[first + at], salt, table)
        if len(table) > _CACHED_SLOTS:  # A lookup misses the cache twice: for its slot, and for the id that it names.
            for at in range(count):
                prefetch(table, homes[at])
            for at in range(count):
                prefetch(uniques, table[homes[at]])

        for at in range(count):
            # Append the id in case it is new. An empty slot then matches it, so new and known ids take the same path.
            node = ids[first + at]
            uniques[found] = node

            slot = uint64(homes[at])
            code = code_in(table, slot, found)
            while uniques[code] != node:
                slot = next_slot(table, slot)
                code = code_in(table, slot, found)

            table[slot] = code + 1
            codes[first + at] = code
            found += code == found  # Keep the appended id if it was new. An `if` here would often be mispredicted.
    return found
