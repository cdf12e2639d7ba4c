"""Ops whose configs differ only in work that a static count of instructions cannot see."""

import os

import torch
import triton
import triton.language as tl

import tkernels as tk
from tkernels.bridge.registry import registry


@triton.jit
def _copy_kernel(x_ptr, out_ptr, rounds, spread, METHOD: tl.constexpr, BLOCK: tl.constexpr):
    start, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    at = start + lane * spread % BLOCK
    values = tl.load(x_ptr + at)
    while rounds > 0:
        values = ~(values ^ rounds) ^ rounds
        rounds -= 1
    if METHOD == "atomic":
        tl.atomic_xchg(out_ptr + at, values, sem="relaxed")
    else:
        tl.store(out_ptr + at, values)


@tk.op(
    meta=lambda x: tk.shapes.TensorMeta(x.shape, x.dtype),
    reference=torch.clone,
    space=tk.Space(METHOD=("looping", "scattered", "atomic", "plain")),
    default={"METHOD": "looping"},
    key=lambda x: {"n": tk.bucket(x.numel())},
    inputs=lambda key, device, seed: (torch.arange(key["n"], dtype=torch.int32, device=device),),
    bytes_moved=lambda x: 2 * x.nbytes,
)
def roundabout_copy(config, out, x):
    method = config["METHOD"]
    rounds, spread = 200 * (method == "looping"), 33 if method == "scattered" else 1
    _copy_kernel[(x.numel() // 1024,)](x, out, rounds, spread, "atomic" if method == "atomic" else "", 1024)


@triton.jit
def _matmul_kernel(a_ptr, b_ptr, out_ptr, depth):
    lane = tl.arange(0, 16)
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, depth, 16):
        a = tl.load(a_ptr + lane[:, None] * depth + start + lane[None, :])
        total += tl.dot(a, tl.load(b_ptr + (start + lane[:, None]) * 16 + lane[None, :]))
    tl.store(out_ptr + lane[:, None] * 16 + lane[None, :], total)


@tk.op(
    meta=lambda a, b: tk.shapes.TensorMeta((16, 16), a.dtype),
    reference=torch.matmul,
    space=tk.Space(num_stages=(1, 3)),
    default={"num_stages": 3},
    key=lambda a, b: {"depth": tk.bucket(b.shape[0])},
    inputs=lambda key, device, seed: (torch.ones(16, key["depth"]).half(), torch.ones(key["depth"], 16).half()),
    bytes_moved=lambda a, b: a.nbytes + b.nbytes,
)
def small_matmul(config, out, a, b):
    _matmul_kernel[(1,)](a, b, out, b.shape[0], **config)


# Other tests go through every declared op. The workers, which start while a test runs, must still find these.
if "PYTEST_CURRENT_TEST" not in os.environ:
    del registry["roundabout_copy"], registry["small_matmul"]
