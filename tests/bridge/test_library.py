"""`torch.ops.tkernels`, and what `torch.compile`, `torch.export` and fake tensors make of each function."""

from math import inf

import pytest
import torch
from functorch.compile import make_boxed_func
from helpers.against_torch import NEEDS_JIT_TRACE, moved
from torch import tensor as T
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import tkernels as tk
from tkernels.testing import assert_same

X = torch.arange(12.0).view(3, 4).requires_grad_()
IMAGE = torch.arange(24.0).view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
ROWS, PICKS, EDGES = T([2, 0, 2]), T([[2, 0, 1, 1], [0, 0, 2, 1]]), T([1.0, 4.0, 9.0])
SUBGRAPH = (T([0, 1, 2]), [T([8, 9, 0, 4, 7, 6, 7])], [T([2, 3, 2])])
BUFFER = torch.full((10,), -1, dtype=torch.int32)

SAMPLES = [
    ("cat", ([IMAGE, IMAGE.detach().double()], 1), {}),
    ("stack", ([X, X], 1), {}),
    ("index_select", (X, 1, ROWS), {}),
    ("gather", (X, 0, PICKS), {}),
    ("take_along_dim", (X, PICKS[:, :1], 0), {}),
    ("embedding", (PICKS, X), {"padding_idx": -1}),
    ("bucketize", (X, EDGES), {"right": True}),
    ("searchsorted", (EDGES, X), {"out_int32": True}),
    ("gather_nd", (X, PICKS.t()), {}),
    ("gather_cat", ([X, X], [ROWS, ROWS]), {}),
    ("bucketize_columns", (X, [EDGES, EDGES[:2], EDGES, EDGES]), {"out_int32": True}),
    ("factorize", (PICKS,), {}),
    ("reindex", SUBGRAPH, {}),
    ("reindex", SUBGRAPH, {"value_buffer": BUFFER, "index_buffer": BUFFER}),
    ("reindex_padded", SUBGRAPH, {}),
]
EACH_SAMPLE = pytest.mark.parametrize(("name", "args", "kwargs"), SAMPLES, ids=[sample[0] for sample in SAMPLES])


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


@EACH_SAMPLE
def test_opcheck(name, args, kwargs, device, kernels):
    args, kwargs = moved((args, kwargs), device)
    registered = getattr(torch.ops.tkernels, name).default
    with tk.backend("torch"):
        expected = getattr(tk, name)(*args, **kwargs)
    with kernels():
        assert_same(registered(*args, **kwargs), expected)
        assert set(torch.library.opcheck(registered, args, kwargs).values()) == {"SUCCESS"}


@EACH_SAMPLE
def test_fake_tensors_get_the_real_shapes(name, args, kwargs):
    mode, function = FakeTensorMode(shape_env=ShapeEnv()), getattr(tk, name)
    fake_args, fake_kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
    reals = torch.utils._pytree.tree_leaves(function(*args, **kwargs))
    with mode:
        inside = function(*fake_args, **fake_kwargs)
    for fakes in (inside, function(*fake_args, **fake_kwargs)):
        for at, (fake, real) in enumerate(zip(torch.utils._pytree.tree_leaves(fakes), reals, strict=True)):
            assert (fake.dtype, fake.ndim) == (real.dtype, real.ndim)
            if name in ("factorize", "reindex") and at == len(reals) - 1:
                assert isinstance(fake.shape[0], torch.SymInt)
            else:
                assert fake.shape == real.shape


class Layer(torch.nn.Module):
    """Every function once, with the data-dependent lengths flowing into the others."""

    def forward(self, features, seeds, neighbors, count, edges):
        src, dst, nodes = tk.reindex(seeds, neighbors, count)
        rows = tk.index_select(features, 0, nodes)
        messages = tk.gather_cat([rows, rows], [src, dst])
        codes, uniques = tk.factorize(neighbors)
        messages = tk.cat([messages, tk.gather_nd(tk.embedding(uniques, features), codes[:, None])], axis=1)
        buckets = tk.bucketize_columns(messages[:, :2], [edges, edges[1:]], right=True)
        ranks = tk.stack([tk.bucketize(messages, edges), tk.searchsorted(edges, messages)])
        picked = tk.gather(messages, 1, buckets) + tk.take_along_dim(edges, buckets).view(-1, 2)
        return picked, ranks, rows, tk.reindex_padded(seeds, neighbors, count)[2]


