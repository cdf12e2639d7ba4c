"""A key is the coarse description of a call under which a tuned config is stored.

It maps names to values. Strings, such as a dtype or a layout, must match exactly. Ints are sizes, each rounded to a
power of two. All the sizes that round to one power are called its *bucket*.
"""

import math
from collections.abc import Collection, Mapping
from typing import TypeAlias, TypeGuard

import torch

Key: TypeAlias = dict[str, int | str | bool]
# The field that lists which sizes are multiples of 16. Triton compiles other code for those.
MULTIPLES = "multiples-of-16"


def bucket(size: int) -> int:
    """The power of two nearest to `size`. Sizes up to 4 are kept, because each of them behaves differently."""
    if size <= 4:
        return size
    # Nearest by ratio, not by difference: the border between two buckets lies at the square root of 2.
    return 1 << ((size * size).bit_length() // 2)


def bucket_ends(size: int) -> tuple[int, int]:
    """The least and the greatest size in a bucket of 4 or more."""
    return max(math.isqrt(size * size // 2) + 1, 4), math.isqrt(2 * size * size)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def dtype_named(name: object) -> torch.dtype:
    dtype = getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype


def as_key(values: Mapping[str, object], exact: Collection[str] = ()) -> Key:
    """A key from any plain values. Sizes are bucketed, and all else must match exactly.

    A small integer is as likely a flag or a count as a size, so it is exact, like those named in `exact`.
    """
    sizes = {name: value for name, value in values.items() if name not in exact and is_size(value)}
    key: Key = {name: value if type(value) is bool else str(value) for name, value in values.items()}
    key |= {name: bucket(size) for name, size in sizes.items()}
    if sizes:
        key[MULTIPLES] = ",".join(name for name, size in sizes.items() if size % 16 == 0) or "none"
    return key


def is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 16


def check_key(key: object) -> None:
    if not isinstance(key, dict) or not all(
        isinstance(name, str) and isinstance(value, (int, str)) for name, value in key.items()
    ):
        raise ValueError(f"a key must map names to ints and strings, but is {key!r}")


def describe(key: Key) -> str:
    return " ".join(f"{name}={value}" for name, value in key.items())


def distance(first: Key, second: Key) -> float:
    """How far apart two keys are: the doublings between their sizes, plus 1 if other sizes are multiples of 16.

    It is infinite if the keys differ in anything else.
    """
    if first.keys() != second.keys():
        return math.inf
    doublings = 0.0
    for name, value in first.items():
        other = second[name]
        if type(value) is int and type(other) is int:
            doublings += abs(math.log2(max(value, 0.5)) - math.log2(max(other, 0.5)))
        elif value != other and name == MULTIPLES:
            doublings += 1
        elif value != other:
            return math.inf
    return doublings


def shrink(key: Key, limit: int) -> Key:
    """`key` with its largest sizes halved until the product of its sizes is at most `limit`."""
    sizes = {name: value for name, value in key.items() if type(value) is int and value > 4}
    small_product = math.prod(value for value in key.values() if type(value) is int and 0 < value <= 4)
    while sizes and small_product * math.prod(sizes.values()) > limit and max(sizes.values()) > 4:
        largest = max(sizes, key=sizes.__getitem__)
        sizes[largest] //= 2
    return {**key, **sizes}
