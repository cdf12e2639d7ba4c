"""Tunes a kernel whose compile hangs, in a program with handlers of its own. It prints the ids of what hangs."""

import atexit
import ctypes
import os
import signal
import subprocess

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

import tkernels as tk
from tkernels.testing import execute


def hang(*args):
    assembler = subprocess.Popen(["sleep", "600"])
    print(os.getpid(), assembler.pid, flush=True)
    ctypes.PyDLL(None).sleep(600)  # This keeps the GIL, as a compiler may.


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], [], do_bench=lambda launch, quantiles: 1.0)
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


CUDABackend.make_cubin = hang
atexit.register(print, "exit handler")
signal.signal(signal.SIGTERM, lambda *_: print("signal handler", flush=True))
with execute(), tk.triton.enabled("tune"):
    fill[(1,)](torch.zeros(32))
