"""Ops whose configs misbehave on purpose, and a simulated GPU with made-up times to tune them on.

The tuner's measuring worker imports this file, and PRETEND_GPU then gives it the GPU. That variable names a folder:
the worker reads `script.json` there for the times, and notes what it does in `log`.
"""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

import tkernels as tk
from tkernels.bridge.registry import registry
from tkernels.core.devices import cpu_tensors_on, device_of
from tkernels.core.measuring.timers import Samples
from tkernels.testing.private import launch_internals
from tkernels.testing.simulator.device import Simulation

MODEL = "Pretend GPU"
last_run = {}


def script():
    return json.loads(Path(os.environ["PRETEND_GPU"], "script.json").read_text())


def note(event, **details):
    with Path(os.environ["PRETEND_GPU"], "log").open("a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


@triton.jit
def _add_one(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) + 1, mask=at < n)


def _reference(x):
    last_run.update(config=None, n=x.numel())
    return x + 1


def _inputs(key, device, seed):
    note("inputs", n=key["n"])
    return (torch.arange(key["n"], dtype=torch.int32, device=device),)


def _misbehave(fault, x):
    if fault == "hangs":
        time.sleep(600)
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "faults":
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = lambda: _misbehave("raises", x)
    if fault in ("raises", "faults"):
        raise RuntimeError("an illegal memory access\nand advice on debugging")


@tk.op(
    meta=lambda x: tk.shapes.TensorMeta(tuple(x.shape), x.dtype),
    reference=_reference,
    space=tk.Space(BLOCK=(16, 32, 64, 128, 256, 512, 1024, 2048), num_warps=(1, 2, 4)),
    default={"BLOCK": 64, "num_warps": 4},
    fits=lambda config, key: config["num_warps"] == 4 or key["n"] >= 64,
    key=lambda x: {"n": tk.bucket(x.numel())},
    inputs=_inputs,
    bytes_moved=lambda x: 2 * x.nbytes,
)
def add_one(config, out, x):
    last_run["config"] = config
    note("launcher", config=config, device=device_of(x).model)
    fault = script().get("faults", {}).get(str(config["BLOCK"]))
    _misbehave(fault, x)
    n = x.numel() - (fault == "skips")
    _add_one[(triton.cdiv(n, config["BLOCK"]),)](x, out, n, **config)
    if fault == "spoils":
        x.zero_()


@triton.jit
def _twice_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


@tk.op(
    meta=lambda x: tk.shapes.TensorMeta(x.shape, x.dtype),
    reference=lambda x: 2 * x,
    space=tk.Space(BLOCK=(32, 100, 1024, 8192), METHOD=("plain", "other")),
    default={"BLOCK": 32, "METHOD": "plain"},
    key=lambda x: {"n": tk.bucket(x.numel())},
    inputs=lambda key, device, seed: (torch.ones(key["n"], device=device),),
    bytes_moved=lambda x: 2 * x.nbytes,
)
def twice(config, out, x):
    grid = (triton.cdiv(x.numel(), config["BLOCK"]),)
    _twice_kernel[grid](x, out, x.numel(), config["BLOCK"], maxnreg=24, enable_fp_fusion=False)


def made_up_times(calls, rounds):
    """A BLOCK of 256 takes 10 us, and each doubling away from it 2 us more. Fewer warps are a little slower."""
    samples = {}
    for name, call in calls.items():
        call()
        config = last_run["config"]
        if config is None:
            device_us, wall_us = script().get("torch", {}).get(str(last_run["n"]), (50, 60))
        else:
            device_us = 10 + 2 * abs(config["BLOCK"].bit_length() - 9) + (4 - config["num_warps"]) / 4
            wall_us = device_us + 10
        note("timed", config=config, rounds=rounds)
        samples[name] = Samples([device_us] * rounds, [wall_us] * rounds)
    return samples


class PretendGpu(Simulation):
    model, is_gpu, not_for_auto = MODEL, True, None

    def timer(self):
        return made_up_times


@contextlib.contextmanager
def pretend_gpu():
    gpu = PretendGpu(seed=0, resident=1, tensors=[], programs=None, max_steps=10_000, allow_overflow=False)
    # The simulator would catch an unwritten output by itself, and a GPU does not.
    gpu.output = lambda tensor: tensor
    with cpu_tensors_on(gpu), launch_internals.launches_sent_to(gpu.run):
        yield gpu


# Other tests go through every declared op. The workers, which start while a test runs, must still find these.
if "PYTEST_CURRENT_TEST" not in os.environ:
    del registry["add_one"], registry["twice"]

if "PRETEND_GPU" in os.environ:
    plugged_in = pretend_gpu()
    plugged_in.__enter__()
