"""The sizes at which a key is checked. A CPU cannot run most keys whole, and one small size would hide most faults."""

import math
from collections.abc import Iterator

from tkernels.core import keys
from tkernels.core.keys import Key

# Products of a key's sizes: for a call with all of them shrunk alike, and for one that keeps one of them long.
_BALANCED, _LONG = 2**16, 2**19
# A size up to this is kept: it is a count or a small constant, and no length.
_SHORT = 16
# What the other sizes shrink to beside a long one, and what a kernel with fixed tiles may need them to be.
_BESIDE_LONG, _TILE = 4, 64
_LARGEST_WHOLE = 2**24


def _product(key: Key) -> int:
    return math.prod(value for value in key.values() if type(value) is int and value > 0)


def _lengths(key: Key) -> dict[str, int]:
    return {name: value for name, value in key.items() if type(value) is int and value > _SHORT}


def _distinct(candidates: list[Key]) -> list[Key]:
    return [key for at, key in enumerate(candidates) if key not in candidates[:at]]


def balanced(key: Key) -> list[Key]:
    """Small keys like `key`, in order of preference: an op may refuse some."""
    small = keys.shrink(key, _BALANCED)
    tiled = key | {name: max(int(small[name]), min(size, _TILE)) for name, size in _lengths(key).items()}
    return _distinct([small, *(each for each in (tiled, key) if _product(each) <= _LARGEST_WHOLE)])


def long_in_turn(key: Key) -> Iterator[tuple[str, list[Key]]]:
    """For each length, keys in which it alone stays long, and if the op allows it is odd.

    Whether the kernel spreads that length over programs or loops over it, it gets several blocks and a partial one.
    """
    for name, size in _lengths(key).items():
        candidates = []
        for beside in (_BESIDE_LONG, _TILE):
            rest = key | {other: min(length, beside) for other, length in _lengths(key).items()} | {name: 1}
            long = min(size, keys.bucket(max(_LONG // _product(rest), 8 * beside)))
            candidates += [rest | {name: (long - long // 8 - 2) | 1}, rest | {name: long}]
        yield name, _distinct([each for each in candidates if _product(each) <= _LARGEST_WHOLE])
