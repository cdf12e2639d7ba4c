"""Where each value would go in a sorted sequence: one for all the values, or one for each row."""

from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import check_flags, computed_into, current_backend
from tkernels.core.context import call_nested
from tkernels.core.declaration import CpuMinimum
from tkernels.core.keys import Key, bucket
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.random_inputs import Draw, dtypes_in, size_in
from tkernels.ops.searches import on_cpu, search_kernel
from tkernels.ops.searches.bucketize import as_searched, bucketize_op, dtype_pair
from tkernels.ops.searches.search_kernel import searchable


def _meta(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> shapes.TensorMeta:
    return shapes.searchsorted(sequence, input, out_int32=out_int32)


def _reference(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> Tensor:
    return torch.searchsorted(searchable(sequence), searchable(input), out_int32=out_int32, right=right)


def _key(sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> Key:
    rows = sequence.shape[:-1].numel()
    return {
        "dtype": dtype_pair(input, sequence),
        "out": "int32" if out_int32 else "int64",
        "layout": "dense" if input.is_contiguous() else "strided",
        "rows": bucket(rows),
        "values": bucket(input.numel() // max(rows, 1)),
        "boundaries": bucket(sequence.shape[-1]),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor, Tensor, bool, bool]:
    draw, dtypes = Draw(device, seed), dtypes_in(key)
    rows = () if key["rows"] == 1 else (size_in(key, "rows"),)
    input = draw.values((*rows, size_in(key, "values")), dtypes[0], strided=key["layout"] == "strided")
    sequence = draw.ascending((*rows, size_in(key, "boundaries")), dtypes[-1])
    return sequence, input, key["out"] == "int32", bool(seed % 2)


def _launch(config: Config, out: Tensor, sequence: Tensor, input: Tensor, out_int32: bool, right: bool) -> None:
    search_kernel.launch_search(config, out, sequence, input, right)


def _sorted_by(sequence: Tensor, sorter: Tensor) -> Any:
    if sorter.dtype != torch.int64 or sorter.shape != sequence.shape:
        raise ValueError("sorter must be int64 and have the shape of sorted_sequence")
    # torch waits for the device to check this too.
    if sorter.numel() and not all(0 <= int(extreme) < sequence.shape[-1] for extreme in sorter.aminmax()):
        raise ValueError(f"sorter must hold positions below {sequence.shape[-1]}")
    return call_nested(sequence.detach().gather, -1, sorter)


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
    check_flags(out_int32, right)
    if out is not None:
        flags: dict[str, Any] = {"out_int32": out_int32, "right": right, "side": side, "sorter": sorter}
        return computed_into(out, (), lambda: searchsorted(sorted_sequence, input, **flags))
    if side is not None and (side not in ("left", "right") or (right and side == "left")):
        raise ValueError(f"side must be 'left' or 'right' and agree with right={right}, but is {side!r}")
    rest = (as_searched(input, sorted_sequence), out_int32, right or side == "right")
    if sorter is not None:
        if current_backend() != "triton":
            searchsorted_op.kernels.decline(
                (sorted_sequence, *rest), "torch follows a sorter without copying the sequence"
            )
        sorted_sequence = _sorted_by(sorted_sequence, sorter)
    result: Tensor = searchsorted_op.serve(sorted_sequence, *rest)
    return result


searchsorted_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="searchsorted",
        fusable=True,
        meta=_meta,
        reference=_reference,
        cpu=on_cpu.searchsorted,
        space=search_kernel.SPACE,
        default=search_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=lambda sequence, input, out_int32, right: bucketize_op.bytes_moved(
            input, sequence, out_int32, right
        ),
        fits=search_kernel.fits,
        unsupported=lambda sequence, input, out_int32, right: search_kernel.unsupported_dtypes(input, sequence),
        prefer_torch=search_kernel.prefer_torch,
        examples=[
            {"dtype": "float32", "out": "int64", "layout": "dense", "rows": 2**15, "values": 128, "boundaries": 64},
            {"dtype": "int64", "out": "int64", "layout": "dense", "rows": 1, "values": 2**21, "boundaries": 2**21},
        ],
        cpu_minimum=CpuMinimum("input", position=1, elements=on_cpu.FEWEST_VALUES),
        sweep=sweeps.by_size(
            searchsorted,
            "rows of 128 queries among 64 float32",
            1024,
            lambda n, draw: (draw.ascending((n, 64), torch.float32), draw.values((n, 128), torch.float32)),
        ),
    ),
)
searchsorted_op.serves(
    searchsorted,
    aten=["searchsorted.Tensor", "searchsorted.Scalar"],
    torch_op=bridge.TorchOp(
        "searchsorted(Tensor sorted_sequence, Tensor input, *, bool out_int32=False, bool right=False) -> Tensor",
        rule=shapes.searchsorted,
    ),
    bytes_moved=lambda sequence, input, out_int32=False, **_: bucketize_op.bytes_moved(
        input, sequence, out_int32, False
    ),
    checked_as=lambda function, *args: function(*args[:2], out_int32=args[2], right=args[3]),
)
