"""The op behind `tkernels.optim`: one step of Adagrad or Adam, on the rows that sparse gradients name.

`update.py` says what its arguments are. The gradients of a repeated row are added up in a fixed order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.key_parts import access_name, dense_rows, source_rows
from tkernels.ops.numbering import by_sorting
from tkernels.ops.pooling import in_torch, random_bags
from tkernels.ops.random_inputs import Draw, size_in, width_in
from tkernels.ops.updates import on_cpu, update_kernels
from tkernels.ops.updates.update import Update
from tkernels.shapes import updates

Tensors = Sequence[Tensor]


def sparse_update(*args: Any) -> None:
    """Make the step that `Update(*args)` describes, in place."""
    with torch.no_grad():
        sparse_update_op(*args)


# What the op computes


def _reference(*args: Any) -> None:
    """No shape here depends on the data, so it never waits for a device. A bad index raises before any write."""
    update = Update(*args)
    mean_gain, square_gain = update.gains

    writes = []
    for number, table in enumerate(update.tables):
        index = update.indices[number][0]
        if not index.shape[0]:
            continue
        # Each position gets the whole gradient of its row. So a repeated row is written several times, but alike.
        codes = by_sorting.number(index.new_empty(0), index).codes
        grad = in_torch.sums_by_bag(update.values[number], codes, index.shape[0]).index_select(0, codes)
        if update.maximize:
            grad = -grad

        square = update.squares[number].index_select(0, index)
        if update.means:
            mean = update.means[number].index_select(0, index)
            direction = mean + (grad - mean) * mean_gain
            square = square + (grad * grad - square) * square_gain
            writes.append((update.means[number], index, direction))
        else:
            direction = grad
            square = square + grad * grad
        weight = table.index_select(0, index) - update.rates[number] * (direction / (square.sqrt() + update.eps))
        writes += [(update.squares[number], index, square), (table, index, weight)]

    for target, index, rows in writes:
        target.index_copy_(0, index, rows)


def _on_cpu(*args: Any) -> None:
    if not on_cpu.update_if_suited(Update(*args)):
        _reference(*args)


# The launch


def _launch(
    config: Config,
    out: None,
    tables: Tensors,
    squares: Tensors,
    means: Tensors,
    indices: Tensors,
    values: Tensors,
    rates: Sequence[float],
    eps: float,
    betas: Sequence[float] = (),
    maximize: bool = False,
) -> None:
    update_kernels.launch_update(config, Update(tables, squares, means, indices, values, rates, eps, betas, maximize))


# Routing and tuning


def _key(*args: Any) -> Key:
    """`rows` is the length of the longest table. `picks` and `width` are means over the tables."""
    update = Update(*args)
    tables = update.tables
    matrices = [*tables, *update.values]
    row_bytes = [table.shape[1] * table.itemsize for table in tables]
    return {
        "dtype": dtype_name(tables[0].dtype),
        "layout": "dense" if all(table.is_contiguous() for table in tables) else "strided",
        "access": access_name(*row_bytes, *[matrix.data_ptr() for matrix in matrices]),
        "rule": "adam" if update.means else "adagrad",
        "pieces": bucket(len(tables)),
        "rows": source_rows(max([table.shape[0] for table in tables]), sum(row_bytes)),
        "picks": bucket(sum([index.shape[1] for index in update.indices]) // len(tables)),
        "width": bucket(sum([table.shape[1] for table in tables]) // len(tables)),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> Update:
    """Random arguments that have this key, for tuning and checking."""
    dtype = dtype_named(key["dtype"])
    return random_update(
        Draw(device, seed),
        tables=int(key["pieces"]),
        shape=(size_in(key, "rows"), width_in(int(key["width"]), key["access"], dtype)),
        picks=size_in(key, "picks"),
        is_adam=key["rule"] == "adam",
        dtype=dtype,
        strided=key["layout"] == "strided",
    )


def random_update(
    draw: Draw,
    *,
    tables: int,
    shape: tuple[int, int],
    picks: int,
    is_adam: bool = False,
    dtype: torch.dtype = torch.float32,
    strided: bool = False,
) -> Update:
    """A step for several tables of one `shape`. Each gradient has `picks` rows, which follow Zipf's law."""
    rows, width = shape
    each = range(tables)
    return Update(
        tables=[draw.values(shape, dtype, strided=strided) for _ in each],
        squares=[draw.values(shape, dtype).abs_() for _ in each],
        means=[draw.values(shape, dtype) for _ in each if is_adam],
        indices=[draw.skewed_indices(picks, rows)[None] for _ in each],
        values=[random_bags.whole_numbers(draw, (picks, width), dtype) for _ in each],
        rates=[0.5 / (number + 1) for number in each],
        eps=0.01,
        betas=(0.8, 0.9) if is_adam else (),
    )


def _bytes_moved(*args: Any) -> int:
    """The gradients are read. The table's row and its state are read and written, as if no row were repeated."""
    update = Update(*args)
    matrices = 3 if update.means else 2
    value_bytes = sum([values.nbytes for values in update.values])
    return value_bytes * (1 + 2 * matrices) + sum([index.nbytes for index in update.indices])


def _swept_arguments(picks: int, draw: Draw) -> Update:
    return random_update(draw, tables=8, shape=(picks, 16), picks=picks)


# The declaration


def _example(rule: str) -> Key:
    return {**dense_rows("float32"), "rule": rule, "pieces": 8, "rows": 2**16, "picks": 2**14, "width": 32}


sparse_update_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="sparse_update",
        meta=updates.sparse_update,
        reference=_reference,
        cpu=_on_cpu,
        mutates=("tables", "squares", "means"),
        tolerance=2e-6,  # torch's square root on a CPU is not always the nearest float.
        space=update_kernels.SPACE,
        default=update_kernels.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[_example("adagrad"), _example("adam")],
        sweep=sweeps.by_size(
            sparse_update,
            unit="Zipf rows for each of 8 tables of 16 float32, by Adagrad",
            unit_bytes=512,
            arguments=_swept_arguments,
        ),
    ),
)
sparse_update_op.serves(sparse_update)
