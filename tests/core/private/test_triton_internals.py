"""Tests of the private Triton APIs that tkernels uses.

A failure here means that a new Triton has changed one. Update tkernels/core/private/ or tkernels/testing/private.
"""

import inspect

import torch
import triton
import triton.language as tl

from tkernels.core.private import triton_internals
from tkernels.testing import simulate, standin
from tkernels.testing.private.interpreter_internals import builder
from tkernels.testing.simulator.accesses import ACCESS_METHODS


@triton.jit
def total_kernel(out_ptr, in_ptr, count, BLOCK: tl.constexpr):
    position = tl.arange(0, BLOCK)
    tl.store(out_ptr, tl.sum(tl.load(in_ptr + position, mask=position < count, other=0), 0))


def test_the_builders_accesses_take_their_pointer_and_mask_where_expected():
    for method, (_, pointer_at, mask_at) in ACCESS_METHODS.items():
        names = list(inspect.signature(getattr(builder, method)).parameters)
        assert names[pointer_at] in ("ptr", "ptrs"), method
        assert "mask" not in names if mask_at is None else names[mask_at] == "mask", method
    assert list(inspect.signature(builder.binary_op).parameters) == ["lhs", "rhs", "op"]


def test_interpreting_restores_the_language():
    before = {module: dict(vars(module)) for module in (tl, tl.core, tl.math)}
    out = torch.empty(1)
    with simulate():
        total_kernel[(1,)](out, torch.ones(5), 5, BLOCK=8)
    assert out.item() == 5
    assert all(vars(module)[name] is value for module, names in before.items() for name, value in names.items())
    assert not triton_internals.interprets()


def test_the_specialiser_sees_alignment_ones_and_magnitude():
    out, source = torch.empty(1), torch.empty(9)
    with standin():
        specialise = triton_internals.specialiser(total_kernel)
    variants = [(source, 5), (source[1:], 5), (source, 1), (source, 16), (source, 2**31 + 5), (source.double(), 5)]
    assert len({specialise((out, *variant, 8)) for variant in variants}) == len(variants)
    assert specialise((out, source, 5, 8)) == specialise((out, source, 7, 8))


def test_a_direct_launch_is_tritons_own():
    args = (torch.empty(1), torch.empty(9), 5, 8)
    with standin() as gpu:
        gpu.streams[0] = 42
        triton_internals.launcher_of(total_kernel[(3,)](*args))(3, 42, args)
    assert gpu.launches[0] == gpu.launches[1]
    assert (gpu.launches[0].grid, gpu.launches[0].stream, gpu.launches[0].args) == ((3, 1, 1), 42, args)
