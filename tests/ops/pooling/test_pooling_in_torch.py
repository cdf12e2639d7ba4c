"""The pooled gathers under autograd's higher orders, `torch.func`, checkpointing, the compiler and export."""

import contextlib

import pytest
import torch
from bag_cases import SHORT, by_loop, drawn, joined_to_graphs
from torch import tensor as T
from torch.export import Dim, export
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tkernels as tk
from tkernels.perf import compiled_pooling
from tkernels.testing import assert_same, execute, simulate

INDEX, OFFSETS = T([1, 2, 2, 0, 1, 2, 0]), T([1, 4, 4, 6])
STARTS = T([0, 3, 3])
OURS = {
    "sum": lambda x: tk.gather_reduce(x, INDEX, OFFSETS),
    "mean": lambda x: tk.gather_reduce(x, INDEX, OFFSETS, "mean"),
    "max": lambda x: tk.gather_reduce(x, INDEX, OFFSETS, "max"),
    "weighted": lambda x: tk.gather_reduce(x, INDEX, OFFSETS, weights=x.flatten()[INDEX + 2]),
    "registered": lambda x: torch.ops.tkernels.gather_reduce(x, INDEX, OFFSETS, "mean"),
    "gather_cat": lambda x: tk.gather_cat([x, -x[:, :1]], [INDEX] * 2, offsets=[OFFSETS, OFFSETS - 1], reduce="max"),
}
CALLS = OURS | {
    "embedding_bag": lambda x: tk.embedding_bag(INDEX, x, STARTS, padding_idx=1),
    "embedding_bag max": lambda x: tk.embedding_bag(INDEX[1:].view(2, 3), x, mode="max"),
    "embedding_bag weighted": lambda x: tk.embedding_bag(
        INDEX, x, STARTS, mode="sum", per_sample_weights=x.flatten()[INDEX + 2]
    ),
}
SPARSE = {
    "sparse rows": lambda x: tk.gather_cat([x], [INDEX], sparse=True),
    "sparse bags": lambda x: tk.gather_cat([x], [INDEX], offsets=[OFFSETS], reduce="mean", sparse=True),
}
ROUTES = {
    "kernels": simulate,
    "auto": contextlib.nullcontext,
    "torch": lambda: tk.backend("torch"),
    "mode": lambda: FlopCounterMode(display=False),
}


def leaf(dtype=torch.float64):
    return torch.randn(3, 2, dtype=dtype, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *[(name, "auto") for name in OURS],
        *[pytest.param(name, "kernels", marks=() if name == "weighted" else pytest.mark.ecosystem) for name in CALLS],
    ],
)
def test_first_and_second_derivatives(name, way):
    # torch has no forward AD for `embedding_bag`.
    options = {"fast_mode": True, "check_batched_grad": True}
    with execute() if way == "kernels" else ROUTES[way]():
        assert torch.autograd.gradcheck(CALLS[name], [leaf()], check_forward_ad=name in OURS, **options)
        assert torch.autograd.gradgradcheck(CALLS[name], [leaf()], check_fwd_over_rev=name in OURS, **options)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_torch_func(reduce):
    def transformed(pool):
        def function(x):
            return pool(x, INDEX, OFFSETS, reduce)

        x = leaf().detach()
        return (
            torch.func.jvp(function, (x,), (x + 1,)),
            torch.func.vmap(function)(torch.stack([x, -x])),
            torch.func.hessian(lambda x: function(x).pow(3).sum())(x),
            torch.func.functionalize(function)(x),
        )

    torch.testing.assert_close(transformed(tk.gather_reduce), transformed(by_loop))


@pytest.mark.filterwarnings("ignore:.*non-contiguous")
def test_vmap_over_the_bags_still_checks_them():
    x, indices, offsets = leaf(), torch.stack([INDEX, INDEX.flip(0)]), torch.stack([OFFSETS, OFFSETS - 1])
    mapped = torch.func.vmap(lambda index, offsets: tk.gather_reduce(x, index, offsets, "mean"))
    expected = [by_loop(x, *bags, "mean") for bags in zip(indices, offsets, strict=True)]
    torch.testing.assert_close(mapped(indices, offsets), torch.stack(expected))
    with pytest.raises(RuntimeError, match="offsets must not be negative"):
        mapped(indices, offsets - 1)


