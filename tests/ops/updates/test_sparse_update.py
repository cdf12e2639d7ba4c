"""The op behind `tk.optim`, on its kernels and in its CPU loop."""

import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.core.arguments import map_tensors
from tkernels.cpu import threads
from tkernels.ops.pooling.bag_kernel import PIECE, TABLES_PER_LAUNCH
from tkernels.ops.random_inputs import Draw
from tkernels.ops.updates import on_cpu
from tkernels.ops.updates.sparse_update import random_update, sparse_update
from tkernels.ops.updates.update import Update
from tkernels.testing import assert_same, execute, standin
from tkernels.testing.check import variants
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.comparing import copy_of

OP = ops.sparse_update


def drawn(device="cpu", tables=2, shape=(20, 8), picks=30, **options):
    return random_update(Draw(device, 0), tables=tables, shape=shape, picks=picks, **options)


def with_inexact_sums(update):
    return update._replace(values=[Draw(each.device, 1).values(each.shape, each.dtype) for each in update.values])


def after(update, call=sparse_update):
    copied = Update(*copy_of(update))
    call(*copied)
    return [*copied.tables, *copied.squares, *copied.means]


def test_a_step_worked_out_by_hand(route):
    table, squares, index, values = (
        torch.tensor(each, device=route.device)
        for each in ([[1.0], [2.0], [3.0]], [[0.0], [5.0], [16.0]], [[2, 0, 2]], [[1.0], [-4.0], [2.0]])
    )
    with route():
        sparse_update([table], [squares], [], [index], [values], [0.5], 1.0)
    assert squares.tolist() == [[16], [5], [25]]
    assert table.flatten().tolist() == pytest.approx([1 + 0.5 * 4 / 5, 2, 3 - 0.5 * 3 / 6])


@pytest.mark.parametrize("is_adam", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 15, 16, 17, 200])
def test_the_loop_at_any_width(width, dtype, is_adam):
    update = with_inexact_sums(drawn(shape=(300, width), picks=700, dtype=dtype, is_adam=is_adam))
    updated = Update(*copy_of(update))
    assert on_cpu.update_if_suited(updated)
    Oracle(OP, update).assert_right(None, updated)


@pytest.mark.parametrize("layout", [variants.transposed, variants.padded])
def test_any_strides(layout, route):
    update = layout(drawn(route.device, is_adam=True))
    with route():
        Oracle(OP, update).check_call(sparse_update)


def test_a_hot_row_empty_gradients_and_several_widths(route):
    sizes = [((3, 4), 3 * PIECE + 5), ((9, 4), 0), ((9, 0), 7), ((0, 4), 0), ((9, 6), 1)]
    parts = [drawn(route.device, tables=1, shape=shape, picks=picks) for shape, picks in sizes]
    lists = [[item for part in parts for item in part[field]] for field in range(6)]
    with route():
        Oracle(OP, Update(*lists, eps=0.1)).check_call(sparse_update)


def test_launches_do_not_grow_with_the_tables(device, kernels):
    counts = []
    for tables in (2, 26):
        with kernels() as launched:
            Oracle(OP, drawn(device, tables, picks=PIECE // 2)).check_call(sparse_update)
        counts.append(len(launched))
    assert counts == [9, 9]
    assert {"_insert_kernel", "_bag_kernel", "_update_kernel"} <= set(launched)


@pytest.mark.ecosystem
def test_more_tables_than_a_launch_takes(device, kernels):
    with kernels() as launched:
        Oracle(OP, drawn(device, TABLES_PER_LAUNCH + 1, is_adam=True)).check_call(sparse_update)
    assert (launched.count("_update_kernel"), launched.count("_insert_kernel")) == (2, 1)


def test_the_kernels_give_the_same_bits_in_any_order_and_config(device, kernels):
    update = with_inexact_sums(drawn(device, shape=(5, 8), picks=2 * PIECE, is_adam=True))
    other = {"BLOCK": 128, "UNROLL": 1, "num_warps": 4, "UPDATE_BLOCK": 128}
    with kernels(seed=0):
        first = after(update)
    with kernels(seed=1):
        assert_same(after(update, lambda *args: OP.kernels.run_config(other, args)), first)


def test_the_loop_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(threads, "_GRAINS_WORTH_A_STALL", 0)
    update = with_inexact_sums(drawn(tables=1, shape=(500, 8), picks=20_000))
    results, before = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(after(update))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], [results[0]] * 2)
    torch.testing.assert_close(results[0], after(update, OP.reference), atol=1e-4, rtol=1e-4)


def test_new_batches_and_rates_compile_nothing_and_nothing_is_read_back():
    with standin() as gpu, tk.backend("triton"):
        for picks in range(1, 20):
            sparse_update(*drawn(picks=picks)._replace(rates=[1 / picks, 0.0], eps=2.0**-picks))
    assert len({each.compiled.hash for each in gpu.launches if each.name in ("_join_kernel", "_update_kernel")}) == 2
    OP.reference(*map_tensors(lambda tensor: tensor.to("meta"), drawn()))  # A meta tensor has nothing to read.


@pytest.mark.parametrize("bad", [-1, 20])
def test_a_bad_row_is_a_device_assert_and_nothing_is_written(bad):
    update = drawn()
    update.indices[1][0, 3] = bad
    before = copy_of(update)
    with pytest.raises(AssertionError, match="index out of range"), execute():
        sparse_update(*update)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        OP.reference(*update)
    assert_same(update.tables, before[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rates": [0.1]}, ValueError, "must pair up"),
        ({"betas": (0.9, 0.9)}, ValueError, "Adam takes a mean"),
        ({"tables": [torch.zeros(20, 8).half()] * 2}, TypeError, "float32 or float64"),
        ({"squares": [torch.zeros(19, 8)] * 2}, ValueError, r"squares\[0\] must have shape \(20, 8\)"),
        ({"values": [torch.zeros(30, 8).double()] * 2}, TypeError, r"values\[0\] must be torch.float32"),
        ({"indices": [torch.zeros(30).long()] * 2}, TypeError, r"indices\[0\] must be int64 of shape \(1, n\)"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sparse_update(*drawn()._replace(**change))
