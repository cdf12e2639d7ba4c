"""`out=`: filled, resized and refused as torch does it."""

import warnings

import pytest
import torch
from helpers.against_torch import assert_indistinguishable, assert_refused_alike, moved, torchs
from torch import tensor as T

import tkernels as tk
from tkernels.testing import simulate

X = torch.arange(12.0).view(3, 4)
IMAGE = torch.arange(24.0).view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
CALLS = {
    "cat": ([X, X], 1),
    "stack": ([X, X], 1),
    "index_select": (X, 0, T([2, 0])),
    "gather": (X, 0, T([[2, 0, 1, 1], [0, 0, 1, 2]])),
    "take_along_dim": (X, T([[2], [0]]), 0),
    "bucketize": (X, T([1.0, 4.0])),
    "searchsorted": (T([1.0, 4.0]), X),
}
OUTS = {
    "exact": torch.zeros_like,
    "empty": lambda like: like.new_empty(0),
    "wrong size": lambda like: like.new_zeros(5),
    "transposed": lambda like: like.new_zeros(like.shape[::-1]).permute(*reversed(range(like.ndim))),
    "with gaps": lambda like: like.new_zeros((*like.shape, 2))[..., 1],
}


def filled(function, args, out):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert function(*args, out=out) is out
    return any("resized" in str(warning.message) for warning in caught)


def check(name, args, make_out, kernels):
    ours, theirs = make_out(), make_out()
    version = ours._version
    with kernels():
        warned = filled(getattr(tk, name), args, ours)
    assert warned == filled(torchs(name), args, theirs)
    assert_indistinguishable(ours, theirs)
    assert ours._version > version


@pytest.mark.parametrize("kind", OUTS)
@pytest.mark.parametrize("name", CALLS)
def test_out_is_filled(name, kind, device, kernels):
    args = moved(CALLS[name], device)
    check(name, args, lambda: OUTS[kind](torchs(name)(*args)), kernels)


@pytest.mark.parametrize(
    ("name", "args", "dtype"),
    [
        ("cat", ([IMAGE, IMAGE], 1), torch.float32),
        ("cat", ([T([2**40 + 1]), T([0.5])],), torch.float64),
        ("stack", ([X, X.long()],), torch.float16),
        ("gather", (T(1.0), 0, T(0)), torch.float32),
        ("searchsorted", (T([1.0, 4.0]), 2.0), torch.int64),
    ],
)
def test_out_of_another_layout_dtype_or_rank(name, args, dtype, device, kernels):
    check(name, moved(args, device), lambda: torch.empty(0, dtype=dtype, device=device), kernels)


def test_a_search_may_overwrite_its_input(device, kernels):
    values = T([5, 0, 2], device=device)
    with kernels():
        tk.bucketize(values, T([1, 4], device=device), out=values)
    assert values.tolist() == [2, 0, 1]


def test_auto_leaves_out_to_torch():
    assert "in place" in tk.explain(tk.cat, [X, X], out=torch.empty(0)).reason


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_out_is_refused(name):
    args = CALLS[name]
    result = torchs(name)(*args)
    with simulate():
        assert_refused_alike(name, *args, out=torch.empty_like(result, dtype=torch.int16))
        assert_refused_alike(name, *args, out=[])
        if result.is_floating_point():
            assert_refused_alike(name, *args, out=torch.empty(1).expand(result.shape))
            assert_refused_alike(name, *args, out=torch.empty_like(result, requires_grad=True))


def test_out_may_not_overlap_an_input_or_end_a_gradient():
    memory = torch.arange(8.0)
    with simulate():
        assert_refused_alike("cat", [memory[:2], memory[2:4]], out=memory[3:7])
        assert_refused_alike("index_select", memory, 0, T([0, 1]), out=memory[:2])
        assert_refused_alike("gather", memory[:4], 0, T([0, 1]), out=memory[3:5])
        assert_refused_alike("cat", [torch.ones(2, requires_grad=True)], out=torch.empty(2))
        assert_refused_alike("gather", torch.ones((), requires_grad=True), 0, T(0), out=torch.empty(()))
        assert memory.tolist() == list(range(8))
        tk.cat([memory[:2], memory[2:4]], out=memory[4:])
    assert memory.tolist() == [0, 1, 2, 3] * 2
