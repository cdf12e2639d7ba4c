"""Arithmetic for Triton's interpreter, where its own differs from a GPU's or is missing.

The interpreter holds bfloat16 and float8 as integers, and computes on their bits. Here torch converts them to float32
and rounds the results back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from tkernels.core.triton_internals import replaced
from tkernels.testing.triton_internals import Handle, builder, numpy_dtype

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


def _numbers(value: Any) -> Array:
    if not _is_bits(value.dtype):
        return np.asarray(value.data)
    bits = torch.from_numpy(np.array(value.data).view(f"i{value.data.itemsize}"))
    return bits.view(_torch_dtype(value.dtype)).float().numpy()


def _value(numbers: Array, dtype: Any) -> Any:
    if not _is_bits(dtype):
        return Handle(numbers.astype(numpy_dtype(dtype)), dtype.scalar)
    narrow, wide = _torch_dtype(dtype), torch.from_numpy(numbers.astype(np.float32))
    if narrow.itemsize == 1:  # A GPU saturates here.
        wide = wide.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.int16 if narrow.itemsize == 2 else torch.int8)
    return Handle(bits.numpy().view(numpy_dtype(dtype)), dtype.scalar)


def _cast(value: Any, dtype: Any, rounding: Any = None) -> Any:
    numbers = _numbers(value)
    result = _value(numbers, dtype)
    if rounding is not None and rounding.name == "RTZ":
        bits = result.data.view(f"u{result.data.itemsize}")
        bits -= np.abs(_numbers(result)) > np.abs(numbers)
    return result


def _binary(stock: Callable[..., Any], left: Any, right: Any, operation: Any) -> Any:
    if _is_bits(left.dtype):
        numbers = operation(_numbers(left), _numbers(right))
        return Handle(numbers, tl.int1) if numbers.dtype == np.bool_ else _value(numbers, left.dtype)
    if left.data.dtype == np.bool_ and operation in (np.add, np.subtract):
        operation = np.bitwise_xor
    result = stock(left, right, operation)
    if result.data.dtype == np.bool_:  # The interpreter gives a comparison the type of its operands.
        result.dtype = tl.int1
    return result


def _clamp(value: Any, low: Any, high: Any, nans: Any) -> Any:
    larger, smaller = (np.fmax, np.fmin) if nans.name == "NONE" else (np.maximum, np.minimum)
    return _value(smaller(larger(_numbers(value), _numbers(low)), _numbers(high)), value.dtype)


def _dot(left: Any, right: Any, total: Any, *_: object) -> Any:
    wide = np.promote_types(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else total.data.dtype
    return _value(_numbers(left).astype(wide) @ _numbers(right).astype(wide) + _numbers(total), total.dtype)


def _high_product(left: Any, right: Any) -> Any:
    unsigned = f"u{left.data.itemsize}"
    product = left.data.view(unsigned).astype(object) * right.data.view(unsigned).astype(object)
    return Handle((product >> 8 * left.data.itemsize).astype(unsigned).view(left.data.dtype), left.dtype.scalar)


def _histogram(values: Any, bins: int, mask: Any) -> Any:
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return _value(np.bincount(values.data[counted].astype(np.int64), minlength=bins), tl.int32)


def _atomic(stock: Callable[..., Any], load: Any, store: Any, *args: Any) -> Any:
    kind, pointers, value, mask, *_ = args
    if not _is_bits(value.dtype) or kind.name != "FADD":
        return stock(*args)
    previous, waiting = np.zeros(pointers.data.shape, value.data.dtype), np.flatnonzero(mask.data)
    while waiting.size:  # Lanes that share an address take turns.
        turn = waiting[np.unique(pointers.data.ravel()[waiting], return_index=True)[1]]
        now = Handle(np.isin(np.arange(previous.size), turn).reshape(previous.shape), tl.int1)
        held = load(pointers, now, None, None, None, False)
        store(pointers, _value(_numbers(held) + _numbers(value), value.dtype), now, None, None)
        previous, waiting = np.where(now.data, held.data, previous), np.setdiff1d(waiting, turn)
    return Handle(previous, value.dtype.scalar)


def _libdevice(library: str, path: str, symbol: str, arguments: list[Any], dtype: Any, is_pure: bool) -> Any:
    name = symbol.removeprefix("__nv_")
    function = _LIBDEVICE.get(name) or (_LIBDEVICE.get(name[:-1]) if name[-1] in "fd" else None)
    if function is None:
        raise cannot_check(f"libdevice's {name}")
    return _value(function(*[torch.from_numpy(_numbers(each).astype(np.float64)) for each in arguments]).numpy(), dtype)


def _inline_assembly(*_: object) -> None:
    raise cannot_check("inline assembly")


def _over_floats(stock: Callable[..., Any], values: Any, axis: Any, combine_fn: Any, *args: Any, **kwargs: Any) -> Any:
    """The interpreter hands Triton's own reductions and scans to numpy."""
    if isinstance(values, tl.tensor) and _is_bits(values.dtype) and combine_fn.fn.__module__.startswith("triton."):
        return stock(values.to(tl.float32), axis, combine_fn, *args, **kwargs).to(values.dtype)
    return stock(values, axis, combine_fn, *args, **kwargs)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """For use inside `triton_internals.interpreted`."""
    methods = {
        "binary_op": partial(_binary, builder.binary_op),
        "unary_op": lambda value, operation: _value(operation(_numbers(value)), value.dtype),
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "get_bf16": lambda number: _value(np.array([number]), tl.bfloat16),
        "create_fma": lambda x, y, z: _value(_numbers(x).astype(np.float64) * _numbers(y) + _numbers(z), z.dtype),
        "create_minnumf": lambda left, right: builder.binary_op(left, right, np.fmin),
        "create_maxnumf": lambda left, right: builder.binary_op(left, right, np.fmax),
        "create_clampf": _clamp,
        "create_dot": _dot,
        "create_umulhi": _high_product,
        "create_histogram": _histogram,
        "create_atomic_rmw": partial(
            _atomic, builder.create_atomic_rmw, builder.create_masked_load, builder.create_masked_store
        ),
        "create_extern_elementwise": _libdevice,
        "create_inline_asm": _inline_assembly,
    }
    with ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(replaced(builder, name, method))
        for module in (tl, tl.core):
            for name in ("reduce", "associative_scan"):
                stack.enter_context(replaced(module, name, partial(_over_floats, getattr(module, name))))
        yield
