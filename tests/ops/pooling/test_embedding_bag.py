"""`embedding_bag` against torch's, as a drop-in and under `enable()`."""

import random

import pytest
import torch
import torch.nn.functional as F
from bag_cases import LONG, REDUCTIONS, ROWS, SHORT, drawn, joined_to_graphs
from torch import tensor as T

import tkernels as tk
from tkernels.ops.pooling.bag_kernel import PIECE
from tkernels.testing import assert_same, simulate


def outcome(function, index, table, *args, **options):
    table = table.detach().clone().requires_grad_()
    leaves = [table]
    if options.get("per_sample_weights") is not None:
        leaves.append(options["per_sample_weights"].detach().requires_grad_())
        options["per_sample_weights"] = leaves[-1]
    result, *grads = joined_to_graphs(function(index, table, *args, **options), *leaves)
    return result, table.detach(), [grad.is_sparse for grad in grads], [grad.to_dense() for grad in grads]


def assert_like_torch(route, *args, **options):
    expected = outcome(F.embedding_bag, *args, **options)
    with route():
        torch.testing.assert_close(outcome(tk.embedding_bag, *args, **options), expected, equal_nan=True)


@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("mode", REDUCTIONS)
def test_long_and_empty_bags_with_padding(mode, padding_idx, device, kernels):
    table, index, offsets = drawn(LONG, device)
    index[:2] = index[-PIECE - 9 : -5] = ROWS - 2
    assert_like_torch(kernels, index, table, offsets[:-1], mode=mode, padding_idx=padding_idx)


@pytest.mark.parametrize(
    "options",
    [
        {"include_last_offset": True},
        {"mode": "sum", "sparse": True, "padding_idx": 3},
        {"sparse": True},
        {"scale_grad_by_freq": True},
        {"mode": "sum", "max_norm": 30.0, "norm_type": 1.0},
    ],
    ids=str,
)
def test_options(options, device, kernels):
    table, index, offsets = drawn(SHORT, device)
    assert_like_torch(kernels, index, table, offsets, **options)
    assert_like_torch(kernels, index[:10].view(2, 5).t(), table, **options)


def test_weights_and_mixed_index_dtypes(device, kernels):
    table, index, offsets = drawn(SHORT, device)
    assert_like_torch(kernels, index.int(), table, offsets, mode="sum", per_sample_weights=index - 4.0)


@pytest.mark.parametrize("padding_idx", [None, -2])
def test_a_maximum_keeps_only_a_leading_nan_as_torchs_does(padding_idx, device, kernels):
    table, index, _ = drawn([6 * PIECE], device)
    table[0] = torch.nan
    index.clamp_(min=1)[[0, 3 * PIECE, 5 * PIECE]] = 0
    index[4 * PIECE : 5 * PIECE] = ROWS - 2
    offsets = T([0, 2, 4]).to(index) * PIECE
    assert_like_torch(kernels, index, table, offsets, mode="max", padding_idx=padding_idx)


@pytest.mark.parametrize("mode", REDUCTIONS)
def test_empty_arguments(mode, device, kernels):
    table, index, offsets = drawn([0, 0], device)
    for args in ((index, table, offsets), (index, table, offsets[:0]), (index.view(0, 3), table)):
        assert_like_torch(lambda: kernels(must_launch=False), *args, mode=mode)


X, INDEX, OFFSETS = drawn(SHORT)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((INDEX, X), {}),
        ((INDEX[None], X, OFFSETS), {}),
        ((INDEX[None, None], X), {}),
        ((INDEX[:0].view(2, 0), X), {}),
        ((INDEX, X[0], OFFSETS), {}),
        ((INDEX, X.int(), OFFSETS), {}),
        ((INDEX.float(), X, OFFSETS), {}),
        ((INDEX, X, OFFSETS[None]), {}),
        ((INDEX, X, OFFSETS[1:]), {}),
        ((INDEX, X, OFFSETS[:0]), {"include_last_offset": True}),
        ((INDEX, X, OFFSETS), {"mode": "min"}),
        ((INDEX, X, OFFSETS), {"mode": "max", "sparse": True}),
        ((INDEX, X, OFFSETS), {"padding_idx": ROWS}),
        ((INDEX, X, OFFSETS), {"per_sample_weights": INDEX.float()}),
        ((INDEX, X, OFFSETS), {"mode": "sum", "per_sample_weights": INDEX.double()}),
        ((INDEX, X, OFFSETS), {"mode": "sum", "per_sample_weights": INDEX[1:].float()}),
    ],
)
def test_a_wrong_call_gets_torchs_exception(args, options):
    with pytest.raises(Exception) as expected:  # noqa: PT011
        F.embedding_bag(*args, **options)
    with simulate(), pytest.raises(expected.type) as actual:
        tk.embedding_bag(*args, **options)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("mode", REDUCTIONS)
