"""Seeded awkward inputs, and the one check that every kernel's property test makes."""

import contextlib
import os
import random

import torch

from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.devices import device_of
from tkernels.ops.random_inputs import Draw
from tkernels.testing import TARGETS, assert_same, compile_for, simulate
from tkernels.testing.blanks import blank_copy_of
from tkernels.testing.check.running import poisoned_outputs
from tkernels.testing.comparing import copy_of

REAL_DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
ALL_DTYPES = [*REAL_DTYPES, torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fn]
INDEX_DTYPES = [torch.int32, torch.int64]
# Nearly every case needs a compile of its own, which takes far longer than to run it.
EXECUTED_SHARE = 1 if os.getenv("TKERNELS_TEST_EXECUTE_ALL") else 1 / 5
COMPILE_EVERY = 10
OTHER_TARGETS = [target for target in TARGETS if target != "sm_90"]


class Awkward(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        self.number, self.device = seed, device
        self.draw = Draw(torch.device("cpu"), seed)

    def config(self, op):
        return self.choice(list(op.space))

    def size(self):
        return self.choice([1, 1, 2, 3, 4, 5, 8, 16])

    def near_edge(self, block):
        """0, 1, or a size beside the end of the first or second block."""
        return self.choice([0, 1, 2, block - 1, block, block + 1, 2 * block - 1, 2 * block + 1, self.randrange(block)])

    def values(self, shape, dtype, may_expand=True):
        values = self.draw.values(shape, dtype)
        if dtype in REAL_DTYPES and dtype.is_floating_point and values.numel():
            for special in (torch.nan, torch.inf, -torch.inf, -0.0, torch.finfo(dtype).tiny / 4):
                values.view(-1)[self.randrange(values.numel())] = special
        return self.laid_out(values, may_expand)

    def indices(self, shape, size, dtype=None, negative=False):
        indices = self.draw.indices(shape, 2 * size if negative else size, dtype or self.choice(INDEX_DTYPES))
        return self.laid_out(indices - size if negative else indices)

    def laid_out(self, tensor, may_expand=True):
        """On the device, as a dense, permuted, misaligned, gapped or expanded view."""
        kind = self.choice(["dense", "dense", "permuted", "misaligned", "padded", "stepped", "expanded"])
        shape, order = list(tensor.shape), list(range(tensor.ndim))
        if kind == "expanded" and may_expand and tensor.ndim and tensor.numel():
            return tensor.narrow(self.randrange(tensor.ndim), 0, 1).to(self.device).expand(shape)
        if kind == "permuted":
            self.shuffle(order)
        strides, extent = [0] * tensor.ndim, 2 if kind == "stepped" else 1
        for dim in reversed(order):
            strides[dim] = extent
            extent = extent * max(shape[dim], 1) + (self.choice([1, 4, 16]) if kind == "padded" else 0)
        start = self.choice([1, 2, 3]) if kind == "misaligned" else 0
        storage = self.draw.values((start + extent,), tensor.dtype)
        storage.as_strided(shape, strides, start).copy_(tensor)
        return storage.to(self.device).as_strided(shape, strides, start)


def check_with_replays(kernels, call, args, expected, seed=0, must_launch=True):
    """The second call of a signature records its launches and the third replays them, here on other memory."""
    on_gpu = tensors_in(args)[0].is_cuda
    with (
        kernels(seed, must_launch) as launched,
        poisoned_outputs(device_of(torch.empty(0, device="cuda"))) if on_gpu else contextlib.nullcontext(),
    ):
        actual = call(args)
        assert_same(actual, expected)
        first = list(launched)
        for _ in range(2):
            assert_same(call(copy_of(args)), expected)
    assert launched == 3 * first
    return actual, first


def check_against_reference(kernels, awkward, op, config, args):
    """Exactly the CPU reference's result, from a kernel.

    With no GPU every case is simulated, which finds int32 overflow and false alignment hints. A seeded EXECUTED_SHARE
    of them is also compiled and executed, and one in COMPILE_EVERY is compiled for another target.
    """
    expected = op.reference(*map_tensors(torch.Tensor.cpu, args))
    has_work = expected[0].numel() if isinstance(expected, tuple) else expected.numel()
    on_gpu = awkward.device.type == "cuda"
    if on_gpu or random.Random(f"{op.name} {awkward.number}").random() < EXECUTED_SHARE:
        actual, _ = check_with_replays(
            kernels, op.kernels.bind_config(config), args, expected, awkward.number, has_work
        )
    if not on_gpu:
        with simulate(awkward.number) as simulation:
            actual = op.kernels.run_config(config, args)
        assert simulation.launches or not has_work, "no kernel was launched"
        assert_same(actual, expected)
        if has_work and awkward.number % COMPILE_EVERY == 0:
            target = OTHER_TARGETS[awkward.number // COMPILE_EVERY % len(OTHER_TARGETS)]
            assert compile_for(target, op.kernels.run_config, config, blank_copy_of(args))
    return actual, expected
