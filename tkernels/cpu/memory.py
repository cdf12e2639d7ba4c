"""What `cpu.vectors.Vector` is inside a loop: `len(v)`, `v[at]` and `v[at] = value`, in int64 and with no range check.

The element's size is a branch that the processor predicts, so one compiled loop serves int32, int64 and any stride.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, overload, register_model, unbox

# For annotations. numba's own type is `VECTOR`.
Vector = Any

_FIELDS = ("address", "length", "step", "itemsize")
_INT32, _INT64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("tkernels_vector")


@register_model(_VectorType)
class _VectorModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [(field, types.int64) for field in _FIELDS])


@unbox(_VectorType)
def _from_tuple(kind: Any, given: Any, unboxing: Any) -> Any:
    fields = cgutils.create_struct_proxy(kind)(unboxing.context, unboxing.builder)
    for at, field in enumerate(_FIELDS):
        setattr(fields, field, unboxing.pyapi.long_as_longlong(unboxing.pyapi.tuple_getitem(given, at)))
    return NativeValue(fields._getvalue())


def _field(builder: Any, vector: Any, name: str) -> Any:
    return builder.extract_value(vector, _FIELDS.index(name))


def pointer_to(builder: Any, vector: Any, at: Any, element: Any) -> Any:
    offset = builder.mul(at, _field(builder, vector, "step"))
    first = builder.inttoptr(_field(builder, vector, "address"), _BYTES)
    return builder.bitcast(builder.gep(first, [offset]), element.as_pointer())


def _if_wide(builder: Any, vector: Any) -> Any:
    return builder.if_else(builder.icmp_signed("==", _field(builder, vector, "itemsize"), _INT64(8)))


def _emit_load(builder: Any, vector: Any, at: Any, wide: Any, narrow: Any, widen: Any) -> Any:
    value = cgutils.alloca_once(builder, wide)
    with _if_wide(builder, vector) as (then, otherwise):
        with then:
            builder.store(builder.load(pointer_to(builder, vector, at, wide), align=1), value)
        with otherwise:
            builder.store(widen(builder.load(pointer_to(builder, vector, at, narrow), align=1), wide), value)
    return builder.load(value)


@intrinsic
def _length(typing: Any, vector: Any) -> Any:
    return types.int64(VECTOR), lambda context, builder, signature, args: _field(builder, args[0], "length")


@intrinsic
def _load(typing: Any, vector: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(builder, args[0], args[1], _INT64, _INT32, builder.sext)

    return types.int64(VECTOR, types.int64), emit


@intrinsic
def real_at(typing: Any, vector: Any, at: Any) -> Any:
    """`vector[at]` for float32 or float64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(builder, args[0], args[1], ir.DoubleType(), ir.FloatType(), builder.fpext)

    return types.float64(VECTOR, types.int64), emit


@intrinsic
def _store(typing: Any, vector: Any, at: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, at, value = args
        with _if_wide(builder, vector) as (then, otherwise):
            with then:
                builder.store(value, pointer_to(builder, vector, at, _INT64), align=1)
            with otherwise:
                builder.store(builder.trunc(value, _INT32), pointer_to(builder, vector, at, _INT32), align=1)

    return types.void(VECTOR, types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, elements: Any, at: Any) -> Any:
    """Start to bring an element of a vector or an array into the cache. Any index is safe, because nothing is read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if elements == VECTOR:
            pointer = pointer_to(builder, args[0], args[1], ir.IntType(8))
        else:
            first = context.make_array(elements)(context, builder, args[0]).data
            pointer = builder.bitcast(builder.gep(first, [args[1]]), _BYTES)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        for_reading, into_every_cache, of_data = _INT32(0), _INT32(3), _INT32(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
        builder.call(function, [pointer, for_reading, into_every_cache, of_data])

    return types.void(elements, types.int64), emit


@intrinsic
def is_dense(typing: Any, vector: Any) -> Any:
    """Whether it holds elements of 8 bytes, side by side."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sizes = [builder.icmp_signed("==", _field(builder, args[0], name), _INT64(8)) for name in ("step", "itemsize")]
        return builder.and_(*sizes)

    return types.boolean(VECTOR), emit


def _side_by_side(builder: Any, vector: Any, itemsize: int) -> Any:
    stepped = builder.insert_value(vector, _INT64(itemsize), _FIELDS.index("step"))
    return builder.insert_value(stepped, _INT64(itemsize), _FIELDS.index("itemsize"))


@intrinsic
def as_dense(typing: Any, vector: Any) -> Any:
    """The same vector, which `is_dense`. Code that is inlined on it has no branches on sizes and no multiplications."""
    return VECTOR(VECTOR), lambda context, builder, signature, args: _side_by_side(builder, args[0], 8)


@intrinsic
def elements(typing: Any, vector: Any, first: Any, like: Any) -> Any:
    """A pointer to a vector's elements from `first` on. They lie side by side, and have the type of `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return pointer_to(builder, args[0], args[1], context.get_data_type(like))

    return types.CPointer(like)(VECTOR, types.int64, like), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, count: Any, like: Any) -> Any:
    """A pointer to room for a constant `count` of numbers. LLVM knows that it overlaps nothing, and so vectorises."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(like), size=count.literal_value)

    return types.CPointer(like)(count, like), emit


@intrinsic
def prefer_wide_vectors(typing: Any) -> Any:
    """Let the calling function use AVX-512's full width, where LLVM would stop at half."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` does not know it.

    return types.void(), emit


_INLINED = {"jit_options": {"forceinline": True}, "strict": False}


@overload(len, **_INLINED)
def _len(vector: Any) -> Any:
    return (lambda vector: _length(vector)) if vector == VECTOR else None


@overload(operator.getitem, **_INLINED)
def _getitem(vector: Any, at: Any) -> Any:
    return (lambda vector, at: _load(vector, at)) if vector == VECTOR else None


@overload(operator.setitem, **_INLINED)
def _setitem(vector: Any, at: Any, value: Any) -> Any:
    return (lambda vector, at, value: _store(vector, at, value)) if vector == VECTOR else None
