"""`gather_reduce` and its kernel: values, the order of sums, bad arguments and the work done."""

import contextlib
import random

import pytest
import torch
from bag_cases import LONG, REDUCTIONS, ROWS, SHORT, WIDTH, by_loop, drawn, joined_to_graphs
from torch import tensor as T

import tkernels as tk
from tkernels import ops
from tkernels.ops.pooling.bag_kernel import PIECE
from tkernels.perf.measuring.bounds import bound_of
from tkernels.perf.workloads.catalogue import WORKLOADS
from tkernels.testing import SimulationError, assert_same, compile_for, execute, simulate

CPU = torch.device("cpu")


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("lengths", "margin"), [(SHORT, 0), (LONG, 0), (LONG, 3), ([0, 0], 2), ([0], 0)])
def test_values_and_gradients(lengths, margin, reduce, route):
    table, index, offsets = drawn(lengths, route.device, margin=margin)
    table.requires_grad_()
    with route():
        actual = joined_to_graphs(tk.gather_reduce(table, index, offsets, reduce), table)
    expected = joined_to_graphs(by_loop(table, index, offsets, reduce), table)
    assert_same(actual[0], expected[0])
    assert_same(actual[1], expected[1], 1e-5 if reduce == "mean" else 0)


@pytest.mark.parametrize("margin", [0, 2])
def test_weights_and_their_gradient(margin, route):
    table, index, offsets = drawn(LONG, route.device, margin=margin)
    weights = torch.arange(len(index), device=route.device) % 5 - 2.0
    weights[:margin] = torch.nan
    leaves = table.requires_grad_(), weights.requires_grad_()
    with route():
        actual = joined_to_graphs(tk.gather_reduce(table, index, offsets, weights=weights), *leaves)
    assert_same(actual, joined_to_graphs(by_loop(table, index, offsets, weights=weights), *leaves))


def test_strided_lists(route):
    table, index, offsets = drawn(SHORT, route.device)
    lists = [laid_out(each, "stepped") for each in (index, offsets, index - 4.0)]
    leaves = table.requires_grad_(), lists[2].requires_grad_()
    with route():
        actual = joined_to_graphs(tk.gather_reduce(table, *lists[:2], weights=lists[2]), *leaves)
    assert_same(actual, joined_to_graphs(by_loop(table, index, offsets, weights=lists[2]), *leaves))


def laid_out(tensor, kind):
    if kind == "transposed":
        return tensor.t().contiguous().t()
    if kind == "stepped":
        return torch.stack([tensor, tensor.flip(0)], -1)[..., 0]
    if kind == "misaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor[:1].expand(tensor.shape) if kind == "expanded" else tensor


@pytest.mark.parametrize("seed", range(16))
def test_any_dtype_width_strides_and_config(seed, device, kernels):
    draw, kinds = random.Random(seed), ["dense", "dense", "transposed", "stepped", "misaligned", "expanded"]
    dtype = [torch.bfloat16, torch.float16, torch.float32, torch.float64][seed % 4]
    lengths = [draw.choice([0, 1, 1, 2, 3, 9]) for _ in range(draw.choice([1, 5, 70]))] + [PIECE + 2] * (seed == 5)
    table, index, offsets = drawn(lengths, device, width=draw.choice([1, 3, 6, 8, 20]), dtype=dtype, seed=seed)
    reduce = draw.choice([*REDUCTIONS, "weighted"])
    weights = laid_out((index % 3).to(draw.choice([dtype, torch.float32])), draw.choice(kinds))
    lists = [each.to(draw.choice([torch.int32, torch.int64])) for each in (index, offsets)]
    args = (laid_out(table, draw.choice(kinds)), *[laid_out(each, draw.choice(kinds[:-1])) for each in lists])
    args += ("sum", weights) if reduce == "weighted" else (reduce, None)
    expected, config = by_loop(*args[:4], weights=args[4]), draw.choice(list(ops.gather_reduce.space))
    # The simulator also finds int32 overflow and false alignment hints, and needs no compile.
    with kernels(seed) if device.type == "cuda" or seed % 4 == seed // 4 else simulate(seed):
        assert_same(ops.gather_reduce.kernels.run_config(config, args), expected)
    assert_same(ops.gather_reduce.reference(*args), expected)
    assert_same(tk.gather_reduce(*args[:4], weights=args[4]), expected, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.ecosystem)])
def test_narrow_floats_add_up_in_float32(dtype, route):
    table = torch.ones(2, WIDTH, dtype=dtype, device=route.device)
    index = torch.zeros(3072, dtype=torch.int64, device=route.device)
    with route():
        assert tk.gather_reduce(table, index, T([0, 3072]).to(index)).unique().tolist() == [3072]
        for length in (3, 257, 2049):
            means = tk.gather_reduce(table * 40960, index[:length], T([0, length]).to(index), "mean")
            assert means.unique().tolist() == [40960]


