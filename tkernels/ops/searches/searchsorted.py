"""`tkernels.searchsorted`, and the op behind it, which finds where each value would go in a sorted sequence.

A 1-D sequence serves all the values, as in `bucketize`. A sequence of higher rank holds a sorted row for each row of
the values.
"""

from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import keys
from tkernels.core.context import call_nested
from tkernels.core.declaration import CpuMinimum
from tkernels.core.space import Config
from tkernels.ops import random_inputs, size_rule, sweeps
from tkernels.ops.searches import on_cpu, operands, search_kernel
from tkernels.ops.searches.bucketize import bucketize_op, call_with_keywords


@bridge.drop_in(torch.searchsorted)
def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    out: Tensor | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """As `torch.searchsorted`."""
    bridge.check_flags(out_int32, right)
    if out is not None:
        options: dict[str, Any] = {"out_int32": out_int32, "right": right, "side": side, "sorter": sorter}
        return bridge.computed_into(out, (), lambda: searchsorted(sorted_sequence, input, **options))

    if side is not None:
        if side not in ("left", "right") or (right and side == "left"):
            raise ValueError(f"side must be 'left' or 'right' and agree with right={right}, but is {side!r}")
        right = side == "right"
    values = operands.values_as_tensor(input, sorted_sequence)

    if sorter is not None:
        if bridge.current_backend() != "triton":
            args = (sorted_sequence, values, out_int32, right)
            searchsorted_op.kernels.decline(args, "torch follows a sorter without copying the sequence")
        sorted_sequence = _apply_sorter(sorted_sequence, sorter)

    result: Tensor = searchsorted_op.serve(sorted_sequence, values, out_int32, right)
    return result


def _apply_sorter(sequence: Tensor, sorter: Tensor) -> Any:
    """A sorted copy of `sequence`. `sorter` holds the positions that put each of its rows in order."""
    if sorter.dtype != torch.int64 or sorter.shape != sequence.shape:
        raise ValueError("sorter must be int64 and have the shape of sorted_sequence")
    if sorter.numel():
        least, greatest = sorter.aminmax()
        # Reading these waits for the device, as torch's own check does.
        if int(least) < 0 or int(greatest) >= sequence.shape[-1]:
            raise ValueError(f"sorter must hold positions below {sequence.shape[-1]}")
    return call_nested(sequence.detach().gather, -1, sorter)


# What the op computes


def _meta(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    return shapes.searchsorted(sequence, input, out_int32=out_int32)


def _reference(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    table = operands.searchable(sequence)
    values = operands.searchable(input)
    return torch.searchsorted(table, values, out_int32=out_int32, right=right)


# The launch


def _launch(config: Config, out: Tensor, sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> None:
    search_kernel.launch_search(config, out, table=sequence, values=input, right=right)


# Routing and tuning


def _unsupported(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> str | None:
    return operands.unsupported_dtypes(input, sequence)


def _key(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> keys.Key:
    """There are `rows` sorted rows. Each holds `boundaries` elements, and is searched for `values` values."""
    rows = sequence.shape[:-1].numel()
    return {
        "dtype": operands.dtype_pair(input, sequence),
        "out": "int32" if out_int32 else "int64",
        "layout": "dense" if input.is_contiguous() else "strided",
        "rows": keys.bucket(rows),
        "values": keys.bucket(input.numel() // max(rows, 1)),
        "boundaries": keys.bucket(sequence.shape[-1]),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensor, Tensor, bool, bool]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    dtypes = random_inputs.dtypes_in(key)
    batch_shape = () if key["rows"] == 1 else (random_inputs.size_in(key, "rows"),)
    values = random_inputs.size_in(key, "values")
    boundaries = random_inputs.size_in(key, "boundaries")
    input = draw.values((*batch_shape, values), dtypes[0], strided=key["layout"] == "strided")
    sequence = draw.ascending((*batch_shape, boundaries), dtypes[-1])

    out_int32 = key["out"] == "int32"
    right = seed % 2 == 1  # It is not in the key, so the seeds take turns.
    return sequence, input, out_int32, right


def _bytes_moved(sorted_sequence: Tensor, input: Tensor, out_int32: bool = False, *_: object, **__: object) -> int:
    return bucketize_op.bytes_moved(input, sorted_sequence, out_int32)


def _swept_arguments(rows: int, draw: random_inputs.Draw) -> tuple[Tensor, Tensor]:
    return draw.ascending((rows, 64), torch.float32), draw.values((rows, 128), torch.float32)


# The declaration


searchsorted_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="searchsorted",
        meta=_meta,
        reference=_reference,
        cpu=on_cpu.searchsorted,
        cpu_minimum=CpuMinimum("input", position=1, elements=on_cpu.FEWEST_VALUES),
        fusable=True,
        space=search_kernel.SPACE,
        default=search_kernel.default_config,
        fits=search_kernel.fits,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        unsupported=_unsupported,
        prefer_torch=size_rule.prefer_torch,
        examples=[
            {"dtype": "float32", "out": "int64", "layout": "dense", "rows": 2**15, "values": 128, "boundaries": 64},
            {"dtype": "int64", "out": "int64", "layout": "dense", "rows": 1, "values": 2**21, "boundaries": 2**21},
        ],
        sweep=sweeps.by_size(
            searchsorted, unit="rows of 128 queries among 64 float32", unit_bytes=1024, arguments=_swept_arguments
        ),
    ),
)
searchsorted_op.serves(
    searchsorted,
    checked_as=call_with_keywords,
    aten=["searchsorted.Tensor", "searchsorted.Scalar"],
    torch_op=bridge.TorchOp(
        "searchsorted(Tensor sorted_sequence, Tensor input, *, bool out_int32=False, bool right=False) -> Tensor",
        rule=shapes.searchsorted,
    ),
    bytes_moved=_bytes_moved,
)
