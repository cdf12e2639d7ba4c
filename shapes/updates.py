"""The shape rule of the sparse optimizers' update."""

from collections.abc import Sequence

import torch

from tkernels.shapes.sizes import require_tensors
from tkernels.shapes.tensor_meta import Shaped

UPDATED_DTYPES = (torch.float32, torch.float64)


def sparse_update(
    tables: Sequence[Shaped],
    squares: Sequence[Shaped],
    means: Sequence[Shaped],
    indices: Sequence[Shaped],
    values: Sequence[Shaped],
    rates: Sequence[float],
    eps: float,
    betas: Sequence[float] = (),
    maximize: bool = False,
) -> None:
    """The shape rule of the op `sparse_update`. It has no result, because the op writes in place."""
    lists = {"tables": tables, "squares": squares, "means": means, "indices": indices, "values": values}
    for name, tensors in lists.items():
        require_tensors(name, tensors)
    if not len(tables) == len(squares) == len(indices) == len(values) == len(rates) > 0:
        raise ValueError("tables, squares, indices, values and rates must pair up and not be empty")
    if (len(means), len(betas)) not in ((0, 0), (len(tables), 2)):
        raise ValueError("Adam takes a mean for each table and two betas, and Adagrad takes none of either")

    dtype = tables[0].dtype
    if dtype not in UPDATED_DTYPES:
        raise TypeError(f"tables must be float32 or float64, not {dtype}")
    shapes = [table.shape for table in tables]
    for at, (shape, index) in enumerate(zip(shapes, indices, strict=True)):
        if len(shape) != 2:
            raise ValueError(f"tables[{at}] must be 2-D, but has shape {tuple(shape)}")
        if index.shape[:-1] != (1,) or index.dtype is not torch.int64:
            raise TypeError(f"indices[{at}] must be int64 of shape (1, n), but is {index.dtype} {tuple(index.shape)}")

    value_shapes = [(index.shape[1], shape[1]) for index, shape in zip(indices, shapes, strict=True)]
    _require_each("tables", tables, shapes, dtype)
    _require_each("squares", squares, shapes, dtype)
    _require_each("means", means, shapes, dtype)
    _require_each("values", values, value_shapes, dtype)


def _require_each(name: str, tensors: Sequence[Shaped], shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> None:
    for at, tensor in enumerate(tensors):
        if tensor.dtype is not dtype:
            raise TypeError(f"{name}[{at}] must be {dtype} like the first table, not {tensor.dtype}")
        if tensor.shape != shapes[at]:
            raise ValueError(f"{name}[{at}] must have shape {tuple(shapes[at])}, but has {tuple(tensor.shape)}")
