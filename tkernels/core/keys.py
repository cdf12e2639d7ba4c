"""Keys: the coarse description of a call that a tuned config is stored under.

A key maps names to strings, which must match exactly (dtype, layout), and to ints, which are bucketed sizes.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch

Key: TypeAlias = dict[str, int | str | bool]


def bucket(size: int) -> int:
    """The power of two nearest to `size`. Sizes up to 4 are kept, because each of them behaves differently."""
    if size <= 4:
        return size
    return 1 << ((size * size).bit_length() // 2)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def dtype_named(name: object) -> torch.dtype:
    dtype = getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype


def as_key(values: Mapping[str, object]) -> Key:
    """A key from any arguments: ints are bucketed, and None, floats and dtypes become text."""
    return {
        name: bucket(value) if type(value) is int else value if type(value) is bool else str(value)
        for name, value in values.items()
    }


def check_key(key: object) -> None:
    if not isinstance(key, dict) or not all(
        isinstance(name, str) and isinstance(value, (int, str)) for name, value in key.items()
    ):
        raise ValueError(f"a key must map names to ints and strings, but is {key!r}")


def describe(key: Key) -> str:
    return " ".join(f"{name}={value}" for name, value in key.items())


def distance(first: Key, second: Key) -> float:
    """How many doublings apart the sizes are; infinite where anything else differs."""
    if first.keys() != second.keys():
        return math.inf
    doublings = 0.0
    for name, value in first.items():
        other = second[name]
        if type(value) is int and type(other) is int:
            doublings += abs(math.log2(max(value, 0.5)) - math.log2(max(other, 0.5)))
        elif value != other:
            return math.inf
    return doublings


def shrink(key: Key, limit: int) -> Key:
    """`key` with its largest sizes halved until the product of its sizes is at most `limit`."""
    sizes = {name: value for name, value in key.items() if type(value) is int and value > 4}
    kept = math.prod(value for value in key.values() if type(value) is int and 0 < value <= 4)
    while sizes and kept * math.prod(sizes.values()) > limit and max(sizes.values()) > 4:
        sizes[max(sizes, key=sizes.__getitem__)] //= 2
    return {**key, **sizes}
