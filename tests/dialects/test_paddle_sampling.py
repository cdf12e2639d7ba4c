from collections import Counter

import pytest
import torch

import tkernels as tk
from tkernels.ops.sampling import routing

ROW = torch.tensor([3, 7, 0, 9, 1, 4, 2, 9, 3, 9, 1, 9, 7])
COLPTR = torch.tensor([0, 2, 4, 5, 6, 7, 9, 11, 11, 13, 13])
NODES, EIDS = torch.tensor([0, 8, 1, 7, 0]), torch.arange(100, 113)
# What Paddle 3.3.1 gives for these on a CPU, with a sample_size of 5.
PADDLES = [[3, 7, 9, 7, 0, 9, 3, 7], [2, 2, 2, 0, 2], [100, 101, 111, 112, 102, 103, 100, 101]]


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("sample_size", [5, -1])
def test_the_results_are_paddles(dtype, shape, sample_size):
    row, colptr, nodes, eids = (tensor.to(dtype).view(shape) for tensor in (ROW, COLPTR, NODES, EIDS))
    result = tk.paddle.sample_neighbors(row, colptr, nodes, sample_size, eids, True)
    assert [tensor.tolist() for tensor in result] == PADDLES
    assert [tensor.dtype for tensor in result] == [dtype, torch.int32, dtype]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_kernels_give_the_same_samples(dtype, device, kernels, monkeypatch):
    def sampled(where, sample_size):
        torch.manual_seed(0)
        row, colptr, nodes, eids = (tensor.to(where, dtype) for tensor in (ROW, COLPTR, NODES, EIDS))
        return tk.paddle.sample_neighbors(row, colptr, nodes, sample_size, eids, True)

    expected = {sample_size: sampled("cpu", sample_size) for sample_size in (1, -1)}
    monkeypatch.setattr(routing.routes, "reference", None)  # It would repair a call that the kernels gave up on.
    for sample_size, result in expected.items():
        with kernels():
            tk.testing.assert_same(sampled(device, sample_size), result)


def test_eids_come_only_when_asked_for_and_nothing_may_be_sampled():
    def sampled(*args, **kwargs):
        return [tensor.tolist() for tensor in tk.paddle.sample_neighbors(ROW, COLPTR, *args, **kwargs)]

    assert sampled(NODES, eids=EIDS.int(), perm_buffer=torch.arange(13), name="hop") == PADDLES[:2]
    assert sampled(NODES, 0) == [[], [0] * 5]
    assert sampled(NODES[:0], 5, EIDS, True) == [[], [], []]


def test_sources_need_no_column_of_their_own():
    neighbors, _ = tk.paddle.sample_neighbors(ROW * 2**40, COLPTR, NODES)
    assert neighbors.tolist() == [source * 2**40 for source in PADDLES[0]]


def test_every_subset_is_as_likely_and_a_seed_repeats_the_sample():
    row, colptr, nodes = torch.arange(4) * 10, torch.tensor([0, 4]), torch.zeros(3000, dtype=torch.int64)
    torch.manual_seed(0)
    neighbors, count, eids = tk.paddle.sample_neighbors(row, colptr, nodes, 2, torch.arange(4), True)
    assert (count == 2).all()
    assert torch.equal(neighbors, eids * 10)
    subsets = Counter(frozenset(pair) for pair in neighbors.view(-1, 2).tolist())
    assert [len(subset) for subset in subsets] == [2] * 6
    assert all(abs(times - 500) < 80 for times in subsets.values())  # Four standard deviations.
    assert not torch.equal(tk.paddle.sample_neighbors(row, colptr, nodes, 2)[0], neighbors)
    torch.manual_seed(0)
    assert torch.equal(tk.paddle.sample_neighbors(row, colptr, nodes, 2)[0], neighbors)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"row": ROW.float()}, TypeError, "row"),
        ({"colptr": COLPTR.int()}, TypeError, "colptr must have the dtype of row"),
        ({"input_nodes": NODES.int()}, TypeError, "input_nodes must have the dtype of row"),
        ({"eids": EIDS.int(), "return_eids": True}, TypeError, "eids must have the dtype of row"),
        ({"eids": EIDS[1:], "return_eids": True}, ValueError, "eids has 12 entries"),
        ({"return_eids": True}, ValueError, "return_eids needs eids"),
        ({"input_nodes": NODES[:4].view(2, 2)}, ValueError, r"input_nodes must have shape \[N\] or \[N, 1\]"),
        ({"input_nodes": NODES + 2}, IndexError, "node 10"),
        ({"colptr": COLPTR * 2}, ValueError, "colptr holds 26"),
        ({"colptr": COLPTR[:0]}, ValueError, "colptr must have one entry more"),
        ({"row": -ROW}, ValueError, "row holds the node -9"),
        ({"sample_size": -2}, ValueError, "sample_size"),
    ],
)
def test_bad_arguments_are_named(change, error, cause):
    with pytest.raises(error, match=cause):
        tk.paddle.sample_neighbors(**({"row": ROW, "colptr": COLPTR, "input_nodes": NODES} | change))
