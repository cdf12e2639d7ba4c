"""The functions that torch has too: the same results, keywords and errors."""

import math

import numpy as np
import pytest
import torch
from helpers.against_torch import assert_indistinguishable, assert_matches, assert_refused_alike, moved, torchs
from torch import tensor as T

import tkernels as tk
from tkernels import ops
from tkernels.bridge.registry import registry
from tkernels.testing import simulate, standin

nan, inf = math.nan, math.inf
X = torch.arange(12.0).view(3, 4)
ROWS = T([2, 0, 2])
PICKS = T([[2, 0, 1, 1]])
EDGES = T([1.0, 4.0, 9.0])
COMPLEX = torch.complex(X, X + 1)


def channels_last(*shape):
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.arange(float(math.prod(shape))).view(shape).contiguous(memory_format=form)


def case(label, name, *args, **kwargs):
    return pytest.param(name, args, kwargs, id=f"{name}-{label}")


SERVED = [
    case("nan", "bucketize", T([nan, inf, -inf, 2.0]), T([1.0, 2.0, 4.0])),
    case("nan right", "bucketize", T([nan, inf, -inf, 2.0]), T([1.0, 2.0, 4.0]), right=True),
    case("inf past the end", "searchsorted", T([2.0, 5.0]), T([inf, nan])),
    case("sliced boundaries", "searchsorted", T([0, 2, 3, 6])[1:], torch.arange(6), right=True),
    case("promotion", "bucketize", T([0, 200], dtype=torch.uint8), T([-5, 3, 100], dtype=torch.int8)),
    case("no boundaries", "bucketize", T([1.0, nan]), T([])),
    case("stride-0 index", "gather", X.view(2, 3, 2), 1, T([2, 0]).view(2, 1, 1).expand(2, 1, 2)),
    case("column as index", "index_select", X, 0, T([[0, 2], [0, 1], [0, 0]], dtype=torch.int32)[:, 1]),
    case("column as index", "embedding", T([[0, 2], [0, 1]], dtype=torch.int32)[:, 1], X),
    case("channels-last", "cat", [channels_last(2, 3, 2, 2), channels_last(2, 2, 2, 2)], 1),
    case("channels-last 3-D", "cat", [channels_last(2, 3, 2, 2, 2)] * 2, 0),
    case("mixed layouts", "cat", [channels_last(2, 3, 2, 2), torch.ones(2, 2, 2, 2)], 1),
    *[case(f"channels-last {dim}", "stack", [channels_last(2, 3, 2, 2)] * 2, dim) for dim in range(5)],
    case("channels-last", "index_select", channels_last(3, 3, 2, 2), 0, ROWS),
    case("legacy empty", "cat", [torch.empty(0), torch.ones(1, 2, dtype=torch.bfloat16)], -2),
    case("many", "cat", [X] * 70, 1),
    case("tuple", "concat", (X, X.int())),
    case("0-D", "stack", [T(1), T(2.5)]),
    case("0-D index", "index_select", X, 1, T(2)),
    case("0-D input", "index_select", T(3.0), 0, T([0])),
    case("0-D both", "index_select", T(3.0), -1, T(0)),
    case("0-D index", "gather", EDGES, 0, T(2)),
    case("0-D input", "gather", T(3.0), 0, T([0, 0])),
    case("0-D both", "gather", T(3.0), -1, T(0)),
    case("0-D", "take_along_dim", T(3.0), T(0)),
    case("0-D", "embedding", T(1), X),
    case("0-D", "bucketize", T(4.0, dtype=torch.float64), EDGES.half()),
    case("broadcast", "take_along_dim", X[:1], T([[3], [0]]), 1),
    case("negative", "take_along_dim", X, T([[-1]]), 1),
    case("conjugate", "cat", [COMPLEX.conj(), COMPLEX]),
    case("conjugate", "index_select", COMPLEX.conj(), 0, ROWS),
    case("conjugate", "gather", COMPLEX.conj(), 0, PICKS),
    case("negative bit", "cat", [COMPLEX.conj().imag, X]),
    case("negative bit", "embedding", ROWS, COMPLEX.conj().imag),
    case("negative bit", "index_select", X, 0, (-ROWS)._neg_view()),
    case("negative bit", "bucketize", (-X)._neg_view(), (-EDGES)._neg_view()),
    case("axis", "concatenate", [X, X], axis=1),
    case("axis", "stack", tensors=[X, X], axis=-1),
    case("axis", "gather", X, axis=0, index=PICKS),
    case("axis", "take_along_dim", a=X, indices=PICKS, axis=0),
    case("keywords", "gather", input=X, dim=0, index=PICKS, sparse_grad=False, out=None),
    case("keywords", "embedding", weight=X, input=ROWS, padding_idx=np.int64(-1)),
    case("numpy's name", "bucketize", x=X, boundaries=EDGES),
    case("numpy dim", "cat", [X, X], np.int32(1)),
    case("numpy dim", "index_select", X, np.int64(1), ROWS),
    case("tensor dim", "gather", X, T(0), PICKS),
    case("tensor dim", "stack", [X, X], T(-1, dtype=torch.int32)),
    case("float", "bucketize", 4.0, EDGES, right=True, out_int32=True),
    case("float among ints", "bucketize", 4.5, EDGES.long()),
    case("float that rounds", "bucketize", 4.0001, EDGES.half()),
    case("int that wraps", "bucketize", 260, EDGES.to(torch.int8)),
    case("bool", "bucketize", True, EDGES, right=True),
    case("numpy float", "bucketize", np.float32(4.5), EDGES),
    case("numpy int", "searchsorted", EDGES, np.int16(5)),
    case("self", "bucketize", self=5, boundaries=EDGES),
    case("self", "searchsorted", EDGES, self=4, side="right"),
    case("side", "searchsorted", EDGES, X, side="right", right=True),
    case("sorter", "searchsorted", T([[9.0, 1, 4], [3, 2, 1]]), X[:2], sorter=T([[1, 2, 0], [2, 1, 0]])),
    case("sorter and number", "searchsorted", T([9.0, 1, 4]), 4, sorter=T([1, 2, 0]), side="left"),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), SERVED)
