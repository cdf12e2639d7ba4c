"""torch trusts the offsets of `embedding_bag`. Indices that they leave in no bag must count on no route."""

from contextlib import nullcontext

import pytest
import torch
from torch import tensor as T
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import tkernels as tk
from tkernels import ops
from tkernels.testing import simulate, standin

INDEX = T([1, 2, 4, 5])
ROUTES = {
    "auto": nullcontext,
    "torch": lambda: tk.backend("torch"),
    "kernels": simulate,
    "traced": lambda: FlopCounterMode(display=False),
    "checkpointed": lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
}
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
each_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


@each_route
@each_mode
@pytest.mark.parametrize("offsets", [[], [0]], ids=["no offsets", "only a last one"])
def test_no_bags_give_an_empty_result(route, mode, offsets):
    table, options = torch.ones(6, 3, requires_grad=True), {"mode": mode, "include_last_offset": bool(offsets)}
    with route():
        result = tk.embedding_bag(INDEX, table, T(offsets, dtype=torch.int64), **options)
    assert result.shape == (0, 3)


@each_route
@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_indices_past_the_last_offset_get_no_gradient(route, mode, dtype):
    table = torch.arange(6, dtype=dtype)[:, None].requires_grad_()
    with route():
        result = tk.embedding_bag(INDEX, table, T([0, 1, 2]), mode=mode, include_last_offset=True)
        result.backward(T([[1], [10], [777]], dtype=dtype)[:2])
    assert (result.tolist(), table.grad[:, 0].tolist()) == ([[1], [2]], [0, 1, 10, 0, 0, 0])


@each_route
def test_nor_do_their_weights(route):
    table, weights = torch.arange(6.0)[:, None], torch.ones(4, requires_grad=True)
    with route():
        options = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
        tk.embedding_bag(INDEX, table, T([0, 1, 2]), **options).sum().backward()
    assert weights.grad.tolist() == [1, 2, 0, 0]


def test_the_override_refuses_them_where_torchs_backward_would_follow():
    table = torch.ones(6, 3, requires_grad=True)
    with simulate(), tk.enabled(), pytest.raises(RuntimeError, match="last offset"):
        torch.nn.functional.embedding_bag(INDEX, table, T([0, 1, 2]), mode="sum", include_last_offset=True)


@pytest.mark.parametrize(("count", "trains", "launches"), [(8, False, 0), (2**15, False, 2), (2**15, True, 0)])
def test_under_enable_a_bag_takes_only_its_kernels_or_is_left_to_torch(count, trains, launches):
    module = torch.nn.EmbeddingBag(100, 16, mode="sum").requires_grad_(trains)
    args = torch.zeros(count, dtype=torch.int64), torch.arange(0, count, 4)
    with standin() as gpu, tk.enabled() as summary, profile(activities=[ProfilerActivity.CPU]) as profiled:
        module(*args)
    assert (len(gpu.launches), summary.passed_on.total()) == (launches, 0 if launches else 1)
    assert not {"aten::searchsorted", "aten::where"} & {event.name for event in profiled.events()}


def test_the_tuners_rival_for_rows_is_the_backward_that_auto_falls_back_on():
    def ops_of(call):
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            call()
        return {event.name for event in profiled.events()} - {"aten::index_select_backward"}

    grad = torch.ones(4, 8, dtype=torch.bfloat16)
    rival = ops_of(lambda: ops.gather_backward.rival(grad, INDEX, 6, None, None))
    assert rival == ops_of(lambda: torch.ops.aten.index_select_backward(grad, (6, 8), 0, INDEX))
