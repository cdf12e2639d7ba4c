"""Ops that are right with their default config, and with others only at some sizes or flags."""

import os

import torch
import triton
import triton.language as tl

import tkernels as tk
from tkernels.bridge.registry import registry


@triton.jit
def _sums_kernel(out, x, width, doubles, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x + tl.program_id(0) * width + at, mask=at < width, other=0), 0)
    tl.store(out + tl.program_id(0), tl.where(doubles != 0 and BLOCK > 256, 2 * total, total))


@tk.op(
    reference=lambda x, doubles=False: x.sum(1) * (1 + doubles),
    space=tk.Space(BLOCK=(8192, 256, 128)),
    examples=[lambda device: (torch.randn(2048, 100, device=device),)],
)
def row_sums(config, out, x, doubles=False):
    """Wrong where BLOCK is less than the width, and with `doubles` wherever it is not the default."""
    _sums_kernel[(len(x),)](out, x, x.shape[1], int(doubles), **config)


# Other tests go through every declared op. The workers, which start while a test runs, must still find this.
if "PYTEST_CURRENT_TEST" not in os.environ:
    del registry["row_sums"]
