"""What a kernel's IR reads and writes. A failure here may mean that torch's private analysis has changed."""

import library
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tkernels.testing import standin
from tkernels.triton.trials.accesses import accesses_of


def accesses(kernel, *args, target="sm_90", **constants):
    with standin(target):
        return accesses_of(kernel.warmup(*args, grid=(1,), **constants))


def summary(found):
    return found.written, found.read, found.writes_through_addresses


@triton.jit
def scatter(out, n, one, index, absent, x, counts, unused):
    for at in range(n):
        place = tl.load(index + at) * one
        tl.store(out + place, tl.load(x + at))
        tl.atomic_add(counts + place, 1)


def test_indices_and_values_are_read_and_only_the_target_is_written():
    floats, integers = torch.zeros(4), torch.zeros(4, dtype=torch.int32)
    found = accesses(scatter, floats, 4, 1, integers, None, floats, integers, floats)
    assert summary(found) == ({"out", "counts"}, {"index", "x", "counts"}, False)


@triton.jit
def nested(total, pair, tile):
    total.atomic_add([0, 0], tile.load([0, 0]))
    tl.store(tl.where(pair[1][1] > 0, pair[1][0], pair[2]), tl.load(pair[0]))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_tuples_and_descriptors_are_followed(target):
    descriptor, x = TensorDescriptor.from_tensor(torch.zeros(16, 16), [16, 16]), torch.zeros(1)
    found = accesses(nested, descriptor, (x, (x, 3), x), descriptor, target=target)
    assert summary(found) == ({"total", "pair[1][0]", "pair[2]"}, {"total", "tile", "pair[0]"}, False)


@triton.jit(noinline=True)
def store_one(at):
    tl.store(at.to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def calling(out, addresses, BY_ADDRESS: tl.constexpr):
    store_one(tl.load(addresses) if BY_ADDRESS else out)


@triton.jit
def gather_at_address(out, addresses):
    tl.store(out, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))


def test_writing_through_an_address_is_told_from_reading_through_one():
    out, addresses = torch.zeros(1), torch.zeros(1, dtype=torch.int64)
    assert summary(accesses(library.maximum_at_address, addresses, out, 5, BLOCK=16)) == (set(), None, True)
    assert summary(accesses(gather_at_address, out, addresses)) == ({"out"}, None, False)
    assert summary(accesses(calling, out, addresses, BY_ADDRESS=False)) == ({"out"}, set(), False)
    assert accesses(calling, out, addresses, BY_ADDRESS=True).writes_through_addresses


@triton.jit
def in_assembly(out):
    tl.inline_asm_elementwise("st.global.b32 [$1], 1; mov.b32 $0, 0;", "=r,l", [out], tl.int32, is_pure=False, pack=1)


def test_a_kernel_that_torch_cannot_follow_may_write_any_argument():
    assert summary(accesses(in_assembly, torch.zeros(1))) == (None, None, False)
