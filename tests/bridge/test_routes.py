"""A call gives the same gradient, error and strides on every route, and a checkpoint may change routes."""

import contextlib
import subprocess
import sys

import pytest
import torch
from helpers.against_torch import significant_strides
from test_autograd import CALLS, PICKS, ROWS
from torch import tensor as T
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tkernels as tk
from tkernels.testing import assert_same, simulate, standin

FUNCTIONS = {name: lambda x, call=call: call(tk, x, lambda index: index) for name, call in CALLS.items()} | {
    "take_along_dim, wrapped": lambda x: tk.take_along_dim(x, PICKS - 3, 0),
    "gather, a permutation": lambda x: tk.gather(x, 1, T([[1, 0]] * 3)),
    "index_select, nothing": lambda x: tk.cat([tk.index_select(x, 0, ROWS[:0]), x]),
    "onnx.gather": lambda x: tk.onnx.gather(x, PICKS - 3),
    "onnx.gather_elements": lambda x: tk.onnx.gather_elements(x, PICKS - 3),
    "paddle.gather": lambda x: tk.paddle.gather(x, T([-1, 0])),
}
ROUTES = {
    "kernels": simulate,
    "auto": contextlib.nullcontext,
    "torch": lambda: tk.backend("torch"),
    "mode": lambda: FlopCounterMode(display=False),
}


