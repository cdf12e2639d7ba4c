"""`tkernels.bucketize`, and the op behind it, which finds the bucket of each value among sorted boundaries.

A value x is in bucket i if `boundaries[i - 1] < x <= boundaries[i]`. With `right`, the test is
`boundaries[i - 1] <= x < boundaries[i]`. NaN goes to the last bucket.
"""

from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import keys
from tkernels.core.declaration import CpuMinimum
from tkernels.core.space import Config
from tkernels.ops import random_inputs, size_rule, sweeps
from tkernels.ops.searches import on_cpu, operands, search_kernel
from tkernels.shapes.sizes import require_tensor


@bridge.drop_in(torch.bucketize)
def bucketize(
    input: Tensor | float,
    boundaries: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.bucketize`."""
    bridge.check_flags(out_int32, right)
    if out is not None:
        require_tensor("input", input)  # torch does not take `out=` together with a number.
        return bridge.computed_into(out, (), lambda: bucketize(input, boundaries, out_int32=out_int32, right=right))

    values = operands.values_as_tensor(input, boundaries)
    result: Tensor = bucketize_op.serve(values, boundaries, out_int32, right)
    return result


# What the op computes


def _meta(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    return shapes.bucketize(input, boundaries, out_int32=out_int32)


def _reference(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    values = operands.searchable(input)
    table = operands.searchable(boundaries)
    return torch.bucketize(values, table, out_int32=out_int32, right=right)


# The launch


def _launch(config: Config, out: Tensor, input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> None:
    search_kernel.launch_search(config, out, table=boundaries, values=input, right=right)


# Routing and tuning


def _unsupported(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> str | None:
    return operands.unsupported_dtypes(input, boundaries)


def _key(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> keys.Key:
    """The coarse description of a call under which a tuned config is stored."""
    return {
        "dtype": operands.dtype_pair(input, boundaries),
        "out": "int32" if out_int32 else "int64",
        "layout": "dense" if input.is_contiguous() else "strided",
        "values": keys.bucket(input.numel()),
        "boundaries": keys.bucket(boundaries.numel()),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensor, Tensor, bool, bool]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    dtypes = random_inputs.dtypes_in(key)
    stride = 2 if key["layout"] == "strided" else 1
    input = draw.values((random_inputs.size_in(key, "values"), stride), dtypes[0])[:, 0]
    boundaries = draw.ascending((random_inputs.size_in(key, "boundaries"),), dtypes[-1])

    out_int32 = key["out"] == "int32"
    right = seed % 2 == 1  # It is not in the key, so the seeds take turns.
    return input, boundaries, out_int32, right


def _bytes_moved(input: Tensor, boundaries: Tensor, out_int32: bool = False, *_: object, **__: object) -> int:
    """The values and the boundaries are read once, and a position is written for each value."""
    position_bytes = 4 if out_int32 else 8
    return input.numel() * (input.itemsize + position_bytes) + boundaries.numel() * boundaries.itemsize


def _swept_arguments(values: int, draw: random_inputs.Draw) -> tuple[Tensor, Tensor]:
    return draw.values((values,), torch.float32), draw.ascending((255,), torch.float32)


# The declaration


def call_with_keywords(function: Any, first: Tensor, second: Tensor, out_int32: bool, right: bool) -> Any:
    """For `check`: call `bucketize` or `searchsorted`, which take their op's flags only by keyword."""
    return function(first, second, out_int32=out_int32, right=right)


bucketize_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="bucketize",
        meta=_meta,
        reference=_reference,
        cpu=on_cpu.bucketize,
        cpu_minimum=CpuMinimum("input", position=0, elements=on_cpu.FEWEST_VALUES),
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
            {"dtype": "float32", "out": "int64", "layout": "dense", "values": 2**22, "boundaries": 256},
            {"dtype": "bfloat16+int8", "out": "int32", "layout": "strided", "values": 2**22, "boundaries": 16},
        ],
        sweep=sweeps.by_size(
            bucketize, unit="float32 values, 255 boundaries", unit_bytes=8, arguments=_swept_arguments
        ),
    ),
)
bucketize_op.serves(
    bucketize,
    checked_as=call_with_keywords,
    aten=["bucketize.Tensor", "bucketize.Scalar"],
    torch_op=bridge.TorchOp(
        "bucketize(Tensor input, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
        rule=shapes.bucketize,
    ),
    bytes_moved=_bytes_moved,
)
