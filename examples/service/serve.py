"""A small service with three kinds of kernel: an op of tkernels, a plain Triton kernel and an autotuned one.

    python serve.py 100 300    # Answers a request of each length. It needs a GPU, or `tkernels run --execute`.

docs/guides/compiling-ahead.md takes it into a container that starts with no tuning and no compiling.
"""

import sys

import torch
import triton
import triton.language as tl

import tkernels as tk

VOCABULARY = 1000
WIDTH = 128


@triton.autotune(
    [triton.Config({"ROWS": rows}, num_warps=warps) for rows in (1, 4, 16) for warps in (2, 4)],
    key=["WIDTH"],
)
@triton.jit
def rms_norm_kernel(out_ptr, x_ptr, length, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at = row * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(x_ptr + at, mask=row < length, other=0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + 1e-6)
    tl.store(out_ptr + at, x * scale[:, None], mask=row < length)


@triton.jit
def silu_kernel(out_ptr, x_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < size)
    tl.store(out_ptr + at, x * tl.sigmoid(x), mask=at < size)


def answer(table: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    _, distinct = tk.factorize(tokens)
    embedded = table[distinct]
    length = len(embedded)

    normed = torch.empty_like(embedded)
    rms_norm_kernel[lambda config: (triton.cdiv(length, config["ROWS"]),)](normed, embedded, length, WIDTH)

    out = torch.empty_like(normed)
    silu_kernel[(triton.cdiv(out.numel(), 1024),)](out, normed, out.numel(), BLOCK=1024)
    return out


def main() -> None:
    torch.manual_seed(0)
    table = torch.randn(VOCABULARY, WIDTH, device="cuda")
    for length in map(int, sys.argv[1:] or ["1", "64", "333"]):
        tokens = torch.randperm(VOCABULARY, device="cuda")[:length]
        expected = torch.nn.functional.silu(torch.rms_norm(table[tokens], [WIDTH], eps=1e-6))
        torch.testing.assert_close(answer(table, tokens), expected, atol=1e-4, rtol=1e-4)
        print(f"answered a request of {length} tokens")


if __name__ == "__main__":
    main()
