"""Keys of the bag kernel's ops, and random arguments for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.core.keys import Key, bucket, dtype_name
from tkernels.ops.key_parts import access_name, dense_rows, source_rows
from tkernels.ops.random_inputs import Draw, size_in, width_in

# One unit in the last place of bfloat16: torch's `embedding_bag` on a CPU rounds a tie away from zero, and not to even.
RTOL = 2**-7


def key_of(tables: Sequence[Tensor], count: int, bags: int, reduce: str, weights: Tensor | None = None) -> Key:
    """`count` is that of one table's indices."""
    row_bytes = [table.shape[1] * table.itemsize for table in tables]
    return {
        "dtype": "+".join(sorted({dtype_name(table.dtype) for table in tables})),
        "layout": "dense" if all(table.is_contiguous() for table in tables) else "strided",
        "access": access_name(*row_bytes, *[table.data_ptr() for table in tables]),
        "reduce": reduce if weights is None else "weighted",
        "rows": source_rows(max([table.shape[0] for table in tables]), sum(row_bytes)),
        "bags": bucket(bags),
        "picks": bucket(count),
        "width": bucket(sum([table.shape[1] for table in tables]) // len(tables)),
    }


def example(dtype: str, reduce: str, *, rows: int, bags: int, picks: int, width: int) -> Key:
    return {**dense_rows(dtype), "reduce": reduce, "rows": rows, "bags": bags, "picks": picks, "width": width}


def whole_numbers(draw: Draw, shape: Sequence[int], dtype: torch.dtype, *, strided: bool = False) -> Tensor:
    """Floats whose sums are exact in any order, so that a check can be strict."""
    return draw.values(shape, dtype, strided=strided).mul_(2).round_().add_(0.0)  # The sum turns -0.0 into 0.0.


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def bags_for(key: Key, draw: Draw, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, str, Tensor | None]:
    """A table, an index, offsets, the reduction and weights."""
    count, bags = size_in(key, "picks"), size_in(key, "bags")
    shape = (size_in(key, "rows"), width_in(int(key["width"]), key["access"], dtype))
    table = whole_numbers(draw, shape, dtype, strided=key["layout"] == "strided")
    offsets = offsets_of(torch.bincount(draw.indices((count,), bags), minlength=bags)[:bags])
    weights = whole_numbers(draw, (count,), dtype) if key["reduce"] == "weighted" else None
    return table, draw.indices((count,), shape[0]), offsets, str(key["reduce"]) if weights is None else "sum", weights


def bytes_read(table: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None = None) -> int:
    picked = index.shape[0] * table.shape[1] * table.itemsize
    return picked + index.nbytes + offsets.nbytes + (0 if weights is None else weights.nbytes)


def bags(draw: Draw, count: int, longest: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The index and the offsets of `count` bags, each of 1 to `longest` rows."""
    offsets = offsets_of(draw.indices((count,), longest) + 1)
    return draw.indices((int(offsets[-1]),), rows), offsets


def multi_hot(draw: Draw, tables: int, shape: tuple[int, int], count: int, longest: int) -> list[list[Tensor]]:
    each = [(whole_numbers(draw, shape, torch.float32), *bags(draw, count, longest, shape[0])) for _ in range(tables)]
    return [list(column) for column in zip(*each, strict=True)]
