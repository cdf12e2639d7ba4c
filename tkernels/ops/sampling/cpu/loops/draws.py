"""The random words of `sampling.draws`, which defines them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import uint64

from tkernels.cpu.compiling import inlined
from tkernels.ops.sampling import draws

_GAMMA, _FIRST, _SECOND = map(uint64, (draws.GAMMA, draws.FIRST_MULTIPLIER, draws.SECOND_MULTIPLIER))


@inlined
def step(state: Any, index: Any) -> Any:
    z = uint64(state) + uint64(index + 1) * _GAMMA
    z = (z ^ (z >> uint64(30))) * _FIRST
    z = (z ^ (z >> uint64(27))) * _SECOND
    return z ^ (z >> uint64(31))


@intrinsic
def below(typing: Any, word: Any, bound: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.uint64, types.int64), emit


@inlined
def uniform(word: Any) -> Any:
    return ((word >> uint64(12)) + 0.5) * 2.0**-52
