"""`tkernels.bucketize_columns`, and the op behind it, which gives each column of a matrix its own boundaries.

Column j is bucketized against `boundaries[j]`. The kernel reads the matrix in place, and takes many columns in one
launch. A NaN among the boundaries counts as larger than every number.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import keys
from tkernels.core.space import Config
from tkernels.language.addressing import ceil_div
from tkernels.ops import random_inputs, sweeps
from tkernels.ops.searches import columns_kernel, on_cpu, operands, search_kernel
from tkernels.ops.searches.bucketize import bucketize_op
from tkernels.ops.searches.columns_kernel import COLUMNS_PER_LAUNCH

Tensors = Sequence[Tensor]


def bucketize_columns(input: Tensor, boundaries: Tensors, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`bucketize` of column j of a 2-D `input` against `boundaries[j]`. The boundaries may differ in length."""
    result: Tensor = bucketize_columns_op(input, boundaries, out_int32=out_int32, right=right)
    return result


# What the op computes


def _meta(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    return shapes.bucketize_columns(input, boundaries, out_int32=out_int32)


def _reference(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    if not any(table.is_floating_point() for table in boundaries):
        return _bucketize_each_column(input, boundaries, out_int32, right)

    # Wherever torch's search happens to meet a NaN boundary, it takes it to lie below every number. So the search is
    # given infinities in their place.
    without_nan = []
    for table in boundaries:
        if table.is_floating_point():
            table = table.nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)
        without_nan.append(table)
    positions = _bucketize_each_column(input, without_nan, out_int32, right)

    # An infinite value may have passed those infinities, but only a NaN may pass a NaN boundary.
    numbers_in_table = torch.stack([(table == table).sum(dtype=positions.dtype) for table in boundaries])
    is_nan = input != input
    return torch.where(is_nan, positions, positions.minimum(numbers_in_table)).contiguous()


def _bucketize_each_column(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> Tensor:
    """One `torch.bucketize` for each column. This is the op's result if no boundary is NaN."""
    if not boundaries:
        return torch.empty_like(input, dtype=torch.int32 if out_int32 else torch.int64)
    columns = [
        bucketize_op.reference(column, table, bool(out_int32), bool(right))
        for column, table in zip(input.unbind(1), boundaries, strict=True)
    ]
    return torch.stack(columns, dim=1)


def _on_cpu(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> Tensor | None:
    """The result by the compiled loop or by torch's search, or None to leave the call to the reference."""
    # The size is tested here and not by `cpu_minimum=`, because a small call still gains from the shortcut below.
    if input.numel() >= on_cpu.FEWEST_VALUES:
        positions = on_cpu.bucketize_columns(input, boundaries, out_int32, right)
        if positions is not None:
            return positions

    # On a CPU we can look for NaN boundaries without waiting for a device, and mostly skip the reference's extra work.
    float_tables = [table for table in boundaries if table.is_floating_point()]
    if float_tables and torch.cat(float_tables).isnan().any():
        return None
    return _bucketize_each_column(input, boundaries, out_int32, right)


# The launch


def _launch(
    config: Config, out: Tensor, input: Tensor, boundaries: Tensors, *, out_int32: bool = False, right: bool = False
) -> None:
    # Each column is promoted with its own boundaries. So one launch can take only neighbouring columns whose
    # boundaries have the same dtype.
    first_column = 0
    for _, same_dtype in groupby(boundaries, key=lambda table: table.dtype):
        run = list(same_dtype)
        for start in range(0, len(run), COLUMNS_PER_LAUNCH):
            tables = run[start : start + COLUMNS_PER_LAUNCH]
            columns_kernel.launch_columns(config, out, input, first_column, tables, right)
            first_column += len(tables)


# Routing and tuning


def _unsupported(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> str | None:
    table_of_dtype = {table.dtype: table for table in boundaries}
    for table in table_of_dtype.values():
        if reason := operands.unsupported_dtypes(input, table):
            return reason
    return None


def _key(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> keys.Key:
    """`boundaries` is the length of the longest table."""
    longest = max([table.shape[0] for table in boundaries], default=0)
    return {
        "dtype": keys.dtype_name(input.dtype),
        "out": "int32" if out_int32 else "int64",
        "layout": "dense" if input.is_contiguous() else "strided",
        "rows": keys.bucket(input.shape[0]),
        "columns": keys.bucket(input.shape[1]),
        "boundaries": keys.bucket(longest),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensor, Tensors, bool, bool]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    dtype = keys.dtype_named(key["dtype"])
    rows = random_inputs.size_in(key, "rows")
    columns = random_inputs.size_in(key, "columns")
    input = draw.values((rows, columns), dtype, strided=key["layout"] == "strided")

    # The tables grow evenly from column to column, and the last has the key's length.
    longest = int(key["boundaries"])
    lengths = [ceil_div(longest * (column + 1), columns) for column in range(columns)]
    boundaries = [draw.ascending((length,), dtype) for length in lengths]

    out_int32 = key["out"] == "int32"
    right = seed % 2 == 1  # It is not in the key, so the seeds take turns.
    return input, boundaries, out_int32, right


def _bytes_moved(input: Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> int:
    """The values and the boundaries are read once, and a position is written for each value."""
    position_bytes = 4 if out_int32 else 8
    return input.numel() * (input.itemsize + position_bytes) + sum([table.nbytes for table in boundaries])


def _swept_arguments(rows: int, draw: random_inputs.Draw) -> tuple[Tensor, Tensors]:
    input = draw.values((rows, 16), torch.float32)
    boundaries = [draw.ascending((31,), torch.float32) for _ in range(16)]
    return input, boundaries


# The declaration


bucketize_columns_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="bucketize_columns",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        space=search_kernel.SPACE,
        default=search_kernel.default_config,
        fits=search_kernel.fits,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        unsupported=_unsupported,
        examples=[
            {"dtype": "float32", "out": "int64", "layout": "dense", "rows": 2**18, "columns": 16, "boundaries": 64}
        ],
        sweep=sweeps.by_size(
            bucketize_columns, unit="rows of 16 float32, 31 boundaries each", unit_bytes=128, arguments=_swept_arguments
        ),
    ),
)
bucketize_columns_op.publish(bucketize_columns)
