"""The backward of the row gathers: its sums, and when the kernels compute it."""

import threading

import pytest
import torch
import torch.nn.functional as F
from bag_cases import ROWS, WIDTH, drawn, joined_to_graphs
from torch import tensor as T

import tkernels as tk
from tkernels import ops
from tkernels.bridge.registry import reload_tables
from tkernels.core.context import observers
from tkernels.core.tables import lookup, table_files
from tkernels.ops.pooling.gather_backward import by_embedding_bag
from tkernels.testing import assert_same, execute, simulate, standin


def ones_at(index):
    return torch.arange(len(index) + 1, device=index.device)


GATHERS = {
    "index_select": lambda x, index: tk.index_select(x, 0, index),
    "index_select by keyword": lambda x, index: tk.index_select(index=index, input=x, dim=0),
    "embedding": lambda x, index: tk.embedding(index, x),
    "gather_cat": lambda x, index: tk.gather_cat([x], [index]),
    "gather_reduce": lambda x, index: tk.gather_reduce(x, index, ones_at(index)),
    "pooled gather_cat": lambda x, index: tk.gather_cat([x], [index], offsets=[ones_at(index)]),
    "embedding_bag": lambda x, index: tk.embedding_bag(index[:, None], x, mode="sum"),
    "onnx.gather": lambda x, index: tk.onnx.gather(x, index - len(x)),
}
every_gather = pytest.mark.parametrize("name", GATHERS)


def ones(device="cpu", dtype=torch.bfloat16):
    return torch.ones(3, WIDTH, dtype=dtype, device=device, requires_grad=True), torch.ones(3072, device=device).long()


@every_gather
def test_3072_ones_in_bfloat16_make_3072(name, device, kernels):
    x, index = ones(device)
    with kernels() as launched:
        result = GATHERS[name](x, index)
        launched.clear()
        result.backward(torch.ones_like(result))
    assert launched == ["_bag_kernel"] * 2
    assert x.grad[:, 0].tolist() == [0, 3072, 0]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["gather_cat", "gather_reduce", "pooled gather_cat"])
def test_our_own_ops_add_up_in_float32_on_the_torch_route_too(name, backend):
    x, index = ones()
    with tk.backend(backend):
        GATHERS[name](x, index).sum().backward()
        grad = torch.func.grad(lambda x: GATHERS[name](x, index).sum())(x) if name != "gather_cat" else x.grad
    assert x.grad[:, 0].tolist() == grad[:, 0].tolist() == [0, 3072, 0]