def test_the_kernels_give_torchs_result(name, args, kwargs, device, kernels):
    args, kwargs = moved((args, kwargs), device)
    with kernels():
        assert_matches(name, *args, **kwargs)
    assert_matches(name, *args, **kwargs)


EMPTY = [
    case("all", "cat", [torch.empty(0), torch.empty(0, dtype=torch.float64)], 3),
    case("rows", "stack", [X[:0], X[:0]], 1),
    case("index", "index_select", X, 1, ROWS[:0]),
    case("index of floats", "gather", X, 0, torch.empty(0)),
    case("index", "take_along_dim", X, PICKS[:0], 0),
    case("index", "embedding", ROWS[:0], X),
    case("matrix", "embedding", PICKS[:0], X),
    case("with a gradient", "cat", [torch.empty(0, requires_grad=True)], 1),
    case("complex", "bucketize", COMPLEX[:0], EDGES),
    case("width", "embedding", ROWS, X[:, :0]),
    case("values", "bucketize", X[:0], EDGES),
    case("values", "searchsorted", EDGES, X[:0], sorter=T([0, 1, 2])),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), EMPTY)
def test_an_empty_result_launches_nothing(name, args, kwargs, device, kernels):
    args, kwargs = moved((args, kwargs), device)
    with kernels(must_launch=False) as launched:
        assert_matches(name, *args, **kwargs)
    assert not launched


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype", ["bool", "int16", "uint32", "float8_e4m3fn", "float8_e5m2", "bfloat16", "complex32", "complex128"]
)
def test_every_dtype_is_moved_bit_for_bit(dtype, device, kernels):
    dtype = getattr(torch, dtype)
    bits = torch.randint(2 if dtype is torch.bool else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8).to(device)
    x, rows = bits.view(dtype), ROWS.to(device)
    with kernels():
        results = [tk.cat([x, x]), tk.index_select(x, 0, rows), tk.gather(x, 0, rows[:, None].expand(3, 4))]
    assert {result.dtype for result in results} == {dtype}
    assert [result.view(torch.uint8).tolist() for result in results] == [bits.tolist() * 2, *[bits[rows].tolist()] * 2]


