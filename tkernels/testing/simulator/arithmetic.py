"""Arithmetic for Triton's interpreter, where its own differs from a GPU's or is missing.

The interpreter holds bfloat16 and float8 as integers, and computes on their bits. Here torch converts them to float32
and rounds the results back.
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
from tkernels.testing.triton_internals import Handle, builder, numpy_dtype, raw_load, raw_store

Array = NDArray[Any]

_HELD_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}

# libdevice's functions that torch has under the same name, and the others. The float32 ones end in another `f`.
_SAME_IN_TORCH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmax fmin fmod "
    "hypot lgamma log log10 log1p log2 nextafter pow rsqrt sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {name: getattr(torch, name) for name in _SAME_IN_TORCH.split()} | {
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
    "round": lambda x: x.trunc() + x.sign() * (x.frac().abs() >= 0.5),
}


def cannot_check(what: str) -> NotImplementedError:
    return NotImplementedError(f"cannot be checked here: the simulator lacks {what}")


def _is_bits(dtype: Any) -> bool:
    return not dtype.scalar.is_ptr() and dtype.scalar.name.startswith(("bf16", "fp8"))


def _torch_dtype(dtype: Any) -> torch.dtype:
    if dtype.scalar.name not in _HELD_AS_BITS:
        raise cannot_check(dtype.scalar.name)
    return _HELD_AS_BITS[dtype.scalar.name]


def numbers_in(value: Any) -> Array:
    if not _is_bits(value.dtype):
        return np.asarray(value.data)
    bits = torch.from_numpy(np.array(value.data).view(f"i{value.data.itemsize}"))
    return bits.view(_torch_dtype(value.dtype)).float().numpy()


def value_of(numbers: Array, dtype: Any) -> Any:
    if not _is_bits(dtype):
        return Handle(numbers.astype(numpy_dtype(dtype)), dtype.scalar)
    narrow, wide = _torch_dtype(dtype), torch.from_numpy(numbers.astype(np.float32))
    if narrow.itemsize == 1:  # A GPU saturates here.
        wide = wide.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.int16 if narrow.itemsize == 2 else torch.int8)
    return Handle(bits.numpy().view(numpy_dtype(dtype)), dtype.scalar)


def _saturated(floats: Array, dtype: Any) -> Any:
    limits, wide = np.iinfo(numpy_dtype(dtype)), np.nan_to_num(floats.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(limits.dtype)
    return value_of(np.where(wide >= limits.max, limits.dtype.type(limits.max), inside), dtype)


def _cast(value: Any, dtype: Any, rounding: Any = None) -> Any:
    numbers = numbers_in(value)
    if value.dtype.scalar.is_floating() and dtype.scalar.is_int():
        return _saturated(numbers, dtype)
    result = value_of(numbers, dtype)
    if rounding is not None and rounding.name == "RTZ":
        bits = result.data.view(f"u{result.data.itemsize}")
        bits -= np.abs(numbers_in(result)) > np.abs(numbers)
    return result


def _binary(stock: Callable[..., Any], left: Any, right: Any, operation: Any) -> Any:
    if _is_bits(left.dtype):
        numbers = operation(numbers_in(left), numbers_in(right))
        return Handle(numbers, tl.int1) if numbers.dtype == np.bool_ else value_of(numbers, left.dtype)
    if left.data.dtype == np.bool_ and operation in (np.add, np.subtract):
        operation = np.bitwise_xor
    result = stock(left, right, operation)
    if result.data.dtype == np.bool_:  # The interpreter gives a comparison the type of its operands.
        result.dtype = tl.int1
    return result


def _clamp(value: Any, low: Any, high: Any, nans: Any) -> Any:
    larger, smaller = (np.fmax, np.fmin) if nans.name == "NONE" else (np.maximum, np.minimum)
    return value_of(smaller(larger(numbers_in(value), numbers_in(low)), numbers_in(high)), value.dtype)


def _fma(*operands: Any) -> Any:
    x, y, z = (numbers_in(each).astype(np.float64) for each in operands)
    result = x * y + z
    if operands[0].data.itemsize == 8:  # No float holds the product, which must not be rounded.
        for at in zip(*np.isfinite(result).nonzero(), strict=True):
            result[at] = Fraction(x[at]) * Fraction(y[at]) + Fraction(z[at])
    return value_of(result, operands[2].dtype)


def _dot(left: Any, right: Any, total: Any, *_: object) -> Any:
    wide = np.promote_types(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else total.data.dtype
    return value_of(numbers_in(left).astype(wide) @ numbers_in(right).astype(wide) + numbers_in(total), total.dtype)


def _high_product(left: Any, right: Any) -> Any:
    unsigned = f"u{left.data.itemsize}"
    product = left.data.view(unsigned).astype(object) * right.data.view(unsigned).astype(object)
    return Handle((product >> 8 * left.data.itemsize).astype(unsigned).view(left.data.dtype), left.dtype.scalar)


def _histogram(values: Any, bins: int, mask: Any) -> Any:
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return value_of(np.bincount(values.data[counted].astype(np.int64), minlength=bins), tl.int32)


def _atomic(stock: Callable[..., Any], *args: Any) -> Any:
    kind, pointers, value, mask, *orderings = args
    if kind.name == "XCHG":  # The interpreter exchanges only integers.
        bits = Handle(value.data.view(f"u{value.data.itemsize}"), value.dtype)
        return Handle(stock(kind, pointers, bits, mask, *orderings).data.view(value.data.dtype), value.dtype.scalar)
    if not _is_bits(value.dtype) or kind.name != "FADD":
        return stock(*args)
    previous, waiting = np.zeros(pointers.data.shape, value.data.dtype), np.flatnonzero(mask.data)
    while waiting.size:  # Lanes that share an address take turns.
        turn = waiting[np.unique(pointers.data.ravel()[waiting], return_index=True)[1]]
        now = np.isin(np.arange(previous.size), turn).reshape(previous.shape)
        previous = raw_load(pointers.data, now, previous, previous.dtype)
        sums = value_of(numbers_in(Handle(previous, value.dtype)) + numbers_in(value), value.dtype)
        raw_store(pointers.data, sums.data, now)
        waiting = np.setdiff1d(waiting, turn)
    return Handle(previous, value.dtype.scalar)


def _libdevice(library: str, path: str, symbol: str, arguments: list[Any], dtype: Any, is_pure: bool) -> Any:
    name = symbol.removeprefix("__nv_")
    function = _LIBDEVICE.get(name) or (_LIBDEVICE.get(name[:-1]) if name[-1] in "fd" else None)
    if function is None:
        raise cannot_check(f"libdevice's {name}")
    return value_of(
        function(*[torch.from_numpy(numbers_in(each).astype(np.float64)) for each in arguments]).numpy(), dtype
    )


def _inline_assembly(*_: object) -> None:
    raise cannot_check("inline assembly")


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """For use inside `triton_internals.interpreted`."""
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
