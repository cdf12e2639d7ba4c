"""The random numbers of `tkernels.ops.sampling.draws`, which defines them, as functions that the loops can call."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import uint64

from tkernels.cpu.compiling import inlined
from tkernels.ops.sampling import draws

_GAMMA = uint64(draws.GAMMA)
_FIRST_MULTIPLIER = uint64(draws.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = uint64(draws.SECOND_MULTIPLIER)


@inlined
def step(state: Any, index: Any) -> Any:
    """Output number `index` of SplitMix64, started from `state`."""
    z = uint64(state) + uint64(index + 1) * _GAMMA
    z = (z ^ (z >> uint64(30))) * _FIRST_MULTIPLIER
    z = (z ^ (z >> uint64(27))) * _SECOND_MULTIPLIER
    return z ^ (z >> uint64(31))


@intrinsic
def below(typing: Any, word: Any, bound: Any) -> Any:
    """An integer in `[0, bound)`: the high half of `word * bound`. numba has no 128-bit type, so this emits LLVM IR."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.uint64, types.int64), emit


@inlined
def uniform(word: Any) -> Any:
    """A float64 strictly between 0 and 1."""
    return ((word >> uint64(12)) + 0.5) * 2.0**-52