REFUSED = [
    case("nothing", "cat", []),
    case("nothing", "stack", ()),
    case("a tensor", "cat", X),
    case("a tensor", "stack", X),
    case("a range", "cat", range(3)),
    case("a number", "cat", [X, 1]),
    case("nested lists", "cat", [[X]]),
    case("0-D", "cat", [T(1)]),
    case("sizes", "cat", [X, X.t()]),
    case("sizes", "stack", [X, X[:2]]),
    case("legacy empty", "stack", [X, torch.empty(0)]),
    case("dim", "stack", [X], 3),
    case("dim None", "cat", [X], None),
    case("dim bool", "cat", [X], True),
    case("dim float", "index_select", X, 0.0, ROWS),
    case("dim float tensor", "gather", X, T(0.0), PICKS),
    case("dim vector", "gather", X, T([0, 0]), PICKS),
    case("dim twice", "cat", [X], 0, axis=0),
    case("dim and axis", "cat", [X], dim=0, axis=0),
    case("unknown keyword", "cat", [X], along=0),
    case("no index", "index_select", X, 0),
    case("list as index", "index_select", X, 0, [0]),
    case("matrix as index", "index_select", X, 0, PICKS),
    case("float index", "index_select", X, 0, ROWS.float()),
    case("negative", "index_select", X, 0, T([-1])),
    case("negative", "gather", X, 0, T([[-1]])),
    case("negative", "embedding", T([-1]), X),
    case("negative", "take_along_dim", X, T([-1])),
    case("too large", "index_select", X, 0, T([3])),
    case("too large", "index_select", X, 1, T([4])),
    case("too large", "index_select", X[0], 0, T([4])),
    case("too large", "gather", X, 0, T([[3]])),
    case("too large", "embedding", T([3]), X),
    case("no rows", "index_select", X[:0], 0, T([0])),
    case("no columns", "take_along_dim", X[:, :0], T([[0]]), 1),
    case("0-D dim", "gather", T(1.0), 1, T(0)),
    case("0-D and a matrix", "gather", X, 0, T(0)),
    case("int32", "take_along_dim", X, PICKS.int(), 0),
    case("flag", "gather", X, 0, PICKS, sparse_grad=1),
    case("flag", "bucketize", X, EDGES, right=1),
    case("flag", "searchsorted", EDGES, X, out_int32=None),
    case("flag", "embedding", ROWS, X, sparse=0),
    case("flag by position", "bucketize", X, EDGES, True),
    case("padding", "embedding", ROWS, X, padding_idx=3),
    case("alias", "embedding", x=ROWS, weight=X),
    case("number as input", "bucketize", input=3, boundaries=EDGES),
    case("number with out", "bucketize", 3, EDGES, out=T(0)),
    case("complex gradient", "embedding", ROWS, COMPLEX.clone().requires_grad_()),
    case("tensor as self", "bucketize", self=X, boundaries=EDGES),
    case("list", "bucketize", [1.0], EDGES),
    case("complex", "bucketize", COMPLEX, EDGES),
    case("complex number", "bucketize", 1j, EDGES),
    case("bools", "bucketize", X.bool(), EDGES.bool()),
    case("huge int", "bucketize", 2**70, EDGES),
    case("number in a batch", "searchsorted", X, 1.0),
    case("side", "searchsorted", EDGES, X, side="middle"),
    case("side against right", "searchsorted", EDGES, X, side="left", right=True),
    case("sorter dtype", "searchsorted", EDGES, X, sorter=ROWS.int()),
    case("sorter shape", "searchsorted", EDGES, X, sorter=ROWS[:2]),
    case("sorter range", "searchsorted", EDGES, X, sorter=ROWS + 1),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), REFUSED)
