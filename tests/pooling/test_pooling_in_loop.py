"""The compiled loop that pools the usual float32 tables on a CPU, and the calls that it must leave to torch."""

import pytest
import torch
from bag_cases import LONG, ROWS, SHORT, by_loop, cat_by_loop, drawn, with_gradients
from torch import tensor as T

import tkernels as tk
from tkernels.core import torch_internals
from tkernels.ops.pooling.pooling_in_loop import pooled
from tkernels.testing import assert_same


@pytest.fixture
def only_the_loop(monkeypatch):
    monkeypatch.setattr(torch_internals, "pooled_rows", lambda *args: pytest.fail("torch pooled the rows"))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("width", [16, 32, 64, 128])
def test_it_gives_the_bits_of_torchs_embedding_bag(only_the_loop, width, reduce):
    _, index, offsets = drawn(SHORT + LONG)
    table = torch.randn(ROWS * width + 1, generator=torch.Generator().manual_seed(0))[1:].view(ROWS, width)
    table[0, :4] = T([torch.nan, torch.inf, -0.0, 1e-42])
    expected = torch.nn.functional.embedding_bag(index, table, offsets, mode=reduce, include_last_offset=True)
    assert_same(tk.gather_reduce(table, index, offsets, reduce), expected)


@pytest.mark.parametrize("lengths", [SHORT, [0, 0], []], ids=["short", "empty bags", "no bags"])
def test_tables_go_side_by_side_and_indices_in_no_bag_are_not_used(only_the_loop, lengths):
    each = [drawn(lengths, width=width, margin=width // 16, seed=width) for width in (32, 16, 128)]
    tables, indices, offsets = zip(*each, strict=True)
    assert_same(tk.gather_cat(tables, indices, offsets=offsets), cat_by_loop(tables, indices, offsets=offsets))


def test_a_parameter_gets_its_gradient(only_the_loop):
    table, index, offsets = drawn(SHORT, width=16)
    table = torch.nn.Parameter(table)
    ours, expected = (with_gradients(pool(table, index, offsets), table) for pool in (tk.gather_reduce, by_loop))
    assert_same(ours, expected)


OTHER_CALLS = {
    "width": lambda table, index, offsets: (table[:, :15].contiguous(), index, offsets, "sum"),
    "strided table": lambda table, index, offsets: (table.repeat(1, 2)[:, ::2], index, offsets, "sum"),
    "negative view": lambda table, index, offsets: (table._neg_view(), index, offsets, "sum"),
    "float64": lambda table, index, offsets: (table.double(), index, offsets, "sum"),
    "int32": lambda table, index, offsets: (table, index.int(), offsets.int(), "sum"),
    "strided index": lambda table, index, offsets: (table, index.repeat_interleave(2)[::2], offsets, "sum"),
    "strided offsets": lambda table, index, offsets: (table, index, offsets.repeat_interleave(2)[::2], "sum"),
    "max": lambda table, index, offsets: (table, index, offsets, "max"),
}


@pytest.mark.parametrize("change", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_other_calls_are_left_to_torch(change):
    table, index, offsets, reduce = change(*drawn(SHORT, width=16))
    assert pooled([table], [index], [offsets], reduce) is None
    assert_same(tk.gather_reduce(table, index, offsets, reduce), by_loop(table, index, offsets, reduce))


@pytest.mark.parametrize(
    ("index", "offsets", "error", "cause"),
    [
        *[([0, bad], [0, 2], IndexError, "out of range") for bad in (-1, 6, 2**62, -(2**63))],
        ([0, 1], [-1, 2], ValueError, "must not be negative"),
        ([0, 1], [0, 3], ValueError, "overrun"),
        ([0, 1], [0, 2**62, 2], ValueError, "overrun"),
        ([0, 1], [3], ValueError, "overrun"),
        ([0, 1], [0, 2, 1], ValueError, "must not fall"),
        ([0, 1], [0, 1, -(2**63), -1, 2], ValueError, "must not be negative"),
        ([0, 1], [], ValueError, "offsets"),
    ],
)
@pytest.mark.parametrize("width", [16, 5])
def test_a_fault_is_named(width, index, offsets, error, cause):
    with pytest.raises(error, match=cause):
        tk.gather_reduce(torch.rand(6, width), T(index), T(offsets, dtype=torch.int64))


@pytest.mark.parametrize("offsets", [[[0, 2], [0, 1, 2]], [[0, 1, 2], [0, 2]], [[0, 2]], [[0, 2]] * 3], ids=str)
def test_tables_must_agree_in_their_bags(offsets):
    with pytest.raises(ValueError, match="offsets"):
        tk.gather_cat([torch.rand(6, 16)] * 2, [T([0, 1])] * 2, offsets=[*map(T, offsets)])
