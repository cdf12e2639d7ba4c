"""The sizes at which an example is checked.

A CPU cannot run most keys at their full size, and a single small size would hide most faults. So a key is checked once
with all its sizes shrunk alike, and then once for each size with only that size long.

The sizes of an example that is a function have no names. They are changed by value: every 1024 becomes 1023, say.
"""

import math
from collections.abc import Collection, Iterator, Sequence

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
# A large example is cut down to this many elements of arguments and results, where its sizes allow.
_CUT_ELEMENTS = 2**20
# One of its sizes also runs at full length, if that needs no more elements than this.
_KEPT_ELEMENTS = 2**22

# Maps some sizes of a function's example to the sizes that replace them.
NewLengths = dict[int, int]


# An example that is a key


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
            # The next two are for an op that takes only multiples of something. They are no powers of two either.
            in_order = (odd_length, long_length * 7 // 8, long_length * 3 // 4, long_length)
            candidates += [shortened | {name: length} for length in in_order]
        yield name, _distinct(_affordable(candidates))


def _product(key: Key) -> int:
    return math.prod(value for value in key.values() if type(value) is int and value > 0)


def _lengths(key: Key) -> dict[str, int]:
    return {name: value for name, value in key.items() if type(value) is int and value > _LARGEST_CONSTANT}


def _affordable(candidates: list[Key]) -> list[Key]:
    return [key for key in candidates if _product(key) <= _LARGEST_PRODUCT]


def _distinct(candidates: list[Key]) -> list[Key]:
    return [key for position, key in enumerate(candidates) if key not in candidates[:position]]


# An example that is a function. Each list is in order of preference, because an op may refuse some sizes.


def one_step_shorter(length: int, lengths: Collection[int], ints: Collection[int]) -> list[NewLengths]:
    """For a size that cannot be odd: that size less one of its factors. `ints` are the call's int arguments."""
    powers_of_two = [2**power for power in range(1, length.bit_length())]
    factors = _factors_among([*powers_of_two, *lengths, *ints], length)
    return [each for factor in factors for each in _in_steps_of(factor, length, length - factor, lengths)]


def well_short(length: int, lengths: Collection[int], ints: Collection[int]) -> list[NewLengths]:
    """Sizes that leave much of their last block empty, whichever power of two that block is."""
    if length < 8:
        return []
    block = 1 << (length - 1).bit_length()
    if block * 3 // 4 >= length:
        block //= 2
    short = block * 5 // 8
    candidates = [{length: short + 1}, {length: short}, {length: block * 3 // 4}]
    for factor in _factors_among([*lengths, *ints], length):
        candidates += _in_steps_of(factor, length, max(short // factor, 1) * factor, lengths)
    return candidates


def with_smaller_factor(factor: int, lengths: Collection[int]) -> list[NewLengths]:
    """An int argument less one, such as the size of a group, with a size that stays the same multiple of it."""
    if factor <= 2 or factor in lengths:
        return []
    multiples = [length for length in lengths if length % factor == 0]
    return [{factor: factor - 1, length: length // factor * (factor - 1)} for length in multiples]


def cut_down(shapes: Sequence[Sequence[int]], lengths: Collection[int], *, kept: int | None) -> NewLengths | None:
    """Halve the longest of `lengths`, but never `kept`, until tensors of these shapes are small.

    Halving keeps most sizes multiples of what they were multiples of. Return None if it does not suffice.
    """
    new_lengths = {length: length for length in lengths if length != kept}

    def elements() -> int:
        return sum(math.prod(new_lengths.get(length, length) for length in shape) for shape in shapes)

    while elements() > _CUT_ELEMENTS and max(new_lengths.values(), default=0) >= 2 * _LARGEST_CONSTANT:
        longest = max(new_lengths, key=new_lengths.__getitem__)
        new_lengths[longest] //= 2

    changed = {old: new for old, new in new_lengths.items() if new != old}
    for old in changed:
        while changed[old] in changed:  # It would be replaced a second time.
            changed[old] = changed[old] * 3 // 4
    limit = _LARGEST_PRODUCT if kept is None else _KEPT_ELEMENTS
    return changed if changed and elements() <= limit else None


def _factors_among(numbers: Collection[int], length: int) -> list[int]:
    return sorted({number for number in numbers if 1 < number < length and length % number == 0})


def _in_steps_of(factor: int, old: int, new: int, lengths: Collection[int]) -> list[NewLengths]:
    """Change a multiple of `factor`. Another size may count its groups, so that is tried with and without a change."""
    groups = old // factor
    if groups in lengths and groups != new:
        return [{old: new}, {old: new, groups: new // factor}]
    return [{old: new}]
