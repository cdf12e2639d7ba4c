"""The searches in a compiled loop, for CPU tensors that have passed their shape rules. None leaves a call to torch."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from tkernels.core.keys import dtype_name
from tkernels.cpu.loading import load, loops
from tkernels.cpu.threads import Outcome, share
from tkernels.cpu.vectors import new_output, new_vector
from tkernels.ops.searches.search_kernel import UNKNOWN_TO_TORCH

# A call with fewer values is small, and not worth loading numba for.
FEWEST_VALUES = 2**14
_VALUES_IN_A_PART = 2**12
# The loop's positions are int32, so that a vector holds twice as many.
_MOST_KEYS = 2**31 - 2
# The dtypes that torch searches, and for each the compiled one that holds it exactly.
_COMPILED = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float32),
    **dict.fromkeys([torch.uint8, torch.int8, torch.int16, torch.int32], torch.int32),
    torch.float64: torch.float64,
    torch.int64: torch.int64,
}


@cache
def _loop_for(dtype: torch.dtype) -> Callable[..., Outcome]:
    search_for: Callable[[str], Callable[..., Outcome]] = loops("searches", "search").search_for
    return load(lambda: search_for(dtype_name(dtype)))


def _common_dtype(input: Tensor, keys: Tensor) -> torch.dtype | None:
    """What the reference compares them in, if the loop serves it."""
    first, second = (torch.int64 if each.dtype in UNKNOWN_TO_TORCH else each.dtype for each in (input, keys))
    return torch.promote_types(first, second) if first in _COMPILED and second in _COMPILED else None


def _readable(tensor: Tensor, common: torch.dtype) -> Tensor:
    if tensor.dtype is not common or common is not _COMPILED[common]:
        tensor = tensor.detach().to(common).to(_COMPILED[common])
    return tensor.contiguous().resolve_neg()


def _search(
    input: Tensor, keys: Tensor, bounds: Tensor, run: int, longest: int, out_int32: bool, right: bool
) -> Tensor | None:
    """`loops.search.search` says what `keys`, `bounds` and `run` are."""
    common = _common_dtype(input, keys)
    if common is None or not (input.data_ptr() and keys.data_ptr()):  # torch's lazy zeros have no memory.
        return None
    if common is not _COMPILED[common] and keys.numel() > input.numel():  # Widening them would cost more than it gains.
        return None
    out = new_output(input, input.shape, torch.int32 if out_int32 else torch.int64)
    tables = new_vector(_readable(keys, common)), new_vector(bounds), run, longest.bit_length()
    values, loop = new_vector(_readable(input, common)), _loop_for(_COMPILED[common])
    share(loop, input.numel(), _VALUES_IN_A_PART, new_vector(out), values, tables, bool(right), 0)
    return out


def searchsorted(sequence: Tensor, input: Tensor, out_int32: bool = False, right: bool = False) -> Tensor | None:
    if not 0 < sequence.numel() <= _MOST_KEYS:
        return None
    length = sequence.shape[-1]
    bounds = torch.arange(0, sequence.numel() + 1, length, dtype=torch.int32, device="cpu")
    return _search(input, sequence, bounds, input.shape[-1] if sequence.ndim > 1 else 1, length, out_int32, right)


def bucketize(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor | None:
    return searchsorted(boundaries, input, out_int32, right)


def bucketize_columns(input: Tensor, boundaries: Sequence[Tensor], out_int32: bool, right: bool) -> Tensor | None:
    if input.numel() < FEWEST_VALUES:
        return None
    lengths = [edges.numel() for edges in boundaries]
    common, *others = {_common_dtype(input, edges) for edges in boundaries}
    if common is None or others or not 0 < sum(lengths) <= min(input.numel(), _MOST_KEYS):  # The keys are copied.
        return None
    keys = torch.cat([edges if edges.dtype is common else edges.to(common) for edges in boundaries])
    if keys.isnan().any():  # This op puts them above every number, and the loop does as torch does.
        return None
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    return _search(input, keys, bounds, 1, max(lengths), out_int32, right)
