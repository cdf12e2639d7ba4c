"""One table's bags, pooled with torch's ops: the reference of the pooled gathers, and their path on a CPU."""

import math

import torch
from torch import Tensor

from tkernels.core.private import torch_internals
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import sum_dtype

MODES = {"sum": 0, "mean": 1, "max": 2}


def reference(
    table: Tensor, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None, name: str = "offsets"
) -> Tensor:
    """It holds a row for each index, and every transform of torch can follow it."""
    count, bags = index.shape[0], offsets.shape[0] - 1
    bag_offsets.check(offsets, count, name)
    bag = bag_offsets.bag_of_each(offsets, count)
    is_used = bag_offsets.in_a_bag(bag, offsets)
    # Inductor would wrap a negative index. It does refuse one past the end.
    picks = torch.where(is_used, torch.where(index < 0, table.shape[0], index), 0)
    # Unused places go to a spare bag.
    bag = torch.where(is_used, bag, bags)
    rows = _rows_to_add(table, picks)
    if reduce == "max":
        return _first_maxima(rows, bag, bags).to(table.dtype)
    if weights is not None:
        rows = torch.where(is_used[:, None], rows, 0) * torch.where(is_used, weights, 0).to(rows.dtype)[:, None]
    zeros = rows.new_zeros((bags + 1, table.shape[1]))
    if bag_offsets.is_for_another_runtime():  # The TorchScript exporter's `index_add` does not add up repeated places.
        sums = zeros.scatter_add(0, bag[:, None].expand_as(rows), rows)[:-1]
    else:  # Each is the form that adds in a fixed order on its device.
        sums = (zeros.index_put((bag,), rows, accumulate=True) if rows.is_cuda else zeros.index_add(0, bag, rows))[:-1]
    if reduce == "mean":
        sums = sums / (offsets[1:] - offsets[:-1]).clamp(min=1)[:, None]
    return sums.to(table.dtype, copy=True)


def _rows_to_add(table: Tensor, picks: Tensor) -> Tensor:
    wide = sum_dtype(table.dtype)
    if table.requires_grad and torch.is_grad_enabled():  # So that the gradient adds up in the wide dtype too.
        return table.to(wide).index_select(0, picks)
    return table.index_select(0, picks).to(wide)


def _first_maxima(rows: Tensor, bag: Tensor, bags: int) -> Tensor:
    """Picked from `rows`, so that the first of equal values gets the whole gradient."""
    (count, width), values = rows.shape, rows.detach()
    spread = bag[:, None].expand(count, width)
    largest = values.new_full((bags + 1, width), -torch.inf).scatter_reduce(0, spread, values, "amax")
    is_largest = (values == largest.gather(0, spread)) | values.isnan()
    places = torch.where(is_largest, torch.arange(count, device=bag.device)[:, None], count)
    first = places.new_full((bags + 1, width), count).scatter_reduce(0, spread, places, "amin")[:-1]
    return torch.cat([rows, rows.new_zeros((1, width))]).gather(0, first)


def on_cpu(
    table: Tensor, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None, name: str | None = "offsets"
) -> Tensor:
    """By torch's `embedding_bag`, which holds no row for each index, and trusts its offsets.

    With no `name` to blame, they are known to rise from 0 to the end of the index.
    """
    count = index.shape[0]
    used = slice(0, count) if name is None else bag_offsets.check_on_host(offsets, count, name)
    if used.start == used.stop or not table.shape[1] or (weights is not None and weights.dtype != table.dtype):
        return reference(table, index, offsets, reduce, weights)
    if used.stop - used.start < count:
        index, offsets, weights = index[used], offsets - used.start, None if weights is None else weights[used]
    if index.dtype != offsets.dtype:
        index, offsets = index.long(), offsets.long()
    try:
        result = torch_internals.pooled_rows(table, index, offsets, MODES[reduce], weights)
    except RuntimeError:
        check_index_on_host(index, table.shape[0])
        raise
    if reduce == "max":  # torch drops most NaNs. A sum finds them faster than a search does.
        is_small = table.shape[0] <= count
        is_wrong = (table if is_small else torch_internals.pooled_rows(table, index, offsets, 0, None)).sum().isnan()
        return reference(table, index, offsets, reduce, None) if is_wrong else result
    if reduce == "mean" and table.itemsize == 2 and _is_spoilt_by_rounding(result, offsets):
        if table.shape[0] <= count:
            return on_cpu(table.float(), index, offsets, reduce, None).to(table.dtype)
        return reference(table, index, offsets, reduce, None)
    return result


def _is_spoilt_by_rounding(means: Tensor, offsets: Tensor) -> bool:
    """torch rounds both a bag's sum and its length to the narrow dtype before it divides."""
    if int(offsets.diff().max()) > 2 / torch.finfo(means.dtype).eps:
        return True
    return means.dtype == torch.float16 and not all(math.isfinite(each) for each in means.aminmax())


def check_index_on_host(index: Tensor, rows: int) -> None:
    for value in map(int, index.aminmax()):
        if not 0 <= value < rows:
            raise IndexError(f"index out of range: {value} is no row of a table of {rows}") from None


def spread(pooled: Tensor, offsets: Tensor, count: int) -> Tensor:
    """For each place of an index, the row of its bag, and zeros if it lies in none."""
    bounds = torch.cat([offsets.new_zeros(1), offsets, offsets.new_full((1,), count)])
    places = torch.repeat_interleave(bounds[1:] - bounds[:-1], output_size=count)
    return torch.nn.functional.pad(pooled, (0, 0, 1, 1)).index_select(0, places)
