"""`enable`, `disable`, `enabled` and `observing`."""

import itertools
import math

import pytest
import torch
from helpers.against_torch import assert_indistinguishable, moved
from torch import tensor as T
from torch.utils.flop_counter import FlopCounterMode

import tkernels as tk
from tkernels.bridge.override import observing
from tkernels.core.context import observers
from tkernels.testing import simulate, standin

INPUTS = (torch.arange(12.0).view(3, 4).requires_grad_(), T([2, 0, 2]), T([1.0, 4.0, 9.0]))
# The op in the summary, the op that observers hear of, and the call.
CALLS = {
    "cat": ("cat", "cat", lambda ops, x, rows, edges: ops.cat([x, x])),
    "stack": ("cat", "cat", lambda ops, x, rows, edges: ops.stack([x, x], 1)),
    "index_select": ("index_select", "index_select", lambda ops, x, rows, edges: ops.index_select(x, 1, rows)),
    "embedding": (
        "index_select",
        "index_select",
        lambda ops, x, rows, edges: (tk if ops is tk else torch.nn.functional).embedding(rows, x),
    ),
    "gather": ("gather", "gather", lambda ops, x, rows, edges: ops.gather(x, 0, rows[None])),
    "take_along_dim": ("gather", "gather", lambda ops, x, rows, edges: ops.take_along_dim(x, rows[:, None], 0)),
    "rows": ("index", "index_select", lambda ops, x, rows, edges: x[rows - 3]),
    "columns": ("index", "index_select", lambda ops, x, rows, edges: x[:, rows.int()[None]]),
    "bucketize": ("bucketize", "bucketize", lambda ops, x, rows, edges: ops.bucketize(x, edges, right=True)),
    "number": ("bucketize", "bucketize", lambda ops, x, rows, edges: ops.bucketize(4, edges, out_int32=True)),
    "searchsorted": ("searchsorted", "searchsorted", lambda ops, x, rows, edges: ops.searchsorted(edges, x)),
    "sorter": (
        "searchsorted",
        "searchsorted",
        lambda ops, x, rows, edges: ops.searchsorted(-edges, -4.0, side="right", sorter=edges.argsort(descending=True)),
    ),
}


@pytest.fixture(autouse=True)
def _left_off():
    yield
    tk.disable()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_a_plain_torch_call_runs_on_the_kernels(name, device, kernels):
    op, _, call = CALLS[name]
    inputs = moved(INPUTS, device)
    expected = call(torch, *inputs)
    with kernels() as launched, tk.enabled() as summary:
        actual = call(torch, *inputs)
    assert (summary.served, summary.passed_on, len(launched)) == ({op: 1}, {}, 1)
    assert_indistinguishable(actual, expected)
    if expected.requires_grad:
        assert actual.grad_fn.name() == expected.grad_fn.name()
        assert torch.equal(*[torch.autograd.grad(result.square().sum(), inputs[0])[0] for result in (actual, expected)])


def test_indexing_keeps_torchs_strides_for_every_permutation(device, kernels):
    cases = []
    for shape, order in itertools.product([(2, 3, 4), (3, 1, 2), (2, 2, 1)], itertools.permutations(range(3))):
        x = torch.arange(math.prod(shape), device=device).view(shape).permute(order)
        index = T([[0, -1], [0, 0]], device=device)
        cases += [(x, (*[slice(None)] * dim, picks)) for dim in range(3) for picks in (index, index.t(), index[0])]
    cases.append((torch.zeros(2, 1, 3, 3, device=device).permute(0, 2, 3, 1), (slice(None), slice(None), index[0])))
    expected = [x[index] for x, index in cases]
    with kernels(), tk.enabled() as summary:
        actual = [x[index] for x, index in cases]
    for pair in zip(actual, expected, strict=True):
        assert_indistinguishable(*pair)
    assert {reason for _, reason in summary.passed_on} == {"torch keeps the order of permuted dimensions in its result"}


def test_what_is_not_served_is_passed_on_and_counted_by_reason(device, kernels):
    x, rows, _ = moved(INPUTS, device)

    def calls():
        return [x[x > 5], x[rows, rows], x[rows[:0]], torch.cat([x.as_subclass(Tagged), x]), torch.cat([x, x])]

    class Tagged(torch.Tensor):
        pass

    expected = calls()
    with kernels(), tk.enabled() as summary:
        actual = calls()
        with tk.backend("torch"):
            torch.cat([x, x])
    tk.testing.assert_same(actual, expected)
    assert type(actual[3]) is Tagged
    assert str(summary).splitlines() == [
        "tkernels served 1 calls and passed 5 on to torch",
        "        1  cat served",
        "        2  index passed on: the index is not one integer tensor",
        "        1  index passed on: the result is empty",
        "        1  cat passed on: a tensor is of a subclass",
        "        1  cat passed on: the backend is torch",
    ]


