"""The simulator's arithmetic, for the operations that Triton's interpreter lacks or does differently from a GPU.

The interpreter holds bfloat16 and float8 values as integers, and computes on their bits. Here torch converts them to
float32, and rounds the results back. A *value* in this module is a `Handle` of the interpreter, and *numbers* are a
numpy array of what the value means.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from tkernels.core.private.triton_internals import replaced
from tkernels.testing.private.interpreter_internals import Handle, builder, numpy_dtype, raw_load, raw_store

Array = NDArray[Any]

# The float types that numpy lacks, by their names in Triton.
_HELD_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}

# The functions of libdevice, NVIDIA's math library, that torch has under the same name.
_SAME_IN_TORCH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmax fmin fmod "
    "hypot lgamma log log10 log1p log2 nextafter pow rsqrt sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "fabs": torch.abs,
    "fast_divide": torch.div,
    "fast_exp": torch.exp,
    "fast_log": torch.log,
    "fast_tanh": torch.tanh,
    "finite": torch.isfinite,
    "fma": lambda x, y, z: x * y + z,
    "isinf": torch.isinf,
    "isnan": torch.isnan,
    "llrint": torch.round,
    "nearbyint": torch.round,
    "normcdf": torch.special.ndtr,
    "powi": torch.pow,
    "rint": torch.round,
    # Unlike `torch.round`, this rounds a tie away from zero.
    "round": lambda x: x.trunc() + x.sign() * (x.frac().abs() >= 0.5),
}


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Put this module's operations on the interpreter's builder. Use it inside `interpreter_internals.interpreted`."""
    methods = {
        "binary_op": partial(_binary, builder.binary_op),
        "unary_op": lambda value, operation: value_of(operation(numbers_in(value)), value.dtype),
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "get_bf16": lambda number: value_of(np.array([number]), tl.bfloat16),
        "get_all_ones_value": lambda dtype: value_of(np.array([-1]), dtype),
        "create_unsplat": lambda value: Handle(value.data.reshape(1), value.dtype.scalar),
        "create_fma": _fma,
        "create_minnumf": lambda left, right: builder.binary_op(left, right, np.fmin),
        "create_maxnumf": lambda left, right: builder.binary_op(left, right, np.fmax),
        "create_clampf": _clamp,
        "create_dot": _dot,
        "create_umulhi": _high_product,
        "create_histogram": _histogram,
        "create_atomic_rmw": partial(_atomic, builder.create_atomic_rmw),
        "create_extern_elementwise": _libdevice,
        "create_inline_asm": _inline_assembly,
    }
    with ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(replaced(builder, name, method))
        yield


def cannot_check(what: str) -> NotImplementedError:
    """The error for a feature that the simulator lacks."""
    return NotImplementedError(f"cannot be checked here: the simulator lacks {what}")


# Converting between values and numbers


def numbers_in(value: Any) -> Array:
    """The numbers that a value stands for. Those of a type that numpy lacks are widened to float32."""
    if not _is_held_as_bits(value.dtype):
        return np.asarray(value.data)
    bits = torch.from_numpy(np.array(value.data).view(f"i{value.data.itemsize}"))
    return bits.view(_torch_dtype(value.dtype)).float().numpy()


def value_of(numbers: Array, dtype: Any) -> Any:
    """Convert numbers to a value of a Triton type."""
    if not _is_held_as_bits(dtype):
        return Handle(numbers.astype(numpy_dtype(dtype)), dtype.scalar)

    narrow_dtype = _torch_dtype(dtype)
    wide = torch.from_numpy(numbers.astype(np.float32))
    if narrow_dtype.itemsize == 1:  # A GPU saturates when it converts to float8.
        largest = torch.finfo(narrow_dtype).max
        wide = wide.clamp(-largest, largest)
    bits = wide.to(narrow_dtype).view(torch.int16 if narrow_dtype.itemsize == 2 else torch.int8)
    return Handle(bits.numpy().view(numpy_dtype(dtype)), dtype.scalar)


def _is_held_as_bits(dtype: Any) -> bool:
    return not dtype.scalar.is_ptr() and dtype.scalar.name.startswith(("bf16", "fp8"))


def _torch_dtype(dtype: Any) -> torch.dtype:
    if dtype.scalar.name not in _HELD_AS_BITS:
        raise cannot_check(dtype.scalar.name)
    return _HELD_AS_BITS[dtype.scalar.name]


# The operations. A parameter named `original` is the interpreter's own method.


def _cast(value: Any, dtype: Any, rounding: Any = None) -> Any:
    numbers = numbers_in(value)
    if value.dtype.scalar.is_floating() and dtype.scalar.is_int():
        return _float_to_int(numbers, dtype)

    result = value_of(numbers, dtype)
    if rounding is not None and rounding.name == "RTZ":
        # Subtracting 1 from a float's bits gives the next float toward zero.
        rounded_away = np.abs(numbers_in(result)) > np.abs(numbers)
        bits = result.data.view(f"u{result.data.itemsize}")
        bits -= rounded_away
    return result


