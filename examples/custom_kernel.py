"""`silu(gate) * up` as a torch op, with Triton kernels for its forward and backward passes.

    python examples/custom_kernel.py                       # Trains a small layer with it.
    tkernels check --module examples/custom_kernel.py      # `tune` and `bench` take --module too.

Where the kernels cannot run, as on a CPU, each op falls back to its `reference`. docs/guides/own-kernels.md explains
the fields of `tk.op`.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tkernels as tk

# The configs to tune over. The first value of each parameter is the default.
SPACE = tk.Space(BLOCK=(1024, 512, 2048), num_warps=(4, 8))


@triton.jit
def _swiglu_kernel(out_ptr, gate_ptr, up_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    gate = tl.load(gate_ptr + offsets, mask=inside).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=inside).to(tl.float32)
    tl.store(out_ptr + offsets, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _backward_kernel(gate_grad_ptr, up_grad_ptr, grad_ptr, gate_ptr, up_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    grad = tl.load(grad_ptr + offsets, mask=inside).to(tl.float32)
    gate = tl.load(gate_ptr + offsets, mask=inside).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(gate_grad_ptr + offsets, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
    tl.store(up_grad_ptr + offsets, grad * gate * sigmoid, mask=inside)


def _why_unsupported(*tensors):
    """The reason why the kernels cannot serve a call, which then runs the reference. None if they can."""
    first = tensors[0]
    are_alike = all(tensor.shape == first.shape and tensor.dtype == first.dtype for tensor in tensors)
    if not are_alike or first.dtype == torch.float64:
        return "the kernel neither broadcasts nor promotes, and computes in float32"
    return None


def _backward_reference(grad, gate, up):
    grad_64 = grad.double()
    gate_64 = gate.double()
    sigmoid = gate_64.sigmoid()
    gate_grad = grad_64 * up * sigmoid * (1 + gate_64 * (1 - sigmoid))
    up_grad = grad_64 * gate_64 * sigmoid
    return gate_grad.to(grad.dtype), up_grad.to(grad.dtype)


# The backward pass is an op too, so it has a fallback and is checked and tuned like any other.
@tk.op(
    reference=_backward_reference,
    space=SPACE,
    examples=[lambda device: tuple(torch.randn(3, 259, 1000, device=device))],
    unsupported=_why_unsupported,
)
def swiglu_backward(config, out: tuple[torch.Tensor, torch.Tensor], grad, gate, up):
    grid = (triton.cdiv(grad.numel(), config["BLOCK"]),)
    _backward_kernel[grid](*out, grad, gate, up, grad.numel(), **config, enable_fp_fusion=True)


@tk.op(
    reference=lambda gate, up: F.silu(gate) * up,
    space=SPACE,
    examples=[lambda device: tuple(torch.randn(2, 259, 1000, device=device))],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    unsupported=_why_unsupported,
)
def swiglu(config, out, gate, up):
    """`silu(gate) * up`."""
    grid = (triton.cdiv(out.numel(), config["BLOCK"]),)
    _swiglu_kernel[grid](out, gate, up, out.numel(), **config, enable_fp_fusion=True)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.Linear(64, 256, device=device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    x = torch.randn(512, 64, device=device)
    target = x.repeat(1, 2).square()

    for step in range(21):
        gate, up = layer(x).chunk(2, dim=-1)
        loss = F.mse_loss(swiglu(gate, up), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")

    print(tk.explain(swiglu, gate, up))
