"""No two different calls of a device function may share a body.

Triton names a body by its function and its flattened argument types; core/triton_mend.py adds what that omits.
"""

import collections
import subprocess
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl

import tkernels as tk
from tkernels.core.private.triton_mend import mended
from tkernels.testing import assert_same, execute


def test_cat_of_a_dense_and_a_transposed_input(device, kernels):
    a, b = torch.rand(2, 8, 64, 128, device=device), torch.rand(2, 64, 8, 128, device=device).transpose(1, 2)
    with kernels():
        assert_same(tk.cat([a, b], 2), torch.cat([a, b], 2))


@pytest.mark.parametrize("steps", [(1, 2), (2, 1)])
def test_reindex_with_buffers_and_counts_of_different_strides(steps, device, kernels):
    def tensor(values, step=1):
        return torch.tensor(values, device=device).repeat_interleave(step)[::step]

    neighbors = [tensor([8, 9, 0, 4, 7, 6, 7]), tensor([0, 2, 3, 5, 1])]
    args = tensor([0, 1, 2]), neighbors, [tensor([2, 3, 2], steps[0]), tensor([1, 3, 1], steps[1])]
    buffers = {name: tensor([-1] * 10).int() for name in ("value_buffer", "index_buffer")}
    with tk.backend("torch"):
        expected = tk.reindex(*args)
    with kernels():
        assert_same(tk.reindex(*args, **buffers), expected)


@triton.jit
def call_twice(out_ptr, first, second, FIRST: tl.constexpr, SECOND: tl.constexpr):
    tl.store(out_ptr, FIRST(first))
    tl.store(out_ptr + 1, SECOND(second))


def results(first_function, first, second_function, second):
    out = torch.empty(2, dtype=torch.int32)
    with execute(), mended:
        call_twice[(1,)](out, first, second, first_function, second_function)
    return out.tolist()


@triton.jit
def head_of_tail(groups):
    return groups[1][0]


def test_tuples_that_nest_differently():
    assert results(head_of_tail, ((2, 3), (4,)), head_of_tail, ((2,), (3, 4))) == [4, 3]


@triton.jit
def start_of(span):
    return span.start


def test_named_tuples_whose_fields_come_in_another_order():
    forward, backward = (collections.namedtuple("Span", fields) for fields in ("start stop", "stop start"))
    assert results(start_of, forward(2, 3), start_of, backward(2, 3)) == [2, 3]


@triton.jit
def start_of_first(spans):
    return spans[0].start


def test_named_tuples_inside_a_tuple():
    forward, backward = (collections.namedtuple("Span", fields) for fields in ("start stop", "stop start"))
    assert results(start_of_first, (forward(2, 3),), start_of_first, (backward(2, 3),)) == [2, 3]


@tl.core._aggregate
class Nest:
    groups: tl.tuple

    @triton.constexpr_function
    def __init__(self, groups):
        self.groups = groups


@triton.jit
def head_of_nest(nest):
    return nest.groups[1][0]


@triton.jit
def through_aggregate(groups):
    return head_of_nest(Nest(groups))


def test_tuples_inside_an_aggregate():
    assert results(through_aggregate, ((2, 3), (4,)), through_aggregate, ((2,), (3, 4))) == [4, 3]


def adding(amount):
    amount = tl.constexpr(amount)

    @triton.jit
    def add(value):
        return value + amount

    return add


def twice(function):
    @triton.jit
    def repeat(value):
        return function(function(value))

    return repeat


def converting(dtype):
    @triton.jit
    def convert(value):
        return value.to(dtype).to(tl.int32)

    return convert


def combining(weight):
    @triton.jit
    def combine(a, b):
        return a + b + weight

    return combine


ADD_TEN, ADD_TWENTY = combining(tl.constexpr(10)), combining(tl.constexpr(20))


@triton.jit
def reduce_twice(out_ptr):
    tl.store(out_ptr, tl.reduce(tl.arange(0, 2), 0, ADD_TEN))
    tl.store(out_ptr + 1, tl.reduce(tl.arange(0, 2), 0, ADD_TWENTY))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (adding(10), adding(20), [310, 320]),
        (twice(adding(10)), twice(adding(20)), [320, 340]),
        (converting(tl.int8), converting(tl.int16), [44, 300]),
    ],
    ids=["a constant", "a function", "a dtype"],
)
def test_two_functions_that_one_factory_made_from(first, second, expected):
    assert results(first, 300, second, 300) == expected


def test_two_combiners_that_one_factory_made():
    out = torch.empty(2, dtype=torch.int32)
    with execute(), mended:
        reduce_twice[(1,)](out)
    assert out.tolist() == [11, 21]


def test_an_ops_bare_launch_is_mended_and_shares_no_cache_with_other_launches(own_ops, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def launch(out):
        call_twice[(1,)](out, 3, 3, ADD_ONE, ADD_TWO)
        return out.tolist()

    @tk.op(reference=lambda x: x.new_tensor([4, 5]), space=[{}])
    def two_sums(config, out, x):
        launch(out)

    out, bare = torch.empty(2, dtype=torch.int32), []
    with execute():
        bare.append(launch(out))
        assert two_sums(out).tolist() == [4, 5]
        bare.append(launch(out))
    assert bare[0] == bare[1]
    assert len(list(tmp_path.glob("*/call_twice.ptx"))) == 2


ADD_ONE, ADD_TWO = adding(1), adding(2)


def test_the_mend_reaches_no_other_thread():
    keys = []

    def note_key():
        keys.append(triton.compiler.ASTSource(reduce_twice, {"out_ptr": "*i32"}).hash())

    note_key()
    with mended:
        other = threading.Thread(target=note_key)
        other.start()
        other.join()
        note_key()
    assert keys[0] == keys[1] != keys[2]


def test_neither_importing_nor_calling_leaves_a_change_in_triton():
    program = """
import sys, torch, triton, triton.compiler.code_generator
def members():
    modules = [module for name, module in sys.modules.items() if name.startswith("triton")]
    owners = [*modules, *[each for module in modules for each in vars(module).values() if isinstance(each, type)]]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}
before = members()
import tkernels as tk
assert "tkernels.testing" not in sys.modules
with tk.testing.execute():
    tk.cat([torch.ones(3), torch.ones(4)])
after = members()
assert not [key[1] for key, value in before.items() if after[key] is not value]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
