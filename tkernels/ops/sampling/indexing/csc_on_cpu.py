"""`csc.sort_into_columns` on CPU tensors, in linear time.

A single counting sort would miss the cache at every edge of a large graph. So the edges are first dealt into blocks of
neighbouring targets, and then each block is sorted inside the cache.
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
# A pass writes to one place for each value of its digit. With more bits than this, those writes miss the cache too.
_DIGIT_BITS = 11
_ALL_BITS = -1


class _Digit(NamedTuple):
    """The part of a key that one pass sorts by: `(key - least) >> shift & mask`, which is below `bound`."""

    least: int
    shift: int
    mask: int
    bound: int


def sort_into_columns(
    source: Tensor, target: Tensor, num_targets: int, time: Tensor | None, row_dtype: torch.dtype, id_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """`(colptr, row, edge_ids)`, as `csc.sort_into_columns` describes them."""
    num_edges = len(source)
    colptr = zeros(num_targets + 1, torch.int64)
    row = zeros(num_edges, row_dtype)
    edge_ids = zeros(num_edges, id_dtype)
    if num_edges == 0:
        return colptr, row, edge_ids

    # Deal the edges into blocks of `1 << shift` targets. Their sources and ids go straight into the results' memory.
    most_blocks = min(num_edges // _EDGES_PER_BLOCK + 1, 2**_DIGIT_BITS)
    shift = ((num_targets - 1) // most_blocks).bit_length()
    block_digit = _Digit(least=0, shift=shift, mask=_ALL_BITS, bound=((num_targets - 1) >> shift) + 1)
    edge_numbers = source.new_empty(0)  # See `_counting_sort`.
    given = [target, source, edge_numbers]
    dealt = [zeros(num_edges, torch.int32 if num_targets <= 2**31 else torch.int64), row, edge_ids]
    if time is not None:
        given.insert(0, time)
        dealt.insert(0, zeros(num_edges, time.dtype))
    block_bounds = _counting_sort(target, block_digit, given, dealt)

    # Sort each block by time, and then by target.
    for block, (start, end) in enumerate(pairwise(block_bounds.tolist())):
        first_target = block << shift
        end_target = min((block + 1) << shift, num_targets)
        fields = [field[start:end].clone() for field in dealt]
        if time is None or start == end:
            targets, *sources_and_ids = fields[-3:]
        else:
            targets, *sources_and_ids = _sorted_by_time(*fields)
        target_digit = _Digit(least=first_target, shift=0, mask=_ALL_BITS, bound=end_target - first_target)
        bounds = _counting_sort(targets, target_digit, sources_and_ids, [row[start:end], edge_ids[start:end]])
        torch.add(bounds, start, out=colptr[first_target : end_target + 1])
    return colptr, row, edge_ids


def zeros(length: int, dtype: torch.dtype) -> Tensor:
    """Zeros that NumPy allocates. It asks for huge pages, which speed up the random accesses to a graph."""
    return torch.from_numpy(np.zeros(length, f"i{dtype.itemsize}")).view(dtype)


def _counting_sort(keys: Tensor, digit: _Digit, values: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    """Sort each of `values` into its result, by one digit of `keys`. Return where each digit's entries start.

    An empty tensor among `values` stands for 0, 1, 2, ...
    """
    sorting = loops("sampling.cpu", "sorting")
    bounds = zeros(digit.bound + 1, torch.int64)
    by_digit = (vector(keys), digit.least, digit.shift, digit.mask)
    sorting.find_bounds(*by_digit, vector(bounds))
    for unsorted, result in zip(values, results, strict=True):
        sorting.distribute(*by_digit, vector(bounds.clone()), vector(unsorted), vector(result))
    return bounds


def _sorted_by_time(time: Tensor, *others: Tensor) -> list[Tensor]:
    """`others`, in the order of `time`. It is a radix sort, of six passes at most."""
    least, most = map(int, time.aminmax())
    values = [time, *others]
    for shift in range(0, (most - least).bit_length(), _DIGIT_BITS):
        digit = _Digit(least=least, shift=shift, mask=2**_DIGIT_BITS - 1, bound=2**_DIGIT_BITS)
        results = [torch.empty_like(each) for each in values]
        _counting_sort(values[0], digit, values, results)
        values = results
    return values[1:]
