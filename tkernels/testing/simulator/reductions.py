"""The simulator's `tl.reduce`, `tl.associative_scan` and `tl.map_elementwise`.

The interpreter's own versions treat bfloat16 as integers, fail on NaN, and call the kernel's function once for each
element. These call it with whole blocks of values at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import triton.language as tl

from tkernels.core.private.triton_internals import replaced
from tkernels.testing.private.interpreter_internals import Handle, as_tensor, combiner_name
from tkernels.testing.simulator.arithmetic import Array, numbers_in, value_of
from tkernels.testing.simulator.syntax import NotScalarError, without_constexpr

# Triton's own combining functions, for which numpy can do the whole job.
_UFUNCS = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
    "_or_combine": np.bitwise_or,
}


@contextmanager
def on_whole_blocks() -> Iterator[None]:
    """Put this module's functions in place of the interpreter's. Use it inside `interpreter_internals.interpreted`."""
    functions = {"reduce": _reduce, "associative_scan": _scan, "map_elementwise": _map}
    with ExitStack() as stack:
        for owner in (tl, tl.core, tl.tensor):
            for name, function in functions.items():
                if hasattr(owner, name):
                    stack.enter_context(replaced(owner, name, function))
        yield


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: object) -> Any:
    if isinstance(input, tl.tensor):
        return _reduce((input,), axis, combine_fn, keep_dims)[0]
    axis = without_constexpr(axis)
    combine_fn = without_constexpr(combine_fn)
    shape = _data(input[0]).shape

    if ufunc := _UFUNCS.get(combiner_name(combine_fn)):
        numbers = numbers_in(input[0].handle).reshape(shape)
        reduced = ufunc.reduce(numbers, axis, numbers.dtype, keepdims=True)
        arrays = [value_of(reduced, input[0].dtype).data]
    else:
        # Put the reduced axis first, and combine neighbours until one is left. A block's sizes are powers of two.
        arrays = [_data(tensor).ravel() if axis is None else np.moveaxis(_data(tensor), axis, 0) for tensor in input]
        while len(arrays[0]) > 1:
            evens = [array[::2] for array in arrays]
            odds = [array[1::2] for array in arrays]
            arrays = _combined(combine_fn, input, evens, odds)

    result_shape = []
    for dim, size in enumerate(shape):
        if axis is not None and dim != axis % len(shape):
            result_shape.append(size)
        elif keep_dims:
            result_shape.append(1)
    pairs = zip(arrays, input, strict=True)
    return tuple(_tensor(array.reshape(result_shape), tensor.dtype) for array, tensor in pairs)


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: object) -> Any:
    if isinstance(input, tl.tensor):
        return _scan((input,), axis, combine_fn, reverse)[0]
    axis = without_constexpr(axis)
    combine_fn = without_constexpr(combine_fn)
    direction = -1 if reverse else 1
    arrays = [np.moveaxis(_data(tensor), axis, 0)[::direction].copy() for tensor in input]

    if ufunc := _UFUNCS.get(combiner_name(combine_fn)):
        numbers = numbers_in(Handle(arrays[0], input[0].dtype))
        arrays = [value_of(ufunc.accumulate(numbers, 0, numbers.dtype), input[0].dtype).data]
    else:
        # At each level, every run of 2**level elements is already scanned. Runs are paired, and the last element of
        # the first run is combined into each element of the second.
        for level in range(len(arrays[0]).bit_length() - 1):
            paired = [array.reshape(-1, 2, 2**level, *array.shape[1:]) for array in arrays]
            seconds = [runs[:, 1] for runs in paired]
            ends_of_firsts = [np.broadcast_to(runs[:, 0, -1:], runs[:, 1].shape) for runs in paired]
            joined = _combined(combine_fn, input, ends_of_firsts, seconds)
            for runs, second in zip(paired, joined, strict=True):
                runs[:, 1] = second

    pairs = zip(arrays, input, strict=True)
    return tuple(_tensor(np.moveaxis(array[::direction], 0, axis), tensor.dtype) for array, tensor in pairs)


def _map(scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
    """`scalar_fn` takes `pack` neighbouring elements of each argument, and returns `pack` elements of each result."""
    pack = without_constexpr(pack)
    arrays = np.broadcast_arrays(*map(_data, args))

    inputs = []
    dtypes = []
    for array, arg in zip(arrays, args, strict=True):
        for offset in range(pack):
            inputs.append(array.ravel()[offset::pack])
            dtypes.append(arg.dtype)
    outputs = _applied(without_constexpr(scalar_fn), inputs, dtypes)

    results = []
    for first in range(0, len(outputs), pack):
        interleaved = np.stack([_data(output) for output in outputs[first : first + pack]], -1)
        results.append(_tensor(interleaved.reshape(arrays[0].shape), outputs[first].dtype))
    return results[0] if len(outputs) == 1 else tuple(results)


def _combined(function: Any, inputs: Sequence[Any], left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    """Apply a combining function. `left` and `right` each have one array for each tensor of `inputs`."""
    dtypes = [tensor.dtype for tensor in inputs]
    return [_data(result) for result in _applied(function, [*left, *right], dtypes + dtypes)]


def _applied(function: Any, arrays: Sequence[Array], dtypes: Sequence[Any]) -> list[Any]:
    """Apply a kernel's function of scalars to arrays of one shape. Return a tensor for each of its results."""

    def call(values: Sequence[Array]) -> list[Any]:
        results = as_tensor(function(*map(_tensor, values, dtypes)))
        return [results] if isinstance(results, tl.tensor) else list(results)

    shape = arrays[0].shape
    try:
        return [_tensor(np.broadcast_to(_data(result), shape), result.dtype) for result in call(arrays)]
    except NotScalarError:  # The function branches on a value, so it must be called for each element.
        by_element = [call([array[index] for array in arrays]) for index in np.ndindex(shape)]

    tensors = []
    for elements in zip(*by_element, strict=True):
        data = np.reshape([_data(element) for element in elements], shape)
        tensors.append(_tensor(data, elements[0].dtype))
    return tensors


def _tensor(data: Array, dtype: Any) -> Any:
    """An array as a `tl.tensor`. The interpreter holds a scalar as an array of one element."""
    handle = Handle(np.array(data, ndmin=1, order="C"), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.shape else dtype)


def _data(tensor: Any) -> Array:
    """The inverse of `_tensor`."""
    return np.reshape(tensor.handle.data, [int(size) for size in tensor.shape])
