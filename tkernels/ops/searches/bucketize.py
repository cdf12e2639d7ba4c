"""The bucket of each value: `boundaries[i - 1] < x <= boundaries[i]`, or with `right`, `<=` and `<`. NaN goes last."""

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import Declined, check_flags, computed_into, current_backend, tensor_or_number
from tkernels.core.context import observers
from tkernels.core.declaration import CpuMinimum
from tkernels.core.keys import Key, bucket, dtype_name
from tkernels.core.routing import LAUNCH_BOUND
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.random_inputs import Draw, dtypes_in, size_in
from tkernels.ops.searches import on_cpu, search_kernel
from tkernels.ops.searches.search_kernel import UNKNOWN_TO_TORCH, searchable
from tkernels.shapes.sizes import require_tensor


def _meta(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> shapes.TensorMeta:
    return shapes.bucketize(input, boundaries, out_int32=out_int32)


def _reference(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return torch.bucketize(searchable(input), searchable(boundaries), out_int32=out_int32, right=right)


def dtype_pair(values: Tensor, table: Tensor) -> str:
    return dtype_name(values.dtype) + ("" if values.dtype == table.dtype else f"+{dtype_name(table.dtype)}")


def _key(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Key:
    return {
        "dtype": dtype_pair(input, boundaries),
        "out": "int32" if out_int32 else "int64",
        "layout": "dense" if input.is_contiguous() else "strided",
        "values": bucket(input.numel()),
        "boundaries": bucket(boundaries.numel()),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor, Tensor, bool, bool]:
    draw, dtypes = Draw(device, seed), dtypes_in(key)
    input = draw.values((size_in(key, "values"), 2 if key["layout"] == "strided" else 1), dtypes[0])[:, 0]
    return input, draw.ascending((size_in(key, "boundaries"),), dtypes[-1]), key["out"] == "int32", bool(seed % 2)


def _bytes_moved(input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> int:
    return input.numel() * (input.itemsize + (4 if out_int32 else 8)) + boundaries.numel() * boundaries.itemsize


def _launch(config: Config, out: Tensor, input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> None:
    search_kernel.launch_search(config, out, boundaries, input, right)


def as_searched(value: Tensor | float, table: Tensor) -> Tensor:
    """A number as the tensor that torch would search for."""
    if not isinstance(value := tensor_or_number(value), (int, float)):
        is_unknown = value.dtype in UNKNOWN_TO_TORCH or table.dtype in UNKNOWN_TO_TORCH
        if is_unknown and table.is_cpu and current_backend() == "auto":
            raise Declined("torch gets small calls and refuses this dtype, so it gets large ones too")
        return value  # type: ignore[no-any-return]
    if current_backend() != "triton" and not observers:
        raise Declined(LAUNCH_BOUND)
    exact = torch.full((), value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device=table.device)
    return exact.to(torch.result_type(table, value))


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
    check_flags(out_int32, right)
    if out is not None:
        require_tensor("input", input)  # torch has no `out=` for a number here.
        return computed_into(out, (), lambda: bucketize(input, boundaries, out_int32=out_int32, right=right))
    result: Tensor = bucketize_op.serve(as_searched(input, boundaries), boundaries, out_int32, right)
    return result


bucketize_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="bucketize",
        fusable=True,
        meta=_meta,
        reference=_reference,
        cpu=on_cpu.bucketize,
        space=search_kernel.SPACE,
        default=search_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        fits=search_kernel.fits,
        unsupported=lambda input, boundaries, out_int32, right: search_kernel.unsupported_dtypes(input, boundaries),
        prefer_torch=search_kernel.prefer_torch,
        examples=[
            {"dtype": "float32", "out": "int64", "layout": "dense", "values": 2**22, "boundaries": 256},
            {"dtype": "bfloat16+int8", "out": "int32", "layout": "strided", "values": 2**22, "boundaries": 16},
        ],
        cpu_minimum=CpuMinimum("input", position=0, elements=on_cpu.FEWEST_VALUES),
        sweep=sweeps.by_size(
            bucketize,
            "float32 values, 255 boundaries",
            8,
            lambda n, draw: (draw.values((n,), torch.float32), draw.ascending((255,), torch.float32)),
        ),
    ),
)
bucketize_op.serves(
    bucketize,
    aten=["bucketize.Tensor", "bucketize.Scalar"],
    torch_op=bridge.TorchOp(
        "bucketize(Tensor input, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
        rule=shapes.bucketize,
    ),
    bytes_moved=lambda input, boundaries, out_int32=False, **_: _bytes_moved(input, boundaries, out_int32, False),
    checked_as=lambda function, *args: function(*args[:2], out_int32=args[2], right=args[3]),
)
