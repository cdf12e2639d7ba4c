"""What the benchmark compiles. Each function imports what it needs, and returns a step that takes a length."""

from collections.abc import Callable
from importlib import import_module

import torch
import triton
import triton.language as tl

from tkernels.language.definitions import Value

_HEADS = 2
_HEAD_WIDTH = 64
_WIDTH = _HEADS * _HEAD_WIDTH


def layer() -> Callable[[int], None]:
    """flash-linear-attention's gated delta rule, and then Liger's RMSNorm and SwiGLU, forward and backward."""
    delta_rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    rms_norm = import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction.apply
    swiglu = import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction.apply

    def new(*shape: int) -> torch.Tensor:
        return torch.rand(shape, dtype=torch.bfloat16, requires_grad=True)

    def step(length: int) -> None:
        q, k, v = (new(1, length, _HEADS, _HEAD_WIDTH) for _ in range(3))
        gate = -new(1, length, _HEADS).float()
        out, _ = delta_rule(q, k, v, gate, new(1, length, _HEADS), use_qk_l2norm_in_kernel=True)
        hidden = rms_norm(out.reshape(length, _WIDTH), new(_WIDTH), 1e-6)
        swiglu(hidden, 2 * hidden).sum().backward()

    return step


def _double(out_ptr: Value, x_ptr: Value, length: Value, BLOCK: tl.constexpr) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + position, 2 * tl.load(x_ptr + position, position < length), position < length)


double = triton.autotune([triton.Config({"BLOCK": 2**power}) for power in range(6, 12)], key=[])(triton.jit(_double))


def small_kernel() -> Callable[[int], None]:
    def step(length: int) -> None:
        x = torch.rand(length)
        double[lambda config: (triton.cdiv(length, config["BLOCK"]),)](torch.empty_like(x), x, length)

    return step
