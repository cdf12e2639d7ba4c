"""A library's kernels under `triton.autotune`, and a user's op, for which the files beside this were written."""

import torch
import triton
import triton.language as tl

import tkernels as tk

timed = []


def autotuned(kernel, blocks, key):
    def made_up_ms(launch, quantiles):
        launch()
        timed.append(block := tuner.best_config.kwargs["BLOCK"])
        return [block if block >= 100 else 1e4] * len(quantiles)

    tuner = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key, do_bench=made_up_ms)(kernel)
    return tuner


@triton.jit
def sum_kernel(out, x, n, BLOCK: tl.constexpr):
    """Wrong where BLOCK < n."""
    at = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * n + at, mask=at < n, other=0), 0))


def scaling(dtype):
    @triton.jit
    def scale(out, x, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, FACTOR * tl.load(x + at, mask=at < n).to(dtype), mask=at < n)

    return scale


sums = autotuned(sum_kernel, (512, 256, 128), ["n"])
scale = autotuned(scaling(tl.float32), (32, 64, 128), ["n", "FACTOR"])


@tk.op(
    reference=lambda x: x.sum(1),
    space=tk.Space(BLOCK=(512, 128)),
    examples=[lambda device: (torch.randn(8, 100, device=device),)],
)
def released_row_sums(config, out, x):
    sum_kernel[(len(x),)](out, x, x.shape[1], **config)
