"""Kernels in the style of Triton's tutorials and Liger. Each function declares one, right or with the fault named."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tkernels as tk
from tkernels.bridge.registry import registry


def declared(launcher, **fields):
    op = tk.op(**{"space": tk.Space(BLOCK=(128, 256)), **fields})(launcher)
    return registry.pop(op.name)  # Other tests go through every declared op.


def by_key(rows, columns):
    return {
        "key": lambda x: {"rows": tk.bucket(x.shape[0]), "columns": tk.bucket(x.shape[1])},
        "inputs": lambda key, device, seed: [
            torch.randn(key["rows"], key["columns"], device=device, generator=torch.Generator(device).manual_seed(seed))
        ],
        "examples": [{"rows": rows, "columns": columns}],
    }


@triton.jit
def _row_sum_kernel(out_ptr, x_ptr, columns, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) if FAULT == "32-bit offsets" else tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x_ptr + row * columns + at, (at < columns) | (FAULT == "no mask"), 0.0)
        total = values if FAULT == "last trip only" else total + values
        if FAULT == "spoils its input":
            tl.store(x_ptr + row * columns + at, 0.0, at < columns)
    tl.store(out_ptr + row, tl.sum(total))


def row_sum(fault=None, rows=256, columns=8192, **fields):
    kept = {}

    def row_sum(config, out, x):
        if fault == "wrong in one config" and config["BLOCK"] == 512:
            x = x + 1
        if fault == "keeps its first input":
            x = kept.setdefault(x.shape, x.clone())
        if fault == "wants a gpu":
            torch.cuda.cudart()  # The stand-in answers questions about the GPU, but this needs a real one.
        _row_sum_kernel[(len(x) - (fault == "skips a row"),)](out, x, x.shape[1], fault, **config)

    fields |= by_key(rows, columns)
    return declared(row_sum, reference=lambda x: x.sum(1), space=tk.Space(BLOCK=(1024, 512)), **fields)


@triton.jit
def _softmax_kernel(out_ptr, x_ptr, rows, columns, ZEROS: tl.constexpr, BLOCK: tl.constexpr):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * columns + at, at < columns, -float("inf")).to(tl.float32)
        powers = tl.exp(x - tl.max(x, 0))
        tl.store(out_ptr + row * columns + at, 0.0 if ZEROS else powers / tl.sum(powers, 0), at < columns)


def softmax(fault=None, columns=1000, **fields):
    def softmax(config, out, x):
        block = triton.next_power_of_2(x.shape[1])
        _softmax_kernel[(min(len(x), 8),)](out, x, *x.shape, fault == "zeros", block, **config)

    return declared(
        softmax, reference=lambda x: x.softmax(1), space=[{"num_warps": 4}], **by_key(64, columns), **fields
    )


@triton.jit
def _norm_kernel(y_ptr, x_ptr, w_ptr, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    x = tl.load(x_ptr + start + at, at < columns, 0.0).to(tl.float32)
    centred = tl.where(at < columns, x - tl.sum(x) / columns, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred) / columns + 1e-5)
    tl.store(y_ptr + start + at, centred * scale * tl.load(w_ptr + at, at < columns), at < columns)


@triton.jit
def _norm_backward_kernel(
    dx_ptr, dw_ptr, lock_ptr, dy_ptr, x_ptr, w_ptr, columns, FAULT: tl.constexpr, BLOCK: tl.constexpr
):
    at, start, group = tl.arange(0, BLOCK), tl.program_id(0) * columns, tl.program_id(0) % 4
    live = at < columns
    x = tl.load(x_ptr + start + at, live, 0.0).to(tl.float32)
    dy = tl.load(dy_ptr + start + at, live, 0.0).to(tl.float32)
    centred = tl.where(live, x - tl.sum(x) / columns, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred) / columns + 1e-5)
    normal, weighted = centred * scale, dy * tl.load(w_ptr + at, live, 0.0)
    mean = 0.0 if FAULT == "a term short" else tl.sum(weighted) / columns
    tl.store(dx_ptr + start + at, (weighted - normal * tl.sum(normal * weighted) / columns - mean) * scale, live)
    if FAULT != "no lock":
        while tl.atomic_cas(lock_ptr + group, 0, 1) == 1:
            pass
    sums_ptr = dw_ptr + group * columns + at
    tl.store(sums_ptr, tl.load(sums_ptr, live) + dy * normal, live)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr + group, 0)


def layer_norm(fault=None, dtype=torch.float32):
    def layer_norm(config, out, x, w):
        _norm_kernel[(len(x),)](out, x, w, x.shape[1], 256, **config)

    def backward(ctx, dy):
        x, w = (saved.contiguous() for saved in ctx.saved_tensors)
        dx, sums = torch.empty_like(x), x.new_zeros(4, len(w), dtype=torch.float32)
        locks = x.new_zeros(4, dtype=torch.int32)
        _norm_backward_kernel[(len(x),)](dx, sums, locks, dy.contiguous(), x, w, len(w), fault, 256)
        return dx, sums.sum(0).to(w.dtype)

    return declared(
        layer_norm,
        reference=lambda x, w: F.layer_norm(x, w.shape, w),
        space=[{"num_warps": 4}],
        examples=[lambda device: [torch.randn(shape, device=device, dtype=dtype) for shape in ((67, 200), 200)]],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        backward=backward,
    )


@triton.jit
def _matmul_kernel(c_ptr, a_ptr, b_ptr, m, n, k, FORGETS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(tl.cdiv(k, 32)):
        inner = step * 32 + tl.arange(0, 32)
        a = tl.load(a_ptr + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        b = tl.load(b_ptr + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(a, b) if FORGETS else tl.dot(a, b, total)
    tl.store(c_ptr + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(fault=None):
    def matmul(config, out, a, b):
        grid = [triton.cdiv(size, config["BLOCK"]) for size in out.shape]
        _matmul_kernel[grid](out, a, b, *out.shape, len(b), fault == "last trip only", **config)

    return declared(
        matmul,
        reference=torch.matmul,
        space=[triton.Config({"BLOCK": 32}, num_warps=2)],
        examples=[lambda device: [torch.randn(shape, device=device).bfloat16() for shape in ((70, 100), (100, 50))]],
    )


@triton.jit
def _dropout_kernel(out_ptr, x_ptr, size, share, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < size)
    tl.store(out_ptr + at, tl.where(tl.rand(seed, at) > share, x / (1 - share), 0.0), at < size)


def dropout(fault=None):
    def dropout(config, out, x, *, share=0.25):
        _dropout_kernel[(triton.cdiv(len(x), config["BLOCK"]),)](out, x, len(x), 0.5 if fault else share, 7, **config)

    def verify(result, x, *, share=0.25):
        assert abs((result == 0).float().mean() - share) < 0.05, "it drops the wrong share"

    return declared(
        dropout,
        reference=lambda x, *, share=0.25: F.dropout(x, share),
        examples=[lambda device: torch.randn(3001, device=device)],
        verify=verify,
    )


@triton.jit
def _cross_entropy_kernel(loss_ptr, logits_ptr, target_ptr, classes, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * classes
    target, largest, total = tl.load(target_ptr + row), -float("inf"), 0.0
    chosen = tl.load(logits_ptr + target)
    for start in range(0, classes, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + at, at < classes, -float("inf"))
        larger = tl.maximum(largest, tl.max(x))
        total, largest = total * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger)), larger
    for start in range(0, classes, BLOCK):
        at = start + tl.arange(0, BLOCK)
        share = tl.exp(tl.load(logits_ptr + at, at < classes) - largest) / total
        tl.store(logits_ptr + at, share - tl.where(at == target, 0.0 if FAULT else 1.0, 0.0), at < classes)
    tl.store(loss_ptr + row, largest + tl.log(total) - chosen)


def cross_entropy(fault=None):
    def cross_entropy(config, out, logits, target):
        _cross_entropy_kernel[(len(logits),)](out, logits, target, logits.shape[1], bool(fault), **config)

    def reference(logits, target):
        loss = F.cross_entropy(logits, target, reduction="none")
        logits.copy_(logits.softmax(1) - F.one_hot(target, logits.shape[1]))
        return loss

    return declared(
        cross_entropy,
        reference=reference,
        mutates=["logits"],
        examples=[lambda device: (torch.randn(9, 777, device=device), torch.randint(777, (9,), device=device))],
    )


@triton.jit
def _rope_kernel(q_ptr, angle_ptr, SIGN: tl.constexpr, HALF: tl.constexpr):
    at = tl.program_id(0) * 2 * HALF + tl.arange(0, HALF)
    angle = SIGN * tl.load(angle_ptr + tl.program_id(0) * HALF + tl.arange(0, HALF))
    first, second = tl.load(q_ptr + at), tl.load(q_ptr + at + HALF)
    tl.store(q_ptr + at, first * tl.cos(angle) - second * tl.sin(angle))
    tl.store(q_ptr + at + HALF, second * tl.cos(angle) + first * tl.sin(angle))


def rope(fault=None):
    def rope(config, out, q, angle):
        _rope_kernel[(len(q),)](q, angle, 1, angle.shape[1], **config)

    def reference(q, angle):
        first, second = q.clone().chunk(2, 1)
        q.copy_(torch.cat([first * angle.cos() - second * angle.sin(), second * angle.cos() + first * angle.sin()], 1))

    def backward(ctx, dq):
        dq = dq.clone(memory_format=torch.contiguous_format)
        _rope_kernel[(len(dq),)](dq, ctx.angle, 1 if fault else -1, ctx.angle.shape[1])
        return dq, None

    return declared(
        rope,
        reference=reference,
        space=[{"num_warps": 4}],
        mutates=["q"],
        examples=[
            lambda device: (torch.randn(5, 64, device=device).requires_grad_(), torch.rand(5, 32, device=device))
        ],
        setup_context=lambda ctx, inputs, output: setattr(ctx, "angle", inputs[1].contiguous()),
        backward=backward,
    )


@triton.jit
def _histogram_kernel(out_ptr, bin_ptr, weight_ptr, size, ATOMIC: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sum_ptr, weight = out_ptr + tl.load(bin_ptr + at, at < size, 0), tl.load(weight_ptr + at, at < size)
    if ATOMIC:
        tl.atomic_add(sum_ptr, weight, at < size)
    else:
        tl.store(sum_ptr, tl.load(sum_ptr) + weight, at < size)


def histogram(fault=None):
    def histogram(config, out, bins, weights):
        if fault != "not zeroed":
            out.zero_()
        grid = (triton.cdiv(len(bins), config["BLOCK"]),)
        _histogram_kernel[grid](out, bins, weights, len(bins), fault != "no atomic", **config)

    return declared(
        histogram,
        reference=lambda bins, weights: weights.new_zeros(16).index_add(0, bins, weights),
        examples=[lambda device: (torch.randint(16, (5000,), device=device), torch.randn(5000, device=device))],
    )
