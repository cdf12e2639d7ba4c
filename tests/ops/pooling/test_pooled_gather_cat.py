"""`gather_cat` with offsets, with sparse gradients, and with other containers of its arguments."""

import pickle

import pytest
import torch
from bag_cases import LONG, REDUCTIONS, ROWS, SHORT, WIDTH, cat_by_loop, drawn, joined_to_graphs
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tkernels as tk
from tkernels.ops.pooling.bag_kernel import TABLES_PER_LAUNCH
from tkernels.testing import assert_same, simulate, standin


def features(*lengths, device="cpu", margin=0, widths=None, dtypes=None):
    each = [
        drawn(bags, device, width=widths[at] if widths else WIDTH, margin=margin, seed=at)
        for at, bags in enumerate(lengths)
    ]
    tables, indices, offsets = map(list, zip(*each, strict=True))
    return (
        [table.to(dtypes[at] if dtypes else table.dtype).requires_grad_() for at, table in enumerate(tables)],
        indices,
        offsets,
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_and_gradients(reduce, sparse, route):
    tables, indices, offsets = features([*SHORT, 1], LONG, [0] * 7, device=route.device, widths=[8, 4, 12], margin=2)
    with route():
        result = tk.gather_cat(tables, indices, offsets=offsets, reduce=reduce, sparse=sparse)
        result, *grads = joined_to_graphs(result, *tables)
    expected = joined_to_graphs(cat_by_loop(tables, indices, offsets=offsets, reduce=reduce), *tables)
    assert [grad.is_sparse for grad in grads] == [sparse] * 3
    assert_same((result, *[grad.to_dense() for grad in grads]), expected, 1e-4 if reduce == "mean" else 0)


def test_tables_may_differ_in_dtype_and_be_empty(device, kernels):
    dtypes = [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    tables, indices, offsets = features(*[SHORT] * 4, device=device, widths=[3, 0, 8, 2], dtypes=dtypes)
    indices[2] = indices[2].int()
    expected = joined_to_graphs(cat_by_loop(tables, indices, offsets=offsets), *tables)
    for route in (kernels if device.type == "cuda" else simulate, lambda: tk.backend("auto")):
        with route():
            assert_same(joined_to_graphs(tk.gather_cat(tables, indices, offsets=offsets), *tables), expected)


@pytest.mark.parametrize(
    ("tables", "lengths", "launches"),
    [(26, SHORT, 1), (26, LONG, 2), pytest.param(33, SHORT, 2, marks=pytest.mark.ecosystem)],
)
def test_all_tables_share_their_launches(tables, lengths, launches, device, kernels):
    assert 26 <= TABLES_PER_LAUNCH < 33
    tables, indices, offsets = features(*[lengths] * tables, device=device)
    with kernels() as launched:
        result = tk.gather_cat(tables, indices, offsets=offsets)
    assert len(launched) == launches
    assert_same(result, cat_by_loop(tables, indices, offsets=offsets))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.ecosystem)])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_compiled_sparse_gradients_equal_the_eager_ones(reduce, backend):
    def pool(tables, indices, offsets):
        return tk.gather_cat(tables, indices, offsets=offsets, reduce=reduce, sparse=True)

    torch.compiler.reset()
    compiled = torch.compile(pool, fullgraph=True, dynamic=True, backend=backend)
    for margin in (0, 2):  # With a margin, some indices lie in no bag.
        tables, indices, offsets = features(SHORT, SHORT[::-1], SHORT, margin=margin, widths=[4, 2, 8])
        trained = tables[::2]
        tables[1].requires_grad_(False)
        actual, expected = (joined_to_graphs(each(tables, indices, offsets), *trained) for each in (compiled, pool))
        torch.testing.assert_close([each.to_dense() for each in actual], [each.to_dense() for each in expected])
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            assert_same(ours.coalesce().indices(), theirs.coalesce().indices())


