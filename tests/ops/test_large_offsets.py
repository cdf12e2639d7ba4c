"""Offsets past 2^31, on the source side and on the output side.

Untouched pages cost nothing, so with no GPU only the last programs run: compiled, and in the simulator, which also
fails on any int32 overflow.
"""

import contextlib

import pytest
import torch
from helpers.drawing import check_with_replays

import tkernels as tk
from tkernels.bridge.registry import built_in_ops, reload_tables
from tkernels.core import keys
from tkernels.core.private.optional_triton import tl
from tkernels.language import addressing
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.searches import search_kernel
from tkernels.testing import assert_same, execute, simulate, standin
from tkernels.testing.blanks import blank_copy_of
from tkernels.testing.check.oracle import Oracle

PAST = 2**31 + 4096


@pytest.fixture(params=[None] if torch.cuda.is_available() else [simulate, execute])
def last_programs(request, device, kernels):
    @contextlib.contextmanager
    def sampled():
        with request.param(programs=lambda launch: range(max(launch.grid[0] - 3, 0), launch.grid[0])) as run:
            yield
        assert run.launches

    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    yield kernels if device.type == "cuda" else sampled
    torch.cuda.empty_cache()


def far_apart(rows, device):
    """`rows` as a view whose last row starts past element 2^31."""
    rows = torch.as_tensor(rows)
    step = PAST // (len(rows) - 1) + 1
    storage = torch.empty(step * (len(rows) - 1) + rows[0].numel(), dtype=rows.dtype, device=device)
    return storage.as_strided(rows.shape, (step, *rows[0].stride())).copy_(rows)


def int8(values):
    return torch.tensor(values, dtype=torch.int8)


@pytest.mark.parametrize("width", [1023, 1024])
def test_gathers_from_past_2_31(width, device, last_programs):
    table = torch.empty(PAST // width + 1, width, dtype=torch.int8, device=device)
    last = table[-1].copy_(torch.arange(width) % 100)
    index = torch.tensor([len(table) - 1], dtype=torch.int32, device=device)
    with last_programs():
        assert_same(tk.index_select(table, 0, index)[0], last)
        assert_same(tk.gather(table, 0, index[:, None].expand(1, width))[0], last)
        assert_same(tk.gather_nd(table, -torch.ones_like(index)[None])[0], last)
        assert_same(tk.gather_cat([table], [index])[0], last)


def test_a_gather_whose_index_reaches_past_2_31(device, last_programs):
    index = far_apart(torch.tensor([2, 0, 1], dtype=torch.int32), device)
    table = int8([[10], [11], [12]]).to(device)
    with last_programs():
        assert tk.index_select(table, 0, index).tolist() == [[12], [10], [11]]
        assert tk.gather_cat([table], [index]).tolist() == [[12], [10], [11]]


@pytest.mark.parametrize("width", [1023, 1024])
def test_gathers_to_past_2_31(width, device, last_programs):
    table = (torch.arange(2 * width, device=device) % 100).to(torch.int8).view(2, width)
    index = torch.ones(PAST // width + 1, dtype=torch.int32, device=device)
    with last_programs():
        assert_same(tk.index_select(table, 0, index)[-1], table[1])
        assert_same(tk.gather_cat([table], [index])[-1, -8:], table[1, -8:])


def test_cat_from_past_2_31(device, last_programs):
    rows = int8([[1, 2], [3, 4], [5, 6]])
    with last_programs():
        assert_same(tk.cat([far_apart(rows, device), rows.to(device)], 1), torch.cat([rows, rows], 1))
        assert_same(tk.cat([rows.to(device), far_apart(rows, device)], 0), torch.cat([rows, rows], 0))


@pytest.mark.parametrize("dim", [0, 1])
def test_cat_to_past_2_31(dim, device, last_programs):
    piece = int8([7, 8, 9]).to(device).expand(PAST // 6 + 1, 3)
    with last_programs():
        assert tk.cat([piece, piece], dim)[-1, -3:].tolist() == [7, 8, 9]


def test_searches_from_past_2_31(device, last_programs):
    values, edges = far_apart(int8([[1], [5], [9]]), device), far_apart(int8([2, 4, 6]), device)
    with last_programs():
        assert tk.bucketize(values, edges).tolist() == [[0], [2], [3]]
        assert tk.bucketize_columns(values, [edges]).tolist() == [[0], [2], [3]]
        assert tk.searchsorted(values, int8([[5]] * 3).to(device)).tolist() == [[1], [0], [0]]


def test_a_position_past_2_31(device, last_programs):
    zeros = torch.zeros(1, dtype=torch.int8, device=device).expand(PAST)
    with last_programs():
        assert tk.bucketize(int8([0, 1]).to(device), zeros).tolist() == [0, PAST]


def test_searches_to_past_2_31(device, last_programs):
    values, edges = int8([3, 5]).to(device).expand(PAST // 2, 2), int8([2, 4, 6]).to(device)
    with last_programs():
        assert tk.bucketize(values, edges, out_int32=True)[-1].tolist() == [1, 2]
        assert tk.bucketize_columns(values, [edges, edges[2:]], out_int32=True)[-1].tolist() == [1, 0]


def test_reindex_from_past_2_31(device, last_programs):
    def int32(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    with last_programs():
        src, _, nodes = tk.reindex(int32([5]), far_apart(int32([7, 5, 9]), device), int32([3]))
    assert (src.tolist(), nodes.tolist()) == ([1, 0, 2], [5, 7, 9])


@pytest.fixture
def always_64_bits(monkeypatch):
    def forget():
        reload_tables()
        gather_kernel._geometry.cache_clear()
        search_kernel._geometry.cache_clear()

    monkeypatch.setattr(addressing, "_INT32_REACH", 0)
    forget()
    yield
    forget()


@pytest.mark.parametrize("op", built_in_ops(), ids=lambda op: op.name)
def test_the_64_bit_variants_are_right_throughout_and_compile(op, always_64_bits, device, kernels):
    args = op.inputs(keys.shrink(op.examples[0], 2**12), device, 0)
    if op.mutated:
        with kernels():
            Oracle(op, args).check_call(op.apply)
    else:
        check_with_replays(kernels, lambda args: op.apply(*args), args, op.reference(*args))
    with standin() as gpu, tk.backend("triton"):
        op.apply(*blank_copy_of(args))
    widths = {launch.arguments.get(name) for launch in gpu.launches for name in ("POSITION", "OFFSET")}
    assert widths - {None} == (set() if op.name == "sample_typed" else {tl.int64})  # It has no narrow variant.
