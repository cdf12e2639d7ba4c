"""A program that knows nothing of tkernels, for Triton's interpreter. It changes its directory, and ends abruptly."""

import os

import torch
import triton
import triton.language as tl

blocks = []


def made_up_ms(launch, quantiles):
    launch()
    blocks.clear()
    launch()  # A comparison of configs runs only once, and so leaves no block to time.
    os.write(1, f"timed {blocks[-1]}\n".encode())
    return 1 / blocks[-1]


def grid(meta):
    blocks.append(meta["BLOCK"])
    return (triton.cdiv(100, meta["BLOCK"]),)


@triton.autotune([triton.Config({"BLOCK": 2**power}) for power in range(4, 10)], ["n"], do_bench=made_up_ms)
@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


os.chdir("/")
x = torch.arange(100.0)
for _ in range(3):
    increment[grid](x, 100)
assert x.tolist() == [*range(3, 103)]
os.write(1, f"chose {blocks[-1]}\n".encode())
os._exit(0)