@pytest.mark.parametrize("name", CALLS | SPARSE)
def test_every_route_saves_the_same_tensors(name):
    def saved_on(route):
        saved = []
        with route(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
            (CALLS | SPARSE)[name](leaf(torch.float32))
        return saved

    for route in ROUTES.values():
        assert_same(saved_on(route), saved_on(ROUTES["torch"]))


@pytest.mark.parametrize(("first", "second"), [("kernels", "auto"), ("torch", "kernels"), ("mode", "kernels")])
@pytest.mark.parametrize("name", CALLS | SPARSE)
def test_a_checkpoint_may_recompute_on_another_route(name, first, second):
    x = leaf(torch.float32)

    def function(x):
        return (CALLS | SPARSE)[name](x).sin().sum()

    with ROUTES[first]():
        loss = checkpoint(function, x, use_reentrant=False)
    with ROUTES[second]():
        (actual,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(actual.to_dense(), torch.autograd.grad(function(x), x)[0].to_dense())


def test_a_checkpoint_may_recompute_outside_enable():
    x = leaf(torch.float32)

    def function(x):
        return torch.nn.functional.embedding_bag(INDEX, x, STARTS, mode="sum").sin().sum()

    with simulate(), tk.enabled():
        loss = checkpoint(function, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(function(x), x))


@pytest.mark.parametrize("way", ["kernels", "auto", "torch"])
@pytest.mark.parametrize("name", CALLS)
def test_a_result_can_be_changed_in_place_and_autocast_changes_nothing(name, way):
    x = leaf(torch.float32)
    with ROUTES[way](), torch.autocast("cpu", torch.bfloat16):
        actual = joined_to_graphs(CALLS[name](x).mul_(2), x)
    torch.testing.assert_close(actual, joined_to_graphs(2 * CALLS[name](x), x))


@pytest.mark.parametrize("name", ["gather_reduce", "pooled_gather_cat", "gather_backward"])
def test_opcheck(name):
    x = leaf(torch.float32)
    args = {"gather_reduce": (x, INDEX, OFFSETS), "pooled_gather_cat": ([x], [INDEX], [OFFSETS], "mean")}
    results = torch.library.opcheck(getattr(torch.ops.tkernels, name).default, args.get(name, (x, INDEX[:3], 4)))
    assert set(results.values()) == {"SUCCESS"}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = torch.nn.ParameterList([drawn(SHORT, seed=seed)[0] for seed in range(2)])

    def forward(self, index, offsets, weights):
        first, second = self.tables
        parts = [
            tk.gather_reduce(first, index, offsets, "max"),
            tk.gather_reduce(second, index, offsets, weights=weights),
            tk.gather_cat(self.tables, [index, index], offsets=[offsets, offsets], reduce="mean"),
            tk.embedding_bag(index, first, offsets, include_last_offset=True),
        ]
        return torch.cat(parts, 1) + tk.gather_cat(self.tables, torch.stack([index, index], 1)).mean()


def batch(lengths):
    _, index, offsets = drawn(lengths)
    return index, offsets, (index - 4.0).requires_grad_()


def check_against_eager(layer, traced):
    for args in (batch(SHORT), batch([4, 9, 0, 1])):
        with simulate() as simulation:
            actual = joined_to_graphs(traced(*args), args[2], *traced.parameters())
        torch.testing.assert_close(actual, joined_to_graphs(layer(*args), args[2], *layer.parameters()))
        assert len(simulation.launches) >= 7  # Three forward, and one backward for each of their four tables.
    with pytest.raises((ValueError, RuntimeError), match="overrun"):
        traced(args[0], args[1] * 2, args[2])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.ecosystem)])
def test_compile(backend):
    layer = Layer()
    check_against_eager(layer, torch.compile(layer, fullgraph=True, dynamic=True, backend=backend))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.ecosystem)])
def test_export(strict):
    layer, count = Layer(), Dim("count", min=2)
    dynamic = ({0: count}, {0: Dim("offsets", min=3)}, {0: count})
    check_against_eager(layer, export(layer, batch(SHORT), dynamic_shapes=dynamic, strict=strict).module())


def test_compiled_embedding_bag_checks_its_offsets():
    compiled = torch.compile(tk.embedding_bag, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="offsets must not fall"):
        compiled(INDEX, leaf(), T([0, 3, 2]))


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients_survive_the_compiler(name):
    x = leaf(torch.float32)
    actual = joined_to_graphs(torch.compile(SPARSE[name], fullgraph=True, backend="aot_eager")(x), x)
    expected = joined_to_graphs(SPARSE[name](x), x)
    assert actual[1].is_sparse
    torch.testing.assert_close([each.to_dense() for each in actual], [each.to_dense() for each in expected])


@pytest.mark.ecosystem
def test_the_benchmark_of_compiled_pooling_runs(capsys):
    compiled_pooling.main(bags=8, rounds=1)
    assert "eager gather_cat: " in capsys.readouterr().out
