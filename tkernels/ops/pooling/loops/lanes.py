"""A short row of float32 that a loop keeps in registers. numba would keep an array of them in memory."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from tkernels.cpu.memory import VECTOR, pointer_to

# For annotations.
Lanes = Any


class _LanesType(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"tkernels_lanes{count}")
        self.in_llvm = ir.VectorType(ir.FloatType(), count)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.in_llvm)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    """`count` must be a constant."""
    kind = _LanesType(count.literal_value)
    return kind(count), lambda context, builder, signature, args: kind.in_llvm(None)


@intrinsic
def plus(typing: Any, lanes: Any, floats: Any, first: Any) -> Any:
    """`lanes` plus as many elements of a contiguous vector, from `first` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(args[0], builder.load(pointer_to(builder, args[1], args[2], lanes.in_llvm), align=1))

    return lanes(lanes, VECTOR, types.int64), emit


@intrinsic
def divided(typing: Any, lanes: Any, divisor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(args[0], args[1], ir.IntType(32)(0))
        all_from_first = ir.VectorType(ir.IntType(32), lanes.in_llvm.count)(None)
        return builder.fdiv(args[0], builder.shuffle_vector(first, first, all_from_first))

    return lanes(lanes, types.float32), emit


@intrinsic
def store(typing: Any, lanes: Any, floats: Any, first: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[0], pointer_to(builder, args[1], args[2], lanes.in_llvm), align=1)

    return types.void(lanes, VECTOR, types.int64), emit