def _float_to_int(floats: Array, dtype: Any) -> Any:
    """NaN becomes 0, and a number that is out of range becomes the nearest integer in range."""
    limits = np.iinfo(numpy_dtype(dtype))
    wide = np.nan_to_num(floats.astype(np.float64))
    converted = np.maximum(wide, limits.min).astype(limits.dtype)
    # The upper limit is applied after converting, because a float64 cannot hold the largest int64.
    return value_of(np.where(wide >= limits.max, limits.dtype.type(limits.max), converted), dtype)


def _binary(original: Callable[..., Any], left: Any, right: Any, operation: Any) -> Any:
    if _is_held_as_bits(left.dtype):
        numbers = operation(numbers_in(left), numbers_in(right))
        return Handle(numbers, tl.int1) if numbers.dtype == np.bool_ else value_of(numbers, left.dtype)

    if left.data.dtype == np.bool_ and operation in (np.add, np.subtract):  # Arithmetic on one bit wraps.
        operation = np.bitwise_xor
    result = original(left, right, operation)
    if result.data.dtype == np.bool_:  # The interpreter gives a comparison the type of its operands.
        result.dtype = tl.int1
    return result


def _clamp(value: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
    larger, smaller = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
    at_least_low = larger(numbers_in(value), numbers_in(low))
    return value_of(smaller(at_least_low, numbers_in(high)), value.dtype)


def _fma(*operands: Any) -> Any:
    """`x * y + z`, without rounding the product."""
    x, y, z = (numbers_in(operand).astype(np.float64) for operand in operands)
    result = x * y + z
    if operands[0].data.itemsize == 8:  # No float is wide enough for the product of two float64s.
        for index in zip(*np.isfinite(result).nonzero(), strict=True):
            result[index] = Fraction(x[index]) * Fraction(y[index]) + Fraction(z[index])
    return value_of(result, operands[2].dtype)


def _dot(left: Any, right: Any, accumulator: Any, *_: object) -> Any:
    wide = accumulator.data.dtype
    if accumulator.dtype.scalar.is_floating():
        wide = np.promote_types(wide, np.float32)
    product = numbers_in(left).astype(wide) @ numbers_in(right).astype(wide)
    return value_of(product + numbers_in(accumulator), accumulator.dtype)


def _high_product(left: Any, right: Any) -> Any:
    """The upper half of the unsigned product. It is computed in Python's integers, which do not overflow."""
    unsigned = f"u{left.data.itemsize}"
    product = left.data.view(unsigned).astype(object) * right.data.view(unsigned).astype(object)
    upper_half = product >> (8 * left.data.itemsize)
    return Handle(upper_half.astype(unsigned).view(left.data.dtype), left.dtype.scalar)


def _histogram(values: Any, bins: int, mask: Any) -> Any:
    is_counted = (values.data >= 0) & (values.data < bins)
    if mask is not None:
        is_counted = is_counted & mask.data
    return value_of(np.bincount(values.data[is_counted].astype(np.int64), minlength=bins), tl.int32)


def _atomic(original: Callable[..., Any], *args: Any) -> Any:
    kind, pointers, value, mask, *orderings = args
    if kind.name == "XCHG":  # The interpreter exchanges only integers.
        bits = Handle(value.data.view(f"u{value.data.itemsize}"), value.dtype)
        previous = original(kind, pointers, bits, mask, *orderings)
        return Handle(previous.data.view(value.data.dtype), value.dtype.scalar)
    if kind.name == "FADD" and _is_held_as_bits(value.dtype):
        return _atomic_add_of_narrow_floats(pointers, value, mask)
    return original(*args)


def _atomic_add_of_narrow_floats(pointers: Any, value: Any, mask: Any) -> Any:
    """Load, add and store in rounds. Of the lanes that share an address, one takes part in each round."""
    previous = np.zeros(pointers.data.shape, value.data.dtype)
    waiting = np.flatnonzero(mask.data)
    while waiting.size:
        _, first_at_each_address = np.unique(pointers.data.ravel()[waiting], return_index=True)
        lanes = waiting[first_at_each_address]
        is_active = np.isin(np.arange(previous.size), lanes).reshape(previous.shape)

        previous = raw_load(pointers.data, is_active, previous, previous.dtype)
        sums = value_of(numbers_in(Handle(previous, value.dtype)) + numbers_in(value), value.dtype)
        raw_store(pointers.data, sums.data, is_active)
        waiting = np.setdiff1d(waiting, lanes)
    return Handle(previous, value.dtype.scalar)


def _libdevice(library: str, path: str, symbol: str, arguments: list[Any], dtype: Any, is_pure: bool) -> Any:
    name = symbol.removeprefix("__nv_")
    function = _LIBDEVICE.get(name)
    if function is None and name[-1] in "fd":  # The last letter may name the type, as in `sinf` and `isnand`.
        function = _LIBDEVICE.get(name[:-1])
    if function is None:
        raise cannot_check(f"libdevice's {name}")

    inputs = [torch.from_numpy(numbers_in(argument).astype(np.float64)) for argument in arguments]
    return value_of(function(*inputs).numpy(), dtype)


def _inline_assembly(*_: object) -> None:
    raise cannot_check("inline assembly")
