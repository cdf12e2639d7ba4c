"""The compiled loop that serves `gather_cat` on a CPU, and the calls that it must leave to torch."""

import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.ops.random_inputs import Draw
from tkernels.testing import assert_same

DRAW = Draw(torch.device("cpu"), 0)


def by_torch(tables, indices):
    return torch.cat([table[index] for table, index in zip(tables, indices, strict=True)], 1)


@pytest.mark.parametrize("picks", [0, 1, 37])
@pytest.mark.parametrize(
    ("dtype", "widths"),
    [(torch.float32, (4, 2, 18)), (torch.float32, (3, 1)), (torch.bfloat16, (2, 6)), (torch.int64, (5,))],
)
def test_the_loop_gives_torchs_bits(dtype, widths, picks):
    tables = [DRAW.values((10 * width + 1,), dtype)[1:].view(10, width) for width in widths]
    indices = [DRAW.indices((2 * picks,), 10, (torch.int32, torch.int64)[at % 2])[::2] for at in range(len(widths))]
    compute = ops.gather_cat.cpu if picks else tk.gather_cat  # With no picks, there is no work for the loop.
    assert_same(compute(tables, indices), by_torch(tables, indices))


@pytest.mark.parametrize(
    "other",
    [
        torch.rand(4, 6).t(),
        torch.rand(6, 4).double(),
        torch.rand(6, 0),
        torch.rand(6, 4)._neg_view(),
        torch.rand(6, 4, dtype=torch.complex64).conj(),
    ],
    ids=["strided", "dtype", "no columns", "negative", "conjugate"],
)
def test_other_tables_are_right_too(other):
    tables, indices = [torch.rand(6, 4), other], [torch.tensor([5, 0, 5])] * 2
    assert_same(tk.gather_cat(tables, indices), by_torch(tables, indices))


@pytest.mark.parametrize("bad", [-1, 6, 2**62])
def test_an_index_out_of_range_raises(bad):
    with pytest.raises(IndexError, match="out of range"):
        tk.gather_cat([torch.rand(6, 4)] * 2, [torch.tensor([0, 1]), torch.tensor([0, bad])])


@pytest.mark.parametrize("indices", [[[0, 1], [0]], [[0, 1]], [[0, 1], [[0], [1]]], [[0, 1], [0.0, 1.0]]])
def test_wrong_indices_are_named(indices):
    with pytest.raises((ValueError, TypeError), match="indices"):
        tk.gather_cat([torch.rand(6, 4)] * 2, [*map(torch.tensor, indices)])
