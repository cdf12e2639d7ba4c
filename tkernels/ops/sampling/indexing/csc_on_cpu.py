"""`csc.sort_into_columns` on CPU tensors, in linear time.

One counting sort would miss the cache at every edge of a large graph. So the edges are first dealt into blocks of
neighbouring targets, and then each block is sorted in the cache.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import vector

_EDGES_PER_BLOCK = 2**16
# Writing to more places than this in turn misses the cache too.
_DIGIT_BITS = 11


class _Digit(NamedTuple):
    """`(key - least) >> shift & mask`, which is below `bound`."""

    least: int
    shift: int
    mask: int
    bound: int


def zeros(length: int, dtype: torch.dtype) -> Tensor:
    """NumPy asks for huge pages, which speed up a graph's random accesses."""
    return torch.from_numpy(np.zeros(length, f"i{dtype.itemsize}")).view(dtype)


def _sort(keys: Tensor, digit: _Digit, values: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    """Sort each of `values` into its result, and return where each digit starts. An empty one stands for 0, 1, ..."""
    bounds, by = zeros(digit.bound + 1, torch.int64), (vector(keys), digit.least, digit.shift, digit.mask)
    loops("sampling.cpu", "sorting").find_bounds(*by, vector(bounds))
    for unsorted, result in zip(values, results, strict=True):
        loops("sampling.cpu", "sorting").distribute(*by, vector(bounds.clone()), vector(unsorted), vector(result))
    return bounds


def _sorted_by_time(time: Tensor, *others: Tensor) -> list[Tensor]:
    """A radix sort, of six passes at most."""
    values, (least, most) = [time, *others], map(int, time.aminmax())
    for shift in range(0, (most - least).bit_length(), _DIGIT_BITS):
        results = [torch.empty_like(each) for each in values]
        _sort(values[0], _Digit(least, shift, 2**_DIGIT_BITS - 1, 2**_DIGIT_BITS), values, results)
        values = results
    return values[1:]


def sort_into_columns(
    source: Tensor, target: Tensor, num_targets: int, time: Tensor | None, row_dtype: torch.dtype, id_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    edges = len(source)
    colptr, row, edge_ids = zeros(num_targets + 1, torch.int64), zeros(edges, row_dtype), zeros(edges, id_dtype)
    if edges == 0:
        return colptr, row, edge_ids
    shift = ((num_targets - 1) // min(edges // _EDGES_PER_BLOCK + 1, 2**_DIGIT_BITS)).bit_length()
    given = [target, source, source.new_empty(0)]
    dealt = [zeros(edges, torch.int32 if num_targets <= 2**31 else torch.int64), row, edge_ids]
    if time is not None:
        given, dealt = [time, *given], [zeros(edges, time.dtype), *dealt]
    blocks = _sort(target, _Digit(0, shift, -1, ((num_targets - 1) >> shift) + 1), given, dealt)
    for block, (start, end) in enumerate(pairwise(blocks.tolist())):
        first, last = block << shift, min((block + 1) << shift, num_targets)
        values = [each[start:end].clone() for each in dealt]
        targets, *rest = values[-3:] if time is None or start == end else _sorted_by_time(*values)
        bounds = _sort(targets, _Digit(first, 0, -1, last - first), rest, [row[start:end], edge_ids[start:end]])
        torch.add(bounds, start, out=colptr[first : last + 1])
    return colptr, row, edge_ids