def test_enable_serves_the_module(mode, padding_idx, device, kernels):
    table, index, offsets = drawn(SHORT, device)
    index[3] = ROWS - 2
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": mode == "mean"}
    module = torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, **options)
    expected = joined_to_graphs(module(index, offsets), module.weight)
    with kernels() as launched, tk.enabled() as summary:
        result = module(index, offsets)
        assert_same(module.requires_grad_(False)(index, offsets), expected[0])
    assert launched == ["_bag_kernel"] * 2
    assert summary.served == {"_embedding_bag": 1, "_embedding_bag_forward_only": 1}
    torch.testing.assert_close(joined_to_graphs(result, module.weight.requires_grad_()), expected)


@pytest.mark.parametrize("overload", ["_embedding_bag", "_embedding_bag_forward_only"])
@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize(
    ("dtype", "index_dtype"),
    [(torch.float32, torch.int64), (torch.bfloat16, torch.int32), (torch.float64, torch.int64)],
)
def test_enable_fills_every_output_as_torch_does(overload, mode, dtype, index_dtype, device, kernels):
    table = torch.arange(48, device=device).view(6, 8).to(dtype)
    index = torch.tensor([1, 2, 3, 2, 5, 2, 2], dtype=index_dtype, device=device)
    offsets, function = index.new_tensor([0, 0, 2, 2, 4, 6, 7]), getattr(torch.ops.aten, overload)
    for has_last, padding in [(False, -1), (False, 2), (True, -1), (True, 2)]:
        args = (table, index, offsets if has_last else offsets[:-1], False, mode, False, None, has_last, padding)
        expected = function(*args)
        with kernels(), tk.enabled() as summary:
            outputs = function(*args)
        assert summary.served == {overload: 1}
        if has_last and index.is_cuda:  # torch leaves the size after the last bag's unwritten.
            expected[2][-1] = 0
        assert_same(outputs, expected)


def test_enable_gives_the_weights_their_gradient(device, kernels):
    table, index, offsets = drawn(SHORT, device)
    options = {"mode": "sum", "per_sample_weights": index - 4.0}
    expected = outcome(F.embedding_bag, index, table, offsets, **options)
    with kernels(), tk.enabled():
        torch.testing.assert_close(outcome(F.embedding_bag, index, table, offsets, **options), expected)


@pytest.mark.ecosystem
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_every_opinfo_input(dtype, device, kernels):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(each for each in op_db if each.name == "nn.functional.embedding_bag")
    torch.manual_seed(0)
    samples = list(info.reference_inputs(device, dtype))
    assert len(samples) > 40
    executed = random.Random(0).sample(range(len(samples)), 3)
    # torch rounds the sum before it divides, and its backward on a CPU adds in the narrow dtype.
    tolerance = {} if dtype.itemsize > 2 else dict.fromkeys(("atol", "rtol"), 16 * torch.finfo(dtype).eps)
    for at, sample in enumerate(samples):
        args, options = (sample.args[0], sample.input), sample.kwargs

        def forward(function, args=args, options=options):
            return function(args[0], table := args[1].clone(), **options), table

        # torch has no such gradient.
        run = forward if options.get("sparse") and options.get("scale_grad_by_freq") else None
        run = run or (lambda function, args=args, options=options: outcome(function, *args, **options))
        expected = run(F.embedding_bag)
        with kernels() if device.type == "cuda" or at in executed else simulate() as ran:
            torch.testing.assert_close(run(tk.embedding_bag), expected, **tolerance)
        assert getattr(ran, "launches", ran)
