"""Reductions, scans and maps for the simulator, which give their function whole blocks of values at a time.

The interpreter's own treat bfloat16 as integers, fail on NaN, and otherwise make one call for each element.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import triton.language as tl

from tkernels.core.private.triton_internals import replaced
from tkernels.testing.simulator.arithmetic import Array, numbers_in, value_of
from tkernels.testing.simulator.syntax import NotScalarError
from tkernels.testing.triton_internals import Handle, as_tensor, combiner_name

_UFUNCS = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
    "_or_combine": np.bitwise_or,
}


def _plain(constant: Any) -> Any:
    return constant.value if isinstance(constant, tl.constexpr) else constant


def _tensor(data: Array, dtype: Any) -> Any:
    handle = Handle(np.array(data, ndmin=1, order="C"), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.shape else dtype)


def _data(tensor: Any) -> Array:
    return np.reshape(tensor.handle.data, [int(size) for size in tensor.shape])


def _applied(function: Any, arrays: Sequence[Array], dtypes: Sequence[Any]) -> list[Any]:
    """The results of a function of scalars, on arrays of one shape."""

    def call(values: Sequence[Array]) -> list[Any]:
        results = as_tensor(function(*map(_tensor, values, dtypes)))
        return [results] if isinstance(results, tl.tensor) else list(results)

    shape = arrays[0].shape
    try:
        return [_tensor(np.broadcast_to(_data(each), shape), each.dtype) for each in call(arrays)]
    except NotScalarError:  # It branches on a value.
        rows = [call([array[at] for array in arrays]) for at in np.ndindex(shape)]
    columns = zip(*rows, strict=True)
    return [_tensor(np.reshape([_data(each) for each in column], shape), column[0].dtype) for column in columns]


def _combined(function: Any, inputs: Sequence[Any], left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    return [_data(each) for each in _applied(function, [*left, *right], [each.dtype for each in inputs] * 2)]


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: object) -> Any:
    if isinstance(input, tl.tensor):
        return _reduce((input,), axis, combine_fn, keep_dims)[0]
    axis, combine_fn, shape = _plain(axis), _plain(combine_fn), _data(input[0]).shape
    if ufunc := _UFUNCS.get(combiner_name(combine_fn)):
        numbers = numbers_in(input[0].handle).reshape(shape)
        arrays = [value_of(ufunc.reduce(numbers, axis, numbers.dtype, keepdims=True), input[0].dtype).data]
    else:
        arrays = [_data(each).ravel() if axis is None else np.moveaxis(_data(each), axis, 0) for each in input]
        while len(arrays[0]) > 1:
            arrays = _combined(combine_fn, input, [each[::2] for each in arrays], [each[1::2] for each in arrays])
    is_reduced = [axis is None or dim == axis % len(shape) for dim in range(len(shape))]
    kept = [1 if gone else size for size, gone in zip(shape, is_reduced, strict=True) if keep_dims or not gone]
    return tuple(_tensor(array.reshape(kept), each.dtype) for array, each in zip(arrays, input, strict=True))


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: object) -> Any:
    if isinstance(input, tl.tensor):
        return _scan((input,), axis, combine_fn, reverse)[0]
    axis, combine_fn, step = _plain(axis), _plain(combine_fn), -1 if reverse else 1
    arrays = [np.moveaxis(_data(each), axis, 0)[::step].copy() for each in input]
    if ufunc := _UFUNCS.get(combiner_name(combine_fn)):
        numbers = numbers_in(Handle(arrays[0], input[0].dtype))
        arrays = [value_of(ufunc.accumulate(numbers, 0, numbers.dtype), input[0].dtype).data]
    else:
        # Runs of a doubling length are scanned already, and the end of each first run joins all of the second.
        for level in range(len(arrays[0]).bit_length() - 1):
            pairs = [each.reshape(-1, 2, 2**level, *each.shape[1:]) for each in arrays]
            ends = [np.broadcast_to(each[:, 0, -1:], each[:, 1].shape) for each in pairs]
            joined = _combined(combine_fn, input, ends, [each[:, 1] for each in pairs])
            for each, second in zip(pairs, joined, strict=True):
                each[:, 1] = second
    return tuple(
        _tensor(np.moveaxis(array[::step], 0, axis), each.dtype) for array, each in zip(arrays, input, strict=True)
    )


def _map(scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
    pack, arrays = _plain(pack), np.broadcast_arrays(*map(_data, args))
    lanes = [array.ravel()[at::pack] for array in arrays for at in range(pack)]
    found = _applied(_plain(scalar_fn), lanes, [arg.dtype for arg in args for _ in range(pack)])
    results = tuple(
        _tensor(np.stack([_data(each) for each in found[at : at + pack]], -1).reshape(arrays[0].shape), found[at].dtype)
        for at in range(0, len(found), pack)
    )
    return results[0] if len(found) == 1 else results


@contextmanager
def on_whole_blocks() -> Iterator[None]:
    """For use inside `triton_internals.interpreted`."""
    with ExitStack() as stack:
        for owner in (tl, tl.core, tl.tensor):
            for name, function in (("reduce", _reduce), ("associative_scan", _scan), ("map_elementwise", _map)):
                if hasattr(owner, name):
                    stack.enter_context(replaced(owner, name, function))
        yield