def test_a_compiled_graph_holds_no_row_for_each_index():
    tables, indices, offsets = features(SHORT, SHORT)
    graphs = []
    compiled = torch.compile(tk.gather_cat, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(tables, indices, offsets=offsets, sparse=True)
    calls = [str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"]
    assert calls == ["tkernels._sparse_pooled_gather_cat.default"]


def test_new_batches_compile_nothing():
    with standin() as gpu, tk.backend("triton"):
        for size in range(1, 40):
            tables, indices, offsets = features([1] * size, [2] * size, [size % 3] * size, widths=[8, 4, 12])
            tk.gather_cat(tables, indices, offsets=offsets)
    assert len({launch.compiled.hash for launch in gpu.launches}) == 1


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_training_matches_torchs_modules(optimizer, is_pooled, route):
    tables, indices, offsets = features(SHORT, SHORT[::-1], device=route.device)
    ours = nn.ParameterList([table.detach().clone() for table in tables])
    kind, options = (nn.EmbeddingBag, {"mode": "sum", "include_last_offset": True}) if is_pooled else (nn.Embedding, {})
    theirs = nn.ModuleList(
        kind.from_pretrained(t.detach().clone(), freeze=False, sparse=True, **options) for t in tables
    )
    steps = [optimizer(model.parameters(), lr=0.01) for model in (ours, theirs)]
    for _ in range(2):
        with route():
            given = (indices, offsets) if is_pooled else (torch.stack(indices, 1), None)
            tk.gather_cat(ours, given[0], offsets=given[1], sparse=True).square().sum().backward()
        calls = zip(indices, offsets, strict=True) if is_pooled else zip(indices)
        torch.cat([module(*call) for module, call in zip(theirs, calls, strict=True)], 1).square().sum().backward()
        for step in steps:
            step.step()
            step.zero_grad()
    torch.testing.assert_close(list(ours), list(theirs.parameters()))
    assert not torch.equal(ours[0], tables[0])


def test_a_sparse_gradient_names_only_rows_that_were_used(route):
    (table,), (index,), offsets = features(SHORT, device=route.device, margin=2)
    index[2:-2] = 5
    with route():
        tk.gather_cat([table], [index], offsets=offsets, sparse=True).sum().backward()
    assert table.grad.coalesce().indices().tolist() == [[5]]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_sparse_gradients_without_reading_the_offsets_on_the_host(reduce):
    """As on a GPU: under a mode, the backward may not look at values either."""
    tables, indices, offsets = features(SHORT, margin=2)
    with FlopCounterMode(display=False):
        _, grad = joined_to_graphs(tk.gather_cat(tables, indices, offsets=offsets, reduce=reduce, sparse=True), *tables)
    _, expected = joined_to_graphs(cat_by_loop(tables, indices, offsets=offsets, reduce=reduce), *tables)
    torch.testing.assert_close(grad.to_dense(), expected)
    assert set(grad.coalesce().indices()[0].tolist()) == set(indices[0][2:-2].tolist())


def test_a_frozen_table_gets_no_gradient():
    tables, indices, offsets = features(SHORT, SHORT)
    tables[0].requires_grad_(False)
    for options in ({}, {"offsets": offsets}):
        tk.gather_cat(tables, indices, sparse=True, **options).sum().backward()
    assert (tables[0].grad, tables[1].grad.is_sparse) == (None, True)


TABLES, INDICES, OFFSETS = features(SHORT, SHORT)
PLAIN = [table.detach() for table in TABLES]


@pytest.mark.parametrize(
    ("tables", "indices", "options", "error", "message"),
    [
        (PLAIN, INDICES, {"offsets": OFFSETS[:1]}, ValueError, "a tensor for each of the 2 tables"),
        (PLAIN, INDICES, {"offsets": OFFSETS[0]}, TypeError, "offsets must be a list"),
        (PLAIN, INDICES, {"offsets": torch.stack(OFFSETS)}, TypeError, "offsets must be a list"),
        (
            PLAIN,
            INDICES,
            {"offsets": [OFFSETS[0], OFFSETS[1][[0, -1]]]},
            ValueError,
            r"as many bags, but give \[6, 1\]",
        ),
        (PLAIN, INDICES, {"offsets": [OFFSETS[0], OFFSETS[1].flip(0)]}, ValueError, r"offsets\[1\] must not fall"),
        ([PLAIN[0], PLAIN[1].int()], INDICES, {"offsets": OFFSETS}, TypeError, r"tables\[1\] must be float"),
        (PLAIN, INDICES, {"reduce": "amax"}, ValueError, "reduce must be"),
        (PLAIN, INDICES[0], {}, TypeError, "one 2-D tensor"),
        (PLAIN, torch.stack(INDICES), {}, ValueError, "hold 2 and 11 tensors"),
        (torch.stack(PLAIN), INDICES, {}, TypeError, "tables must be a list"),
        (PLAIN, [index[0] for index in INDICES], {}, ValueError, r"indices\[0\] must be 1-D"),
        ([PLAIN[0], torch.empty(0)], [INDICES[0], INDICES[0][:0]], {}, ValueError, r"tables\[1\] must be 2-D"),
        ([table.view(ROWS, 2, 4) for table in PLAIN], INDICES, {}, ValueError, r"tables\[0\] must be 2-D"),
    ],
)
def test_wrong_arguments_are_named(tables, indices, options, error, message):
    with pytest.raises(error, match=message):
        tk.gather_cat(tables, indices, **options)


def test_it_pickles_and_is_explained_and_has_a_rule():
    assert pickle.loads(pickle.dumps(tk.gather_cat)) is tk.gather_cat
    assert tk.explain(tk.gather_cat, TABLES, INDICES, sparse=True).op == "gather_cat"
    assert tk.explain(tk.gather_cat, TABLES, INDICES, offsets=OFFSETS).op == "pooled_gather_cat"
    assert tk.shapes.gather_cat(nn.ParameterList(PLAIN), INDICES, offsets=OFFSETS).shape == (6, 2 * WIDTH)
    assert tk.shapes.gather_cat(PLAIN, tk.shapes.TensorMeta((-1, 2), torch.int32)).shape == (-1, 2 * WIDTH)
    assert_same(torch.ops.tkernels.gather_cat.decomposed(PLAIN, INDICES), tk.gather_cat(PLAIN, INDICES))
