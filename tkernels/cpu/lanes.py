"""Arithmetic on whole cache lines of floats, for loops over the rows of a matrix.

A row is often only a few vector registers long, and LLVM's own vectoriser then spends more time on its tests for
overlap and for a remainder than on the row. So a loop says it outright: it computes with *lanes*, which are a constant
number of float32 or float64. They support `+`, `-`, `*` and `/`, and round as scalars do. Floats of 16 bits become
float32 when they are loaded, and are rounded when they are stored.

`like` is any value of the matrix's dtype, and `span` any lanes of the wanted type. A matrix is passed as the vector of
its rows' first elements, and its rows must be dense. `memory.py` explains how a numba intrinsic is written.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from tkernels.cpu.compiling import inlined
from tkernels.cpu.memory import Vector, moved, prefetch

# numba has no floats of 16 bits, so these two integers stand for them as `like`.
BFLOAT16, FLOAT16 = np.uint16(0), np.int16(0)
# On a processor that cannot convert float16 itself, LLVM would call a library that the process may not have.
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_FLOAT16 = "+f16c" in _FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))

_LINE_BYTES = 64
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


# The type


class _LanesType(types.Type):
    def __init__(self, stored: Any, lines: int) -> None:
        self.element = types.float64 if stored == types.float64 else types.float32
        self.count = lines * 8 * _LINE_BYTES // self.element.bitwidth
        super().__init__(f"tkernels_lanes({self.element}, {lines})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: Any) -> None:
        element = manager.lookup(lanes_type.element).get_value_type()
        super().__init__(manager, lanes_type, ir.VectorType(element, lanes_type.count))


# LLVM code that the intrinsics share


def _repeated(builder: Any, value: Any, count: int) -> Any:
    undefined = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    in_first_lane = builder.insert_element(undefined, value, _INT32(0))
    return builder.shuffle_vector(in_first_lane, undefined, ir.Constant(ir.VectorType(_INT32, count), None))


def _first_lanes(builder: Any, wanted: Any, count: int) -> Any:
    """A mask of the first `wanted` lanes, which are fewer than `count`."""
    numbers = ir.Constant(ir.VectorType(_INT32, count), list(range(count)))
    return builder.icmp_signed("<", numbers, _repeated(builder, builder.trunc(wanted, _INT32), count))


def _call_llvm(builder: Any, name: str, vector_type: Any, result_type: Any, args: list[Any]) -> Any:
    """Call one of LLVM's own functions. `name` has `{}` where the name of `vector_type` goes."""
    full_name = name.format(f"v{vector_type.count}{vector_type.element.intrinsic_name}")
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), args)


def _widened(builder: Any, stored: Any, dtype: Any) -> Any:
    """Lanes, from the values that memory holds."""
    singles, words = (ir.VectorType(each, stored.type.count) for each in (ir.FloatType(), _INT32))
    if dtype == types.uint16:  # A bfloat16 is the upper half of a float32.
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), singles)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), stored.type.count)), singles)
    return stored


def _narrowed(builder: Any, lanes: Any, dtype: Any) -> Any:
    """The values for memory to hold: the nearest to the lanes', and the even one in a tie."""
    halves, words = (ir.VectorType(ir.IntType(bits), lanes.type.count) for bits in (16, 32))
    if dtype == types.uint16:
        bits = builder.bitcast(lanes, words)
        is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        nearest = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), is_odd), words(16))
        is_nan = builder.fcmp_unordered("uno", lanes, lanes)
        return builder.trunc(builder.select(is_nan, words(0x7FC0), nearest), halves)
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(lanes, ir.VectorType(ir.HalfType(), lanes.type.count)), halves)
    return lanes


# Making lanes, and moving them


@intrinsic(prefer_literal=True)
def span_of(typing: Any, lines: Any, like: Any) -> Any:
    """Lanes that fill a constant number of cache lines. They hold 0."""
    lanes_type = _LanesType(like, lines.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant_null(lanes_type)

    return lanes_type(lines, like), emit


@intrinsic
def lane_count(typing: Any, span: Any) -> Any:
    """How many columns one `load` or `store` moves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _INT64(span.count)

    return types.int64(span), emit


@intrinsic
def filled(typing: Any, value: Any, span: Any) -> Any:
    """Lanes that all hold `value`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeated(builder, context.cast(builder, args[0], value, span.element), span.count)

    return span(value, span), emit


@intrinsic
def load(typing: Any, row: Any, column: Any, width: Any, span: Any) -> Any:
    """The lanes from `column` on, of a row that `memory.elements` points to. Those past its `width` hold 0."""
    dtype = row.dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row, column, width, _ = args
        llvm_type = ir.VectorType(context.get_data_type(dtype), span.count)
        pointer = builder.bitcast(builder.gep(row, [column]), llvm_type.as_pointer())
        left = builder.sub(width, column)

        result = cgutils.alloca_once(builder, llvm_type)
        is_whole = builder.icmp_signed(">=", left, _INT64(span.count))
        with builder.if_else(is_whole, likely=True) as (if_whole, if_cut):
            with if_whole:
                builder.store(builder.load(pointer, align=1), result)
            with if_cut:
                masked = [pointer, _INT32(1), _first_lanes(builder, left, span.count), llvm_type(None)]
                builder.store(_call_llvm(builder, "llvm.masked.load.{}.p0", llvm_type, llvm_type, masked), result)
        return _widened(builder, builder.load(result), dtype)

    return span(row, types.int64, types.int64, span), emit


@intrinsic
def store(typing: Any, row: Any, column: Any, width: Any, lanes: Any) -> Any:
    """Write lanes where `load` would read them. Nothing is written past the row's `width`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, column, width, computed = args
        values = _narrowed(builder, computed, signature.args[0].dtype)
        pointer = builder.bitcast(builder.gep(row, [column]), values.type.as_pointer())
        left = builder.sub(width, column)

        is_whole = builder.icmp_signed(">=", left, _INT64(lanes.count))
        with builder.if_else(is_whole, likely=True) as (if_whole, if_cut):
            with if_whole:
                builder.store(values, pointer, align=1)
            with if_cut:
                masked = [values, pointer, _INT32(1), _first_lanes(builder, left, lanes.count)]
                _call_llvm(builder, "llvm.masked.store.{}.p0", values.type, ir.VoidType(), masked)

    return types.void(row, types.int64, types.int64, lanes), emit


@inlined
def prefetch_span(matrix: Vector, row: int, width: int, span: Any, like: Any) -> None:
    """Start to bring into the cache what a `load` of a row's first columns reads. Any row is safe."""
    for column in range(0, lane_count(span), lane_count(span_of(1, like))):
        prefetch(moved(matrix, min(column, width - 1), like), row)


# Arithmetic


@intrinsic
def sqrt(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "llvm.sqrt.{}", args[0].type, args[0].type, [args[0]])

    return lanes(lanes), emit


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args)

        return left(left, right), emit

    @overload(python_operator, jit_options={"forceinline": True}, strict=False)
    def on_lanes(left: Any, right: Any) -> Any:
        if not isinstance(left, _LanesType) or left != right:
            return None
        return lambda left, right: apply(left, right)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
