import pytest
import torch
from torch import tensor as T

import tkernels as tk
from tkernels.testing import standin

X, ROWS, EDGES = torch.arange(12.0).view(3, 4), T([2, 0, 2]), T([1.0, 4.0])
CALLS = [
    (tk.cat, "cat", ([X, X],)),
    (tk.stack, "cat", ([X, X],)),
    (tk.index_select, "index_select", (X, 0, ROWS)),
    (tk.embedding, "index_select", (ROWS, X)),
    (tk.gather, "gather", (X, 0, ROWS[None])),
    (tk.take_along_dim, "gather", (X, ROWS)),
    (tk.bucketize, "bucketize", (X, EDGES)),
    (tk.searchsorted, "searchsorted", (EDGES, X)),
    (tk.gather_nd, "gather_nd", (X, ROWS[:, None])),
    (tk.gather_cat, "gather_cat", ([X], [ROWS])),
    (tk.gather_reduce, "gather_reduce", (X, ROWS, T([0, 3]))),
    (tk.embedding_bag, "embedding_bag", (ROWS[None], X)),
    (tk.bucketize_columns, "bucketize_columns", (X, [EDGES] * 4)),
    (tk.factorize, "factorize", (ROWS,)),
    (tk.reindex, "reindex", (ROWS, ROWS, T([1, 1, 1]))),
    (tk.reindex_padded, "reindex", (ROWS, ROWS, T([1, 1, 1]))),
]
TAKE_SMALL_CPU_CALLS = ("gather_cat", "gather_reduce", "bucketize_columns", "factorize", "reindex")


@pytest.mark.parametrize(("function", "op", "args"), CALLS, ids=[call[0].__name__ for call in CALLS])
def test_every_function_is_explained_and_nothing_runs(function, op, args):
    on_cpu = tk.explain(function, *args)
    assert (on_cpu.op, on_cpu.route, on_cpu.config) == (op, "cpu" if op in TAKE_SMALL_CPU_CALLS else "torch", None)
    assert "not on a GPU" in on_cpu.reason
    with standin() as gpu, tk.backend("triton"):
        forced = tk.explain(function, *args)
    assert (forced.op, forced.route, forced.reason) == (op, "triton", "the backend is triton")
    assert "num_warps" in forced.config
    assert not gpu.launches


@pytest.mark.parametrize(("rows", "route"), [(8, "torch"), (2**22, "triton")])
def test_it_foretells_the_route_before_and_after_a_call(rows, route):
    pieces = [torch.empty(rows, 3)] * 2
    with standin() as gpu:
        before = tk.explain(tk.cat, pieces, axis=1)
        tk.cat(pieces, axis=1)
        assert tk.explain(tk.cat, pieces, axis=1) == before
    assert (before.route, bool(gpu.launches)) == (route, route == "triton")
    assert str(before).startswith(f"cat takes the {route} route: ")


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_it_writes_to_no_argument(backend):
    weight, out = X.clone(), torch.empty(0)
    with standin(), tk.backend(backend):
        tk.explain(tk.embedding, ROWS, weight, max_norm=0.1)
        tk.explain(tk.cat, [X, X], out=out)
    assert torch.equal(weight, X)
    assert out.shape == (0,)


def test_a_traced_call_is_explained_too():
    with torch.autograd.forward_ad.dual_level():
        reasons = {tk.explain(function, *args).reason for function, _, args in CALLS[:10]}
    assert reasons == {"torch is tracing or transforming the call"}


def test_a_plain_torch_call_is_explained_while_enabled():
    with standin() as gpu, tk.enabled():
        assert tk.explain(X.__getitem__, X > 0).reason == "the index is not one integer tensor"
        assert tk.explain(torch.cat, [torch.empty(2**22, 3)] * 2, 1).route == "triton"
    assert not gpu.launches


def test_a_wrong_call_raises_as_it_would():
    with standin(), pytest.raises(IndexError):
        tk.explain(tk.index_select, X, 2, ROWS)


def test_a_foreign_function_is_refused():
    with pytest.raises(TypeError, match="must be a function of tkernels"):
        tk.explain(torch.cat, [X, X])


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_cpu_tensors_get_the_plain_reason(backend):
    with tk.backend(backend):
        assert tk.explain(tk.cat, [torch.ones(2)]).reason == "the tensors are on cpu, not on a GPU"