def test_a_wrong_call_raises_torchs_exception(name, args, kwargs):
    with simulate():
        assert_refused_alike(name, *args, **kwargs)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_max_norm_rescales_the_rows_once(backend, device, kernels):
    ours, theirs = (torch.arange(1.0, 65.0, device=device).view(16, 4).sqrt() for _ in range(2))
    rows = torch.arange(15, device=device)
    with kernels(must_launch=backend == "triton"), tk.backend(backend):
        result = tk.embedding(rows, ours, max_norm=0.3, norm_type=1.5)
    assert_indistinguishable(result, torchs("embedding")(rows, theirs, max_norm=0.3, norm_type=1.5))
    assert torch.equal(ours, theirs)


class Tagged(torch.Tensor):
    pass


def foreign_tensors():
    yield X.to_sparse()
    yield torch.quantize_per_tensor(X, 0.5, 0, torch.quint8)
    yield torch.nested.nested_tensor([X, X[:2]])
    yield torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged)
    yield X.as_subclass(Tagged)
    yield X.to("meta")
    if hasattr(X, "refine_names"):
        yield X.refine_names("row", "column")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_auto_leaves_other_kinds_of_tensor_to_torch_and_triton_says_why():
    for tensor in foreign_tensors():
        dim = -1 if tensor.is_nested else 0
        with standin() as gpu:
            assert repr(tk.cat([tensor, tensor], dim)) == repr(torch.cat([tensor, tensor], dim))
            with tk.backend("triton"), pytest.raises(RuntimeError, match=r"cannot serve cat: (a|the) tensor"):
                tk.cat([tensor, tensor], dim)
        assert not gpu.launches


@pytest.mark.parametrize("name", ["cat", "stack", "index_select", "gather", "embedding", "bucketize", "searchsorted"])
def test_auto_gives_torch_a_small_call_without_routing_it_and_a_large_one_to_the_router(name, monkeypatch):
    def arguments(length):
        x, rows = torch.zeros(length, 2), torch.zeros(length, dtype=torch.int64)
        indexed = {"index_select": (x, 0, rows), "gather": (x, 0, rows[:, None]), "embedding": (rows, x)}
        return {**indexed, "bucketize": (x, EDGES), "searchsorted": (EDGES, x)}.get(name, ([x, x], 1))

    routed = []

    def noting(op, kernels):
        return lambda *args: routed.append(op) or kernels(*args)

    for op in registry.values():
        monkeypatch.setattr(op.routes, "kernels", noting(op, op.routes.kernels))
    with standin():
        for length, calls in ((8, 0), (2**17, 1)):
            assert_indistinguishable(getattr(tk, name)(*arguments(length)), torchs(name)(*arguments(length)))
            assert len(routed) == calls


def test_a_function_mode_sees_torchs_function_but_a_default_device_is_no_obstacle(device, kernels):
    seen, x = [], X.to(device)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with kernels(must_launch=False) as launched, Watching():
        tk.cat([x, x])
    assert (seen, launched) == ([torch.cat], [])
    with kernels(), torch.device("meta"):
        assert_matches("cat", [x, x])


@pytest.mark.parametrize("error", [RuntimeError("launch failed"), TypeError("bad argument"), ValueError("no compile")])
def test_a_kernel_fault_is_not_hidden_by_the_fallback(error, monkeypatch):
    def broken(*args):
        raise error

    monkeypatch.setattr(ops.gather, "launcher", broken)
    monkeypatch.setattr(ops.gather, "prefer_torch", None)
    picks = PICKS.repeat(2**16, 1)
    with standin():
        with pytest.raises(type(error), match="TKERNELS_BACKEND=torch"):
            tk.gather(X, 0, picks)
        with tk.enabled(), pytest.raises(type(error), match=error.args[0]):
            torch.gather(X, 0, picks)