def leaf():
    return torch.arange(6.0).view(3, 2).div(4).requires_grad_()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_route_saves_the_same_tensors(name):
    def saved_on(route):
        saved = []
        with route(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
            FUNCTIONS[name](leaf())
        return saved

    for route in ROUTES.values():
        assert_same(saved_on(route), saved_on(ROUTES["torch"]))


@pytest.mark.parametrize(("first", "second"), [("kernels", "auto"), ("torch", "kernels"), ("mode", "kernels")])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_checkpoint_may_recompute_on_another_route(name, first, second):
    x = leaf()

    def function(x):
        return FUNCTIONS[name](x.cos()).sin().sum()

    with ROUTES[first]():
        loss = checkpoint(function, x, use_reentrant=False)
    with ROUTES[second]():
        (actual,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(actual, torch.func.grad(function)(x))


@pytest.mark.parametrize(
    "name", [name for name in CALLS if "0-D" not in name and not name.startswith(("cat", "stack"))]
)
def test_an_index_from_inference_mode_is_taken_or_refused_on_both_routes(name):
    def outcome(route):
        try:
            with route():
                result = CALLS[name](tk, leaf(), torch.inference_mode()(torch.clone))
        except RuntimeError as error:
            return "Inference tensors" in str(error)
        return result.tolist()

    assert outcome(simulate) == outcome(ROUTES["auto"])


def test_the_dialects_take_an_index_from_inference_mode():
    index, x = torch.inference_mode()(T)([1, 0]), leaf()
    for route in ROUTES.values():
        with route():
            assert torch.autograd.grad(tk.paddle.gather(x, index).sum(), x)[0].tolist() == [[1, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize("route", ["kernels", "auto"])
@pytest.mark.parametrize("ops", [tk, torch.ops.tkernels], ids=["function", "registered"])
def test_a_result_can_be_changed_in_place(ops, route):
    calls = [lambda x, call=call: call(ops, x, lambda index: index) for call in CALLS.values()]
    for function in (*calls, lambda x: ops.gather_nd(x, ROWS[:1]), lambda x: ops.gather_nd(x, ROWS[:0])):
        x = leaf()
        with ROUTES[route]():
            actual = torch.autograd.grad(function(x).mul_(3).sum(), x)
            torch.testing.assert_close(actual, torch.autograd.grad(3 * function(x).sum(), x))
        assert torch.equal(x, leaf())


def layouts_of(shape):
    dense = torch.rand(shape)
    yield from (
        dense,
        dense.movedim(1, -1).contiguous().movedim(-1, 1),
        dense.mT.contiguous().mT,
        dense[:1].expand(shape),
    )


@pytest.mark.parametrize("route", ["kernels", "auto"])
@pytest.mark.parametrize("shape", [(2, 3), (2, 5, 3, 4), (2, 3, 2, 2, 2)], ids=len)
def test_fake_and_real_strides_agree(shape, route):
    ops, edges = torch.ops.tkernels, T([0.3, 0.6])
    for x in layouts_of(shape):
        index = torch.zeros_like(x, dtype=torch.int64)
        calls = [(ops.stack, [x, x], dim) for dim in range(x.ndim + 1)] + [(ops.cat, [x, x], dim) for dim in (0, 1)]
        calls += [(ops.index_select, x, 0, ROWS % 2), (ops.gather, x, 1, index), (ops.take_along_dim, x, index, 1)]
        calls += [(ops.embedding, index, x.flatten(1)), (ops.gather_nd, x, index[..., :1])]
        calls += [(ops.bucketize, x, edges), (ops.searchsorted, edges, x)]
        if x.ndim == 2:
            calls += [(ops.gather_cat, [x, x], [ROWS % 2] * 2), (ops.bucketize_columns, x, [edges] * 3)]
        for op, *args in calls:
            with ROUTES[route]():
                real = op(*args)
            with FakeTensorMode() as mode:
                fake = op(*tree_map_only(torch.Tensor, mode.from_tensor, args))
            assert significant_strides(fake) == significant_strides(real), (op, x.stride())
            if op is ops.stack:
                assert significant_strides(real) == significant_strides(torch.stack(*args))


def test_picking_from_nothing_is_refused_on_the_host():
    empty, zero = torch.empty(0, 4), T([0])
    calls = [
        lambda: tk.gather_nd(empty, zero[None]),
        lambda: tk.gather_nd(empty.t(), T([[1, 0]])),
        lambda: tk.gather_cat([torch.ones(1, 4), empty], [zero, zero]),
        lambda: tk.onnx.gather(empty, zero),
        lambda: tk.paddle.gather(empty, zero),
    ]
    for call in calls:
        with standin() as gpu, tk.backend("triton"), pytest.raises(IndexError, match="is empty"):
            call()
        assert not gpu.launches
    assert tk.gather_nd(empty, zero[:0, None]).shape == (0, 4)


@pytest.mark.ecosystem
def test_inductor_refuses_what_eager_refuses():
    table = torch.arange(12.0).view(4, 3)
    for function, bad in (
        (lambda index: tk.gather_cat([table], [index]), -1),
        (lambda index: tk.gather_nd(table, index[None]), -5),
        (lambda index: tk.onnx.gather_elements(table, index[None]), -5),
    ):
        compiled = torch.compile(function, fullgraph=True)
        assert_same(compiled(T([2])), function(T([2])))
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            compiled(T([bad]))


@pytest.mark.ecosystem
@pytest.mark.parametrize("imports", ["torch_geometric, tkernels as tk", "tkernels as tk, torch_geometric"])
def test_it_compiles_beside_pyg(imports):
    script = f"""
import torch, {imports}
x, index = torch.rand(4, 3), torch.tensor([2, 0])
def function(x, index):
    return tk.index_select(x, 0, index) + tk.index_select(x, axis=0, index=index) + tk.gather_cat([x], [index])
assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(x, index), function(x, index))
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_batched_gather_nd_takes_dtensors():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (1,))
        x, index = (DTensor.from_local(each, mesh, [Replicate()]) for each in (leaf(), T([[1], [0], [-1]])))
        result = tk.gather_nd(x, index, 1)
        assert result.to_local().tolist() == [0.25, 0.5, 1.25]
        assert torch.autograd.grad(result.sum(), x)[0].to_local().tolist() == [[0, 1], [1, 0], [0, 1]]
    finally:
        torch.distributed.destroy_process_group()
