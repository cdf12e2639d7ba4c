"""What the pooling ops share for tuning and checking: their keys, random arguments, and the count of bytes read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.core.keys import Key, bucket, dtype_name
from tkernels.ops.key_parts import access_name, dense_rows, source_rows
from tkernels.ops.random_inputs import Draw, size_in, width_in

# One unit in the last place of bfloat16. torch's `embedding_bag` on a CPU rounds a tie away from zero, not to even.
RTOL = 2**-7


# Keys


def key_of(tables: Sequence[Tensor], *, picks: int, bags: int, reduce: str, weights: Tensor | None = None) -> Key:
    """The key of a call that pools `tables`. `picks` is the number of indices for each table."""
    row_bytes = [table.shape[1] * table.itemsize for table in tables]
    addresses = [table.data_ptr() for table in tables]
    most_rows = max([table.shape[0] for table in tables])
    mean_width = sum([table.shape[1] for table in tables]) // len(tables)
    return {
        "dtype": "+".join(sorted({dtype_name(table.dtype) for table in tables})),
        "layout": "dense" if all(table.is_contiguous() for table in tables) else "strided",
        "access": access_name(*row_bytes, *addresses),
        "reduce": reduce if weights is None else "weighted",
        "rows": source_rows(most_rows, sum(row_bytes)),
        "bags": bucket(bags),
        "picks": bucket(picks),
        "width": bucket(mean_width),
    }


def example(dtype: str, reduce: str, *, rows: int, bags: int, picks: int, width: int) -> Key:
    """The key of a call on a contiguous, aligned table."""
    return {**dense_rows(dtype), "reduce": reduce, "rows": rows, "bags": bags, "picks": picks, "width": width}


def bytes_read(table: Tensor, index: Tensor, offsets: Tensor | None, weights: Tensor | None = None) -> int:
    """The bytes that pooling one table reads: a row for each index, and the index, offsets and weights themselves."""
    row_bytes = index.shape[0] * table.shape[1] * table.itemsize
    return row_bytes + sum([vector.nbytes for vector in (index, offsets, weights) if vector is not None])


# Random arguments


class RandomBags(NamedTuple):
    """Arguments for pooling one table, in the order in which `gather_reduce` takes them."""

    table: Tensor
    index: Tensor  # type: ignore[assignment]
    offsets: Tensor
    reduce: str
    weights: Tensor | None


def bags_for(key: Key, draw: Draw, dtype: torch.dtype) -> RandomBags:
    """A random table of `dtype` and its bags, with the sizes and the layout of `key`."""
    picks = size_in(key, "picks")
    bag_count = size_in(key, "bags")
    rows = size_in(key, "rows")
    width = width_in(int(key["width"]), key["access"], dtype)
    is_weighted = key["reduce"] == "weighted"

    table = whole_numbers(draw, (rows, width), dtype, strided=key["layout"] == "strided")
    lengths = torch.bincount(draw.indices((picks,), bag_count), minlength=bag_count)[:bag_count]
    weights = whole_numbers(draw, (picks,), dtype) if is_weighted else None
    index = draw.indices((picks,), rows)
    reduce = "sum" if is_weighted else str(key["reduce"])
    return RandomBags(table, index, offsets_of(lengths), reduce, weights)


def bags(draw: Draw, count: int, longest: int, rows: int) -> tuple[Tensor, Tensor]:
    """The index and the offsets of `count` bags, each of 1 to `longest` picks from a table of `rows` rows."""
    offsets = offsets_of(draw.indices((count,), longest) + 1)
    index = draw.indices((int(offsets[-1]),), rows)
    return index, offsets


def multi_hot(draw: Draw, tables: int, shape: tuple[int, int], count: int, longest: int) -> list[list[Tensor]]:
    """Three lists: float32 tables of one `shape`, their indices and their offsets. Each table has `count` `bags`."""
    all_tables, all_indices, all_offsets = [], [], []
    for _ in range(tables):
        all_tables.append(whole_numbers(draw, shape, torch.float32))
        index, offsets = bags(draw, count, longest, rows=shape[0])
        all_indices.append(index)
        all_offsets.append(offsets)
    return [all_tables, all_indices, all_offsets]


def whole_numbers(draw: Draw, shape: Sequence[int], dtype: torch.dtype, *, strided: bool = False) -> Tensor:
    """Random floats with whole values. Their sums are exact in any order, so a check can be strict."""
    rounded = draw.values(shape, dtype, strided=strided).mul_(2).round_()
    return rounded.add_(0.0)  # This turns -0.0 into 0.0.


def offsets_of(lengths: Tensor) -> Tensor:
    """The offsets of bags with these lengths, from 0 to the end of the last bag."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