def test_every_run_gives_the_same_bits(device, kernels):
    table, index, _ = drawn([3000], device)
    grad = torch.randn(3000, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    table.requires_grad_()

    def run(seed):
        with kernels(seed):
            return torch.autograd.grad(tk.embedding(index % 3, table), table, grad)[0]

    assert_same(run(1), run(2))
    assert_same(run(3), torch.zeros_like(table).index_add_(0, index % 3, grad), 1e-4)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_index_select_along_any_dim(dim, device, kernels):
    x, index = torch.ones(4, 4, 4, device=device, requires_grad=True), T([3, 0, 3], device=device)
    with kernels() as launched:
        actual = joined_to_graphs(tk.index_select(x, dim, index), x)
    assert launched[-1] == "_bag_kernel"
    assert_same(actual, joined_to_graphs(x.index_select(dim, index), x))
    assert actual[1].is_contiguous()


@pytest.mark.parametrize("options", [{}, {"padding_idx": -1}, {"scale_grad_by_freq": True, "padding_idx": 2}], ids=str)
def test_embedding_and_its_dense_backward_under_enable(options, device, kernels):
    table, index, _ = drawn([120], device)
    args = (index.view(4, 30), table.requires_grad_())
    expected = joined_to_graphs(F.embedding(*args, **options), table)
    with kernels(), tk.enabled() as summary, torch.autograd.set_multithreading_enabled(False):
        assert_same(joined_to_graphs(F.embedding(*args, **options), table), expected, 1e-6)
        assert summary.served == {"index_select": 1, "embedding_dense_backward": 1}
        assert_same(joined_to_graphs(tk.embedding(*args, **options), table), expected, 1e-6)


def backward_launches(gpu, function):
    result = function(*ones())
    gpu.launches.clear()
    result.backward(torch.ones_like(result))
    return len(gpu.launches)


@every_gather
def test_auto_leaves_the_backward_to_torch_unless_it_must_be_deterministic(name, request):
    """The forward passes of the drop-ins here are too small for the kernels."""
    with standin() as gpu:
        assert backward_launches(gpu, GATHERS[name]) == 0
        request.getfixturevalue("deterministic")
        assert backward_launches(gpu, GATHERS[name]) == 2
        with tk.backend("torch"):
            assert backward_launches(gpu, GATHERS[name]) == 0


def test_enable_follows_the_same_rule(request):
    with standin() as gpu, tk.enabled():
        assert backward_launches(gpu, lambda x, index: F.embedding(index, x)) == 0
        request.getfixturevalue("deterministic")
        assert backward_launches(gpu, lambda x, index: F.embedding(index, x)) == 2


@pytest.mark.parametrize(
    ("winner", "is_deterministic", "launches"), [("triton", 0, 2), ("torch", 0, 0), ("torch", 1, 2)]
)
def test_a_table_decides_on_auto(winner, is_deterministic, launches, tuning_dir, request):
    x, index = torch.ones(3, 1024, dtype=torch.bfloat16, requires_grad=True), ones()[1]
    op, grad = ops.gather_backward, x.detach()[index]
    entry = table_files.Entry(
        op=op.name,
        key=op.key(grad, index, 3, None, None),
        device="Some GPU",
        kind="measured",
        config=op.default_for({}),
        winner=winner,
        triton=lookup.triton_version(),
        kernel_hash=op.kernel_hash,
    )
    table_files.merge_into(table_files.table_path(tuning_dir, "Some GPU"), [entry])
    reload_tables()
    if is_deterministic:
        request.getfixturevalue("deterministic")
    with standin(model="Some GPU") as gpu:
        assert tk.explain(tk.embedding, index, x).route == "torch"
        tk.embedding(index, x).backward(grad)
    assert len(gpu.launches) == launches


@every_gather
@pytest.mark.parametrize(("forward", "backward", "launches"), [("triton", "torch", 2), ("torch", "triton", 0)])
def test_the_backward_takes_the_backend_of_its_forward_on_any_thread(name, forward, backward, launches):
    def run_backward():
        with tk.backend(backward):
            result.backward(torch.ones_like(result))

    x, index = ones()
    with standin() as gpu:
        with tk.backend(forward):
            result = GATHERS[name](x, index)
        gpu.launches.clear()
        thread = threading.Thread(target=run_backward)
        thread.start()
        thread.join()
    assert (x.grad is not None, len(gpu.launches)) == (True, launches)


@every_gather
def test_a_recording_hears_of_the_backward(name):
    heard = []
    observers.append(lambda op, args: heard.append(op.name))
    try:
        GATHERS[name](*ones()).sum().backward()
    finally:
        observers.pop()
    assert heard[1:] == ["gather_backward"]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_ways_to_sum_pooled_rows_agree(is_weighted):
    """Large enough for the CPU path to sort. `by_embedding_bag` is the torch route on a GPU."""
    grad, sources, _ = drawn([40_000])
    index = torch.randint(-2, 12, sources.shape, generator=torch.Generator().manual_seed(0))
    args = (grad.clamp_(-9, 9), index, 10, sources, index % 3.0 if is_weighted else None)
    expected = ops.gather_backward.reference(*args)
    assert_same(ops.gather_backward(*args), expected)
    assert_same(by_embedding_bag(grad, torch.where((index < 0) | (index > 10), 10, index), *args[2:]), expected)
    with execute():
        assert_same(ops.gather_backward(*args), expected)


def test_what_the_kernels_cannot_sum_goes_to_torch():
    x = torch.ones(ROWS, 2, dtype=torch.complex64, requires_grad=True)
    with simulate() as simulation:
        tk.index_select(x, 0, T([1, 1])).real.sum().backward()
    assert (len(simulation.launches), x.grad[1].tolist()) == (1, [2, 2])