def test_a_maximum_keeps_nans_and_infinities(route):
    table, index, offsets = drawn(LONG, route.device)
    table[0], table[1, 0], table[2, 1] = -torch.inf, torch.nan, torch.inf
    index[:2], index[-3 * PIECE :] = 0, 3
    index[-2 * PIECE] = 1
    with route():
        assert_same(tk.gather_reduce(table, index, offsets, "max"), by_loop(table, index, offsets, "max"))


def test_the_first_of_equal_maxima_gets_the_gradient(route):
    table = torch.ones(3, WIDTH, device=route.device, requires_grad=True)
    index = T([2] + [1, 0, 2] * PIECE, device=route.device)
    with route():
        tk.gather_reduce(table, index, T([0, len(index)]).to(index), "max").sum().backward()
    assert table.grad[:, 0].tolist() == [0, 0, 1]


def test_a_sum_depends_on_its_own_rows_alone(device, kernels):
    """Not on the schedule, the config, or the bags before it."""
    _, index, offsets = drawn(LONG, device)
    table = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    with kernels(seed=1):
        first = tk.gather_reduce(table, index, offsets)
    with kernels(seed=2):
        args = (table, index, offsets, "sum", None)
        assert_same(ops.gather_reduce.kernels.run_config({"BLOCK": 256, "UNROLL": 1, "num_warps": 4}, args), first)
        assert_same(tk.gather_reduce(table, index[offsets[-2] :], offsets[-2:] - offsets[-2]), first[-1:])
    assert_same(first, by_loop(table, index, offsets), 1e-4)


@pytest.mark.parametrize(("rows", "bags", "width"), [(ROWS, 0, WIDTH), (ROWS, 2, 0), (0, 2, WIDTH)])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_empty_arguments(rows, bags, width, reduce, route):
    table = torch.ones(rows, width, device=route.device, requires_grad=True)
    index, offsets = (
        torch.zeros(1 if rows else 0).long().to(route.device),
        torch.zeros(bags + 1).long().to(route.device),
    )
    with route(must_launch=False):
        actual = joined_to_graphs(tk.gather_reduce(table, index, offsets, reduce), table)
    assert_same(actual, (torch.zeros(bags, width), torch.zeros(rows, width)))


COUNT = 3 * PIECE
BAD_OFFSETS = {
    "must not fall": [[0, 5, 4, COUNT], [0, COUNT, 1, COUNT], [COUNT, 0]],
    "overrun the index": [[0, COUNT + 1], [0, 2**40, COUNT], [0, 2**32 + 1], [2**63 - 1] * 2],
    "must not be negative": [[-1, 3], [0, -(2**32) + 5, COUNT], [-(2**63), 3]],
}
POOLS = {
    "gather_reduce": tk.gather_reduce,
    "gather_cat": lambda x, i, o, reduce: tk.gather_cat([x], [i], offsets=[o], reduce=reduce),
    "embedding_bag": lambda x, i, o, reduce: tk.embedding_bag(i, x, o, mode=reduce, include_last_offset=True),
}
CPU_ROUTES = {"kernels": execute, "auto": contextlib.nullcontext, "torch": lambda: tk.backend("torch")}


@pytest.mark.parametrize("way", CPU_ROUTES)
@pytest.mark.parametrize("name", POOLS)
def test_bad_offsets_and_indices_are_named_on_every_route(name, way):
    table, index, good = drawn([COUNT])
    is_torchs = name == "embedding_bag"
    for reduce in ("sum", "max"):
        for cause, offsets in ((cause, each) for cause, cases in BAD_OFFSETS.items() for each in cases):
            with CPU_ROUTES[way](), pytest.raises(RuntimeError if is_torchs else ValueError, match=cause):
                POOLS[name](table, index, T(offsets), reduce)
        for bad in (-1, ROWS, 2**32):
            with CPU_ROUTES[way](), pytest.raises(RuntimeError if is_torchs else IndexError, match=r"range|>= 0"):
                POOLS[name](table, index.index_fill(0, T([PIECE + 1]), bad), good, reduce)


def test_the_kernel_asserts_the_cause_and_makes_no_stray_access(monkeypatch):
    """What a GPU would report: the reference, which raises the usual exception on a CPU, is taken away."""
    monkeypatch.setattr(ops.gather_reduce, "reference", lambda *args: None)
    table, index, _ = drawn([COUNT])
    cases = [(cause, index, T(each)) for cause, offsets in BAD_OFFSETS.items() for each in offsets]
    for place, bad in ((0, -1), (PIECE, ROWS), (COUNT - 2, 2**32)):
        cases.append(("index out of range", index.index_fill(0, T([place]), bad), T([0, COUNT - 1])))
    for cause, picks, offsets in cases:
        with pytest.raises(SimulationError, match=cause) as failure, execute():
            tk.gather_reduce(table, picks, offsets)
        assert isinstance(failure.value, AssertionError)