def batch(seeds, device):
    draw = torch.Generator().manual_seed(seeds)
    features = torch.randn(40 + seeds, 6, generator=draw).requires_grad_()
    neighbors = torch.randint(40, (3 * seeds,), generator=draw)
    return moved(
        (features, torch.arange(seeds), neighbors, torch.full((seeds,), 3), T([-1.0, -0.5, 0, 1, inf])), device
    )


def check_against_eager(layer, device, kernels):
    for seeds in (8, 9):
        args = batch(seeds, device)
        with tk.backend("torch"):
            expected = Layer()(*args)
        with kernels():
            actual = layer(*args)
        assert_same(actual, expected)
        torch.testing.assert_close(*[torch.autograd.grad(result[0].sum(), args[0]) for result in (actual, expected)])


def ops_in(graph):
    names = {str(node.target) for node in graph.nodes if node.op == "call_function"}
    return {name.split(".")[1] for name in names if name.startswith("tkernels.")}


OPAQUE = {"reindex", "reindex_padded", "factorize", "bucketize_columns"}


def test_compile_makes_one_graph_for_all_sizes_and_hides_nothing_fusable(device, kernels):
    graphs = []

    def keep(module, inputs):
        graphs.append(module.graph)
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=keep, bw_compiler=lambda module, inputs: make_boxed_func(module))
    check_against_eager(torch.compile(Layer(), fullgraph=True, dynamic=True, backend=backend), device, kernels)
    assert [ops_in(graph) for graph in graphs] == [OPAQUE]


@pytest.mark.ecosystem
def test_inductor(device, kernels):
    check_against_eager(torch.compile(Layer(), fullgraph=True, dynamic=True), device, kernels)


def test_compile_without_fullgraph(device, kernels):
    check_against_eager(torch.compile(Layer(), backend="eager"), device, kernels)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes(strict, device, kernels, tmp_path):
    seeds = Dim("seeds")
    dynamic = ({0: Dim("rows")}, {0: seeds}, {0: Dim("edges")}, {0: seeds}, None)
    program = export(Layer(), batch(7, device), dynamic_shapes=dynamic, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    check_against_eager(torch.export.load(tmp_path / "layer.pt2").module(), device, kernels)
    assert ops_in((program.run_decompositions() if strict else program).graph) == OPAQUE


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, args: make_fx(function)(*args),
        lambda function, args: make_fx(function, pre_dispatch=True)(*args),
        pytest.param(lambda function, args: torch.jit.trace(function, args), marks=NEEDS_JIT_TRACE),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_real_tensors_holds_ops_and_not_their_results(trace, device, kernels):
    def function(x, ids):
        return tk.cat([tk.index_select(x, 0, tk.factorize(ids)[0]), x])

    x = X.detach().to(device)
    with kernels():
        traced = trace(function, (x, T([7, 7, 5], device=device)))
        assert torch.equal(traced(-x, T([1, 2, 3], device=device)), -x.repeat(2, 1))


def test_each_drop_in_compiles_on_its_own_account():
    with torch._dynamo.config.patch(recompile_limit=1):
        for name, args, kwargs in SAMPLES[:8]:
            function = getattr(tk, name)
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            assert_same(compiled(*args, **kwargs), function(*args, **kwargs))


def test_fx_records_one_node_for_each_call():
    def function(x, ids):
        return tk.gather_nd(tk.cat([x, x]), tk.factorize(ids)[0])

    traced = torch.fx.symbolic_trace(function)
    assert len([node for node in traced.graph.nodes if node.op == "call_function"]) == 4
    assert_same(traced(X, PICKS.t()), function(X, PICKS.t()))


def test_compile_keeps_the_argument_checks():
    gather_nd = torch.compile(tk.gather_nd, fullgraph=True, backend="eager")
    with pytest.raises(Exception, match="index must be int32 or int64"):
        gather_nd(X, torch.ones(3, 1, dtype=torch.bool))
    reindex = torch.compile(tk.reindex, fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match="must sum to"):
        reindex(T([0, 1]), T([4, 5, 6]), T([1, 1]))
