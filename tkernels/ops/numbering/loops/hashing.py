"""The hash table that numbers ids in order of first appearance.

A slot holds a code plus one, or 0 if it is empty. The id itself is `uniques[code]`, so no id is reserved.
"""

from typing import Any

from numba import types
from numpy import int64, uint32, uint64

from tkernels.cpu.compiling import inlined
from tkernels.cpu.memory import Vector, prefetch

TABLE = types.uint32[::1]
Table = Any

MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_FIRST, _SECOND = map(uint64, MULTIPLIERS)
_HALF = uint64(32)
# A table of more slots than this does not stay in the cache.
_CACHED_SLOTS = 2**17
_AHEAD = 16


@inlined
def home_slot(node: Any, salt: Any, table: Table) -> Any:
    """The salt is a secret of the process, so ids cannot be chosen to collide. No result depends on it."""
    mixed = uint64(node ^ salt) * _FIRST
    mixed = (mixed ^ (mixed >> _HALF)) * _SECOND
    return ((mixed >> _HALF) * uint64(len(table))) >> _HALF


@inlined
def code_in(table: Table, slot: Any, if_empty: Any) -> Any:
    """An empty slot wraps round to the largest number, so there is no branch to mispredict."""
    return min(int64(uint32(table[slot] - uint32(1))), if_empty)


@inlined
def next_slot(table: Table, slot: Any) -> Any:
    following = slot + uint64(1)
    return following if following < uint64(len(table)) else uint64(0)


@inlined
def number_by_hash(ids: Vector, codes: Vector, uniques: Vector, found: Any, table: Table, salt: Any) -> Any:
    """Write the codes of `ids`, append the new ones to the `found` in `uniques`, and return how many it then holds.

    `uniques` needs room for one more than `found` at every id, and the table a slot that stays empty. `codes` may be
    `ids` itself.
    """
    prefetch_until = len(ids) - 2 * _AHEAD if len(table) > _CACHED_SLOTS else 0
    for at in range(len(ids)):
        if at < prefetch_until:
            prefetch(table, home_slot(ids[at + 2 * _AHEAD], salt, table))
            prefetch(uniques, code_in(table, home_slot(ids[at + _AHEAD], salt, table), found))
        node = ids[at]
        uniques[found] = node  # With this an empty slot matches, and a new id takes the same path as a known one.
        slot = home_slot(node, salt, table)
        code = code_in(table, slot, found)
        while uniques[code] != node:
            slot = next_slot(table, slot)
            code = code_in(table, slot, found)
        table[slot] = code + 1
        codes[at] = code
        found += code == found
    return found
