"""A matmul as a torch op, tuned over an existing list of `triton.Config`s.

    python examples/matmul_kernel.py
    tkernels check --module examples/matmul_kernel.py

It needs no backward kernel, because each gradient of a matmul is another matmul.
"""

import torch
import triton
import triton.language as tl

import tkernels as tk

CONFIGS = [
    triton.Config({"ROWS": 64, "COLUMNS": 64, "DEPTH": 32}, num_warps=4, num_stages=3),
    triton.Config({"ROWS": 128, "COLUMNS": 64, "DEPTH": 32}, num_warps=4, num_stages=4),
    triton.Config({"ROWS": 128, "COLUMNS": 128, "DEPTH": 64}, num_warps=8, num_stages=3),
]


@triton.jit
def _matmul_kernel(out_ptr, a_ptr, b_ptr, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    # Each program computes one ROWS x COLUMNS tile of the [m, n] result, taking DEPTH of the k terms at a time.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        depth = start + tl.arange(0, DEPTH).to(tl.int64)
        a = tl.load(a_ptr + row * k + depth[None, :], mask=(row < m) & (depth[None, :] < k), other=0.0)
        b = tl.load(b_ptr + depth[:, None] * n + column, mask=(depth[:, None] < k) & (column < n), other=0.0)
        total = tl.dot(a, b, total)
    tl.store(out_ptr + row * n + column, total, mask=(row < m) & (column < n))


def _backward(ctx, grad):
    a, b = ctx.saved_tensors
    return matmul(grad, b.t()), matmul(a.t(), grad)


def _example(device):
    # No size is a multiple of a tile, so a missing mask would show.
    a = torch.randn(200, 168, device=device).half()
    b = torch.randn(168, 136, device=device).half()
    return a, b


def _why_unsupported(a, b):
    """The reason why the kernel cannot serve a call, which then runs the reference. None if it can."""
    if a.dtype != b.dtype or a.dtype not in (torch.float16, torch.bfloat16):
        return "it takes half floats"
    return None


@tk.op(
    reference=torch.mm,
    space=CONFIGS,
    examples=[_example],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=_backward,
    unsupported=_why_unsupported,
    flops=lambda a, b: 2 * a.shape[0] * b.numel(),
    tolerance=2e-2,
)
def matmul(config, out, a, b):
    """`a @ b` for two matrices."""
    m, k = a.shape
    n = b.shape[1]
    grid = (triton.cdiv(m, config["ROWS"]), triton.cdiv(n, config["COLUMNS"]))
    _matmul_kernel[grid](out, a, b, m, n, k, **config, enable_fp_fusion=True)


if __name__ == "__main__":
    a, b = _example("cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(matmul(a, b), a @ b, atol=2e-2, rtol=2e-2)
    print(tk.explain(matmul, a, b))
