"""The sizes at which an example that is given as a key is checked.

A CPU cannot run most keys at their full size, and a single small size would hide most faults. So a key is checked once
with all its sizes shrunk alike, and then once for each size with only that size long.
"""

import math
from collections.abc import Iterator

from tkernels.core import keys
from tkernels.core.keys import Key

# Budgets for the product of a key's sizes.
_BALANCED_PRODUCT = 2**16
_LONG_PRODUCT = 2**19
_LARGEST_PRODUCT = 2**24

# A size above this is a *length*. A smaller one is a count or a small constant, and it is kept as it is.
_LARGEST_CONSTANT = 16
# While one length is long, the others shrink to this.
_SHORT_LENGTH = 4
# A kernel that has fixed tiles may refuse lengths below this.
_TILE_LENGTH = 64


def balanced(key: Key) -> list[Key]:
    """Keys like `key` with all sizes shrunk alike. They are in order of preference, because an op may refuse some."""
    small = keys.shrink(key, _BALANCED_PRODUCT)
    tiled = key | {name: max(int(small[name]), min(length, _TILE_LENGTH)) for name, length in _lengths(key).items()}
    return _distinct([small, *_affordable([tiled, key])])


def long_in_turn(key: Key) -> Iterator[tuple[str, list[Key]]]:
    """Yield the name of each length, with keys in which it alone stays long. Those in which it is odd are preferred.

    Whether a kernel spreads that length over programs or loops over it, it then gets several blocks and a partial one.
    """
    lengths = _lengths(key)
    for name, full_length in lengths.items():
        candidates = []
        for limit in (_SHORT_LENGTH, _TILE_LENGTH):
            shortened = key | {other: min(length, limit) for other, length in lengths.items()}
            affordable_length = _LONG_PRODUCT // _product(shortened | {name: 1})
            long_length = min(full_length, keys.bucket(max(affordable_length, 8 * limit)))
            odd_length = (long_length - long_length // 8 - 2) | 1
            candidates += [shortened | {name: odd_length}, shortened | {name: long_length}]
        yield name, _distinct(_affordable(candidates))


def _product(key: Key) -> int:
    return math.prod(value for value in key.values() if type(value) is int and value > 0)


def _lengths(key: Key) -> dict[str, int]:
    return {name: value for name, value in key.items() if type(value) is int and value > _LARGEST_CONSTANT}


def _affordable(candidates: list[Key]) -> list[Key]:
    return [key for key in candidates if _product(key) <= _LARGEST_PRODUCT]


def _distinct(candidates: list[Key]) -> list[Key]:
    return [key for position, key in enumerate(candidates) if key not in candidates[:position]]
