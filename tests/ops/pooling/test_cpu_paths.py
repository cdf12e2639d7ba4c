"""The faster ways that `auto` takes on a CPU give what the references give."""

import pytest
import torch
from bag_cases import SHORT, drawn
from torch import tensor as T

import tkernels as tk
from tkernels import ops
from tkernels.testing import assert_same


def test_a_large_gather_cat_of_mixed_dtypes():
    tables = [torch.rand(50, 40).bfloat16(), torch.rand(9, 0), torch.rand(24, 30).t()]
    indices = [torch.randint(len(table), (2**15,)) for table in tables]
    assert_same(tk.gather_cat(tables, indices), ops.gather_cat.reference(tables, indices))
    indices[2][-1] = -1
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        tk.gather_cat(tables, indices)


@pytest.mark.parametrize("index", [[[2, 3], [0, 1]], [[[1], [2]], [[0], [0]]], [1, 2], [[-1, 3]]], ids=str)
def test_gather_nd(index):
    x = torch.rand(3, 4, 2**16)
    assert_same(tk.gather_nd(x, T(index).int()), ops.gather_nd.reference(x, T(index), 0))


def test_gather_nd_checks_each_component_and_not_their_flat_sum():
    with pytest.raises(IndexError, match="out of"):
        tk.gather_nd(torch.rand(3, 4, 2**16), T([[0, 4]]))


def test_many_offsets_are_checked_in_place():
    offsets = torch.arange(2**14).repeat_interleave(2)[::2]
    offsets[77] = 0
    with pytest.raises(ValueError, match=r"offsets\[76\] is 76 and the next is 0"):
        tk.gather_reduce(torch.ones(1, 1), torch.zeros(2**14, dtype=torch.int64), offsets)
    assert offsets.untyped_storage().resizable()


def test_arguments_can_still_be_resized():
    table, index, offsets = drawn(SHORT)
    tuples = T([[1], [2]])
    tk.gather_reduce(table.bfloat16(), index, offsets, "mean")
    tk.embedding_bag(index, table, offsets)
    tk.gather_nd(torch.rand(3, 2**16), tuples)
    assert [len(each.resize_(1000)) for each in (index, offsets, tuples)] == [1000] * 3


def test_torchs_private_functions_still_pool_and_differentiate():
    from tkernels.core.private import torch_internals

    table, index, offsets, bags = T([[1.0], [10.0]]), T([1, 0, 1]), T([0, 2, 3]), T([0, 0, 1])
    assert torch_internals.pooled_rows(table, index, offsets, 0, None).tolist() == [[11], [10]]
    grad, options = T([[2.0], [3.0]]), (2, False, 0, False, None, None)
    assert torch_internals.bag_backward(grad, index, offsets, bags, T([2, 1]), *options).tolist() == [[2], [5]]
    assert torch_internals.bag_weights_backward(grad, table, index, offsets, bags).tolist() == [20, 2, 30]