def test_no_offsets_lead_the_kernel_astray_even_without_its_asserts(monkeypatch):
    """A failed assert stops one thread, and the others run on."""
    from tkernels.language import launching

    monkeypatch.setitem(launching._OPTIONS, "debug", False)
    table, index, _ = drawn([COUNT])
    draw, values = random.Random(0), [0, 1, PIECE, COUNT, COUNT + 1, -1, 2**31, 2**32 + 9, -(2**63), 2**63 - 1]
    with execute() as run:
        for _ in range(40):
            picks = index.index_fill(0, T([draw.randrange(COUNT)]), draw.choice(values))
            tk.gather_reduce(table, picks, T(draw.choices(values, k=draw.randint(2, 6))))
    assert len(run.launches) == 80


X, INDEX, OFFSETS = drawn(SHORT)


@pytest.mark.parametrize(
    ("args", "weights", "error", "message"),
    [
        ((X[0], INDEX, OFFSETS), None, ValueError, "input must be 2-D"),
        ((X.long(), INDEX, OFFSETS), None, TypeError, "input must be float16, bfloat16"),
        ((X, INDEX.float(), OFFSETS.float()), None, TypeError, "index must be int32 or int64"),
        ((X, INDEX[:, None], OFFSETS), None, ValueError, "index must be 1-D"),
        ((X, INDEX, OFFSETS[:, None]), None, ValueError, "offsets must be 1-D"),
        ((X, INDEX, OFFSETS.tolist()), None, TypeError, "offsets must be a tensor"),
        ((X, INDEX, OFFSETS[:0]), None, ValueError, "one entry more than there are bags"),
        ((X, INDEX, OFFSETS, "min"), None, ValueError, "reduce must be 'sum', 'mean' or 'max'"),
        ((X, INDEX, OFFSETS, "mean"), INDEX.float(), ValueError, "weights go with reduce='sum'"),
        ((X, INDEX, OFFSETS), INDEX[1:].float(), ValueError, "one entry for each of the 11 indices"),
        ((X, INDEX, OFFSETS), INDEX[:, None].float(), ValueError, "weights must be 1-D"),
        ((X[:0], INDEX, OFFSETS), None, IndexError, "input has no rows"),
        ((X, INDEX.to("meta"), OFFSETS), None, RuntimeError, "one device"),
    ],
)
def test_wrong_arguments_are_named(args, weights, error, message):
    for way in CPU_ROUTES.values():
        with way(), pytest.raises(error, match=message):
            tk.gather_reduce(*args, weights=weights)


def test_a_long_bag_is_spread_over_many_programs():
    table, index, offsets = drawn([10**6])
    with execute(races=False) as run:
        result = tk.gather_reduce(table.clamp_(-8, 8), index, offsets)
    assert_same(result, by_loop(table, index, offsets))
    pieces, bags = run.launches
    assert pieces.grid[0] > 100
    assert bags.counts.instructions < pieces.counts.instructions / 10


def test_bags_of_one_fill_their_programs():
    table, index, offsets = drawn([1] * 128)
    with execute() as run:
        assert_same(tk.gather_reduce(table, index, offsets), table[index])
    (launch,) = run.launches
    assert launch.grid[0] * launch.arguments["BLOCK"] * 16 == 128 * WIDTH * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_move_128_bits_at_a_time(dtype):
    (facts,) = compile_for("sm_90", tk.gather_reduce, *drawn(SHORT, dtype=dtype))
    assert (facts.stores.keys(), facts.loads.keys(), facts.spilled_bytes) == ({128}, {64, 128}, 0)


def test_a_row_past_element_2_31(device, kernels):
    table = torch.empty(2**28 + 1, WIDTH, dtype=torch.float16, device=device)
    table[-1], table[0] = torch.arange(WIDTH), 1
    index = T([2**28, 0, 2**28], dtype=torch.int32, device=device)
    with kernels():
        assert tk.gather_reduce(table, index, T([0, 3]).to(index)).tolist() == [list(range(1, 2 * WIDTH, 2))]


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", ["SAGE aggregation", "Multi-hot features"])
def test_the_workloads_are_bound_by_memory_on_paper(name):
    workload = next(each for each in WORKLOADS if each.name == name)
    assert bound_of(workload.at_scale(CPU, 1 / 32)).ratio <= 1.25
