"""The searches on a CPU. These functions prepare the tensors for the compiled loop in `loops/search.py`, and run it.

The arguments must have passed their shape rule. Each function returns None if it leaves a call to torch. None of them
tests whether a call is large enough for the loop: that is up to the caller.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from tkernels.core.keys import dtype_name
from tkernels.cpu.loading import load, loops
from tkernels.cpu.threads import LoopResult, share
from tkernels.cpu.vectors import new_output, new_vector
from tkernels.ops.searches.operands import UNKNOWN_TO_TORCH

# A call with fewer values is not worth loading numba for.
FEWEST_VALUES = 2**14
# Searching this many values is worth handing to another thread.
_VALUES_WORTH_A_THREAD = 2**12
# The loop keeps positions as int32, so that twice as many fit in a SIMD register.
_MOST_BOUNDARIES = 2**31 - 2

# The loop is compiled for four dtypes only. For each dtype that torch can search, this is one that holds it exactly.
_LOOP_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.int32: torch.int32,
    torch.int64: torch.int64,
}


def searchsorted(sequence: Tensor, input: Tensor, out_int32: bool = False, right: bool = False) -> Tensor | None:
    if not 0 < sequence.numel() <= _MOST_BOUNDARIES:
        return None
    length = sequence.shape[-1]
    table_starts = torch.arange(0, sequence.numel() + 1, length, dtype=torch.int32, device="cpu")
    # Each row of the input has its own table. With a single table, any run length gives the same result.
    run_length = input.shape[-1] if sequence.ndim > 1 else 1
    return _search(
        input, sequence, table_starts, run_length=run_length, longest=length, out_int32=out_int32, right=right
    )


def bucketize(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor | None:
    return searchsorted(boundaries, input, out_int32, right)


def bucketize_columns(input: Tensor, boundaries: Sequence[Tensor], out_int32: bool, right: bool) -> Tensor | None:
    # The tables are copied into one tensor, which does not pay if they are larger than the input.
    lengths = [table.numel() for table in boundaries]
    if not 0 < sum(lengths) <= min(input.numel(), _MOST_BOUNDARIES):
        return None

    # The loop compares every column in the same dtype.
    common, *other_dtypes = {_common_dtype(input, table) for table in boundaries}
    if common is None or other_dtypes:
        return None

    tables = torch.cat([table if table.dtype is common else table.to(common) for table in boundaries])
    if tables.isnan().any():  # This op puts a NaN boundary above every number, but the loop treats it as torch does.
        return None

    table_starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    return _search(input, tables, table_starts, run_length=1, longest=max(lengths), out_int32=out_int32, right=right)


def _search(
    input: Tensor, tables: Tensor, table_starts: Tensor, *, run_length: int, longest: int, out_int32: bool, right: bool
) -> Tensor | None:
    """Run the loop.

    Args:
        tables: The boundaries of all the tables, one table after another.
        table_starts: Where each table begins in `tables`, followed by where the last one ends.
        run_length: The tables take turns, and each is searched for this many consecutive values.
        longest: The length of the longest table.
    """
    common = _common_dtype(input, tables)
    if common is None:
        return None
    if not (input.data_ptr() and tables.data_ptr()):  # torch has lazy tensors of zeros, which own no memory.
        return None
    loop_dtype = _LOOP_DTYPES[common]
    if common is not loop_dtype and tables.numel() > input.numel():
        return None  # Converting so many boundaries would cost more than the loop gains.

    out = new_output(input, input.shape, torch.int32 if out_int32 else torch.int64)
    levels = longest.bit_length()
    table_set = (new_vector(_readable(tables, common)), new_vector(table_starts), run_length, levels)
    values = new_vector(_readable(input, common))

    loop = _loop_for(loop_dtype)
    any_number = 0  # numba converts it to the loop's dtype, which is all that the loop reads from it.
    share(loop, input.numel(), _VALUES_WORTH_A_THREAD, new_vector(out), values, table_set, bool(right), any_number)
    return out


def _common_dtype(input: Tensor, table: Tensor) -> torch.dtype | None:
    """The dtype in which the reference compares the two, or None if the loop cannot search one of them."""
    input_dtype = torch.int64 if input.dtype in UNKNOWN_TO_TORCH else input.dtype
    table_dtype = torch.int64 if table.dtype in UNKNOWN_TO_TORCH else table.dtype
    if input_dtype not in _LOOP_DTYPES or table_dtype not in _LOOP_DTYPES:
        return None
    return torch.promote_types(input_dtype, table_dtype)


def _readable(tensor: Tensor, common: torch.dtype) -> Tensor:
    """`tensor` as the loop reads it: contiguous, and in the loop's dtype."""
    loop_dtype = _LOOP_DTYPES[common]
    if tensor.dtype is not common or common is not loop_dtype:
        # Going through the common dtype rounds the values as torch would.
        tensor = tensor.detach().to(common).to(loop_dtype)
    return tensor.contiguous().resolve_neg()


@cache
def _loop_for(dtype: torch.dtype) -> Callable[..., LoopResult]:
    """The loop for one dtype. It is compiled, or loaded from numba's cache, when it is first needed."""
    search_for: Callable[[str], Callable[..., LoopResult]] = loops("searches", "search").search_for
    return load(lambda: search_for(dtype_name(dtype)))
