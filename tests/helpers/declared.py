"""Users' ops for the tests: the examples, and small ones that are declared inside a test."""

import importlib.util
import sys
from functools import cache
from pathlib import Path

import torch
import triton
import triton.language as tl

import tkernels as tk

EXAMPLES = Path(__file__).parents[2] / "examples"


@cache
def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@triton.jit
def scale_kernel(out_ptr, x_ptr, size, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, factor * tl.load(x_ptr + at, mask=at < size), mask=at < size)


def launch_scale(config, out, x, factor):
    scale_kernel[(triton.cdiv(x.numel(), 128),)](out, x, x.numel(), factor, BLOCK=128, enable_fp_fusion=True)


def declare(launcher, reference, **fields):
    return tk.op(reference=reference, **{"space": tk.Space(), **fields})(launcher)


def like_first(x, *_, **__):
    return tk.shapes.TensorMeta(x.shape, x.dtype)


def leaf(*shape, device="cpu", dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_()