def test_auto_serves_large_calls_only():
    small, large = torch.empty(8, 3), torch.empty(2**22, 3)
    with standin() as gpu, tk.enabled() as summary:
        torch.cat([small, small], 1)
        torch.cat([large, large], 1)
    assert (summary.served, summary.passed_on) == ({"cat": 1}, {("cat", "the call is launch-bound"): 1})
    assert len(gpu.launches) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[T([3])],
        lambda x: x[:, T([-5])],
        lambda x: x[T([0.0])],
        lambda x: torch.cat([x, x.t()]),
        lambda x: x.index_select(0, T([-1])),
        lambda x: x.gather(2, T([[0]])),
        lambda x: torch.bucketize(x, x),
    ],
)
def test_errors_are_torchs(call):
    with pytest.raises((IndexError, RuntimeError)) as expected:
        call(INPUTS[0])
    with simulate(), tk.enabled(), pytest.raises(expected.type) as actual:
        call(INPUTS[0])
    assert str(actual.value) == str(expected.value)


def test_it_nests_and_reverses(device, kernels):
    x = torch.ones(2, device=device)
    untouched = torch._C._dispatch_dump("aten::cat")
    with kernels() as launched:

        def is_on():
            before = len(launched)
            torch.cat([x, x])
            return len(launched) > before

        with tk.enabled() as outer:
            with tk.enabled() as inner:
                assert is_on()
            assert is_on()
        assert not is_on()
        assert (outer.served["cat"], inner.served["cat"]) == (2, 1)

        tk.enable()
        tk.enable()
        with pytest.raises(KeyError), tk.enabled():
            raise KeyError
        assert is_on()
        with tk.enabled():
            tk.disable()
            assert not is_on()
        tk.disable()
        assert not is_on()
    assert torch._C._dispatch_dump("aten::cat") == untouched


def test_cpu_tensors_are_left_alone_where_nothing_can_serve_them():
    with tk.enabled() as summary:
        torch.cat([torch.ones(2)])
    assert not summary.served + summary.passed_on
    assert "GPU tensors only" in str(summary)


def test_it_sits_below_transforms_and_modes(device, kernels):
    x, rows, _ = moved(INPUTS, device)

    def function(x):
        return torch.cat([x, x])[rows].square()

    def counted(x):
        with FlopCounterMode(display=False):
            return function(x)

    for transformed in (
        torch.func.vmap(function, in_dims=1),
        torch.func.grad(lambda x: function(x).sum()),
        lambda x: torch.func.jvp(function, (x,), (x,)),
        torch.inference_mode()(function),
        torch.autocast(device.type, torch.bfloat16)(function),
        counted,
    ):
        expected = transformed(x)
        with kernels(), tk.enabled():
            tk.testing.assert_same(transformed(x), expected)


def test_dynamo_does_not_trace_into_the_override(device, kernels):
    graphs, x = [], torch.ones(2, device=device)
    eager = torch.compiler.disable(lambda x: torch.cat([x, x]), recursive=False)
    compiled = torch.compile(lambda x: eager(x) + 1, backend=lambda module, inputs: graphs.append(module) or module)
    with kernels(), tk.enabled():
        assert compiled(x).tolist() == [2] * 4
    assert len(graphs) == 1


@pytest.fixture
def heard():
    names = []
    observers.append(lambda op, args: names.append(op.name))
    yield names
    observers.pop()


@pytest.mark.parametrize("ops", [torch, tk], ids=["torch", "tkernels"])
@pytest.mark.parametrize("name", CALLS)
def test_observers_hear_of_each_call_once(name, ops, heard, device, kernels):
    _, op, call = CALLS[name]
    inputs = moved(INPUTS, device)
    with observing():
        call(ops, *INPUTS)
        with torch.inference_mode(), observing():
            call(ops, *inputs)
    with kernels(), observing(), tk.enabled():
        call(ops, *inputs)
    call(torch, *inputs)
    assert heard == [op] * 3


def test_observing_serves_nothing_and_skips_the_calls_inside_a_reference(heard, device, kernels):
    x, rows, _ = moved(INPUTS, device)
    with kernels(must_launch=False) as launched, observing():
        torch.cat([x, x])
        with tk.backend("torch"):
            tk.gather_cat([x, x], [rows, rows])
    assert (heard, launched) == (["cat", "gather_cat"], [])
