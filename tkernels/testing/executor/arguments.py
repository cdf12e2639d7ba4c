"""Turns the arguments of a launch into the bits of the kernel's parameters, as Triton's launcher does."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.executor import ptx
from tkernels.testing.standin.device import RecordedLaunch

if HAS_TRITON:
    from tkernels.testing.private import driver_internals


class Arguments:
    """The `bits` of each parameter, the `tensors` behind them, and the 64-bit `integers`, which may be addresses."""

    def __init__(self, launch: RecordedLaunch) -> None:
        arguments = list(_plain_arguments(launch))
        self.bits = [_parameter_bits(kind, value) for kind, value in arguments]
        self.integers = [int(value) for kind, value in arguments if kind in ("i64", "u64")]
        # A library may pass an object that has only `data_ptr()`. Its tensor is found by that address.
        pointers = [(kind, value) for kind, value in arguments if kind.startswith("*")]
        self.integers += [_parameter_bits(kind, value) for kind, value in pointers if _tensor_behind(value) is None]
        self.tensors = [tensor for _, value in arguments if (tensor := _tensor_behind(value)) is not None]
        if other_devices := {str(tensor.device) for tensor in self.tensors if not tensor.is_cpu}:
            raise ValueError(f"{launch.name}: the executor takes CPU tensors, but one is on {min(other_devices)}")


def _plain_arguments(launch: RecordedLaunch) -> Iterator[tuple[str, Any]]:
    """The type and the value of each parameter. The last is the scratch memory in which a kernel makes descriptors."""
    yield from driver_internals.expanded_arguments(launch.compiled, launch.args)
    # The program's own allocator is not used, since it would ask for a GPU's memory.
    size = driver_internals.global_scratch_bytes(launch.compiled) * int(np.prod(launch.grid))
    yield "*i8", torch.empty(size, dtype=torch.int8, device="cpu") if size else None


def _tensor_behind(value: Any) -> torch.Tensor | None:
    # A descriptor keeps its tensor in `base`, and so does a reinterpreted tensor.
    while not isinstance(value, torch.Tensor) and hasattr(value, "base"):
        value = value.base
    return value if isinstance(value, torch.Tensor) else None


def _parameter_bits(kind: str, value: Any) -> int:
    """The bits that Triton's launcher passes for an argument. `kind` is its type, such as `i32` or `*fp16`."""
    if kind.startswith("*"):
        if hasattr(value, "data_ptr"):
            return int(value.data_ptr())
        return int(value or 0)  # It is a plain address, or None.
    if kind == "tensormap":
        return _tensor_map_bits(value)
    if kind == "fp64":
        return int.from_bytes(struct.pack(">d", value))
    if kind in ("fp32", "f32", "fp16", "bf16"):
        with np.errstate(over="ignore"):
            bits = int.from_bytes(np.array(value, ">f2" if kind == "fp16" else ">f4").tobytes())
        return bits >> 16 if kind == "bf16" else bits  # A bfloat16 is the upper half of a float32.
    return int(value)


def _tensor_map_bits(described: "driver_internals.HostTensorMap") -> int:
    """A tensor map lists its dimensions from the innermost out, and leaves out the stride of the innermost."""
    tensor_map = ptx.TensorMap(
        global_address=described.base.data_ptr(),
        global_stride=tuple(stride * described.element_bytes for stride in described.strides[-2::-1]),
        global_dim=described.shape[::-1],
        box_dim=described.box[::-1],
        element_stride=(1,) * len(described.shape),
        rank=len(described.shape) - 1,
        elemtype=described.element_type,
        swizzle_mode=described.swizzle,
        fill_mode=described.fills_with_nan,
    )
    return int.from_bytes(bytes(tensor_map), "little")
