"""The compiled search gives torch's bits, and leaves to torch what it does not serve."""

import itertools
from functools import partial

import pytest
import torch
from helpers.drawing import REAL_DTYPES, Awkward
from torch.fx.experimental.proxy_tensor import make_fx

import tkernels as tk
from tkernels.ops.searches import on_cpu
from tkernels.testing import assert_same

MANY = on_cpu.FEWEST_VALUES + 37
FLAGS = list(itertools.product([False, True], repeat=2))


def drawn(awkward, values_shape, keys_shape, values_dtype, keys_dtype):
    """Sorted keys with repeats, infinities and a NaN at the end, and values of which many equal a key."""
    keys = awkward.values(keys_shape, keys_dtype).contiguous().sort().values
    keys = keys[..., awkward.draw.indices(keys_shape[-1:], keys_shape[-1]).sort().values]
    values = awkward.values(values_shape, values_dtype, may_expand=False).contiguous()
    ties = values.view(-1)[::3]
    ties.copy_(keys.reshape(-1)[awkward.draw.indices(ties.shape, keys.numel())])
    return awkward.laid_out(values), awkward.laid_out(keys)


def assert_torchs(found, sequence, input, out_int32=False, right=False):
    expected = torch.searchsorted(sequence.contiguous(), input.contiguous(), out_int32=out_int32, right=right)
    assert_same(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize(("seed", "dtypes"), list(enumerate(itertools.product(REAL_DTYPES, repeat=2))), ids=str)
def test_every_pair_of_dtypes(seed, dtypes):
    awkward = Awkward(seed, "cpu")
    input, boundaries = drawn(awkward, (MANY // 6 + 1, 2, 3), (awkward.choice([1, 2, 7, 16, 17, 300]),), *dtypes)
    flags = awkward.choice(FLAGS)
    assert_torchs(on_cpu.bucketize(input, boundaries, *flags), boundaries, input, *flags)


@pytest.mark.parametrize("right", [False, True])
def test_unsorted_keys_and_nan_anywhere_get_torchs_answer(right):
    awkward = Awkward(0, "cpu")
    input = awkward.values((MANY,), torch.float32, may_expand=False)
    for length in range(1, 35):
        keys = awkward.draw.values((length,), torch.float32)
        ending_in_nan = keys.sort().values.index_fill(0, torch.arange(awkward.randrange(length), length), torch.nan)
        for boundaries in (keys, ending_in_nan, ending_in_nan.flip(0)):
            assert_torchs(on_cpu.bucketize(input, boundaries, False, right), boundaries, input, False, right)


@pytest.mark.parametrize(("rows", "queries"), [((1,), MANY), ((3, 2), 3001), ((130,), 127), ((MANY,), 1)])
@pytest.mark.parametrize("flags", FLAGS)
def test_a_sequence_for_each_row(rows, queries, flags):
    awkward = Awkward(queries + FLAGS.index(flags), "cpu")
    input, sequence = drawn(awkward, (*rows, queries), (*rows, awkward.choice([1, 4, 9])), torch.float32, torch.float32)
    assert_torchs(on_cpu.searchsorted(sequence, input, *flags), sequence, input, *flags)


@pytest.mark.parametrize("lengths", [(5,), (0, 3, 0), (64, 1, 0, 31, 32), (2,) * 131])
@pytest.mark.parametrize("flags", FLAGS)
def test_boundaries_for_each_column(lengths, flags):
    awkward, dtypes = Awkward(len(lengths) + FLAGS.index(flags), "cpu"), (torch.float32, torch.int64, torch.float16)
    input = awkward.values((MANY // len(lengths) + 1, len(lengths)), torch.float32)
    boundaries = [awkward.draw.ascending((length,), dtypes[at % 3]) for at, length in enumerate(lengths)]
    found = on_cpu.bucketize_columns(input, boundaries, *flags)
    assert found.is_contiguous()
    for column, edges in enumerate(boundaries):
        assert_torchs(found[:, column].clone(), edges, input[:, column], *flags)


def test_lazy_negatives_and_tensors_that_require_grad():
    input, boundaries = torch.linspace(-1, 1, MANY), torch.linspace(1, -0.5, 9)
    found = on_cpu.bucketize(input.requires_grad_()._neg_view(), boundaries.requires_grad_()._neg_view(), False, False)
    assert_torchs(found, -boundaries, -input)


ZEROS, KEYS = torch.zeros(MANY, 2), torch.arange(4.0)
LEFT_TO_TORCH = {
    "no keys": (on_cpu.bucketize, ZEROS, KEYS[:0]),
    "bool": (on_cpu.bucketize, ZEROS.bool(), KEYS.bool()),
    "complex": (on_cpu.bucketize, ZEROS, KEYS.cfloat()),
    "no memory": (on_cpu.bucketize, torch._efficientzerotensor(MANY), KEYS),
    "many keys to widen": (on_cpu.bucketize, ZEROS.half(), torch.zeros(3 * MANY).half()),
    "too many keys": (on_cpu.bucketize, ZEROS, torch.zeros(1).expand(2**31)),
    "two common dtypes": (on_cpu.bucketize_columns, ZEROS, [KEYS, KEYS.double()]),
    "NaN in a column's boundaries": (on_cpu.bucketize_columns, ZEROS, [torch.tensor([1, torch.nan]), KEYS]),
}


@pytest.mark.parametrize("case", LEFT_TO_TORCH)
def test_what_is_left_to_torch(case):
    search, *args = LEFT_TO_TORCH[case]
    assert search(*args, False, False) is None


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (tk.bucketize, torch.float32),
        (lambda input, edges: tk.searchsorted(edges, input=input, side="left"), torch.float32),
        (lambda input, edges: tk.bucketize_columns(input[:, None], [edges])[:, 0], torch.float32),
        (tk.paddle.bucketize, torch.int64),
        (tk.popart.bucketize, torch.float16),
        (tk.popart.bucketize, torch.uint32),
    ],
)
@pytest.mark.parametrize(("backend", "fewer", "loops"), [("auto", 0, 1), ("auto", 1, 0), ("torch", 0, 0)])
def test_the_public_functions_reach_the_loop_unless_the_call_is_small(
    function, dtype, backend, fewer, loops, monkeypatch
):
    reached, loop_for = [], on_cpu._loop_for
    monkeypatch.setattr(on_cpu, "_loop_for", lambda dtype: reached.append(dtype) or loop_for(dtype))
    unit = 2**23 if dtype is torch.uint32 else 1
    input, edges = torch.arange(on_cpu.FEWEST_VALUES - fewer) % 512 * unit, torch.arange(0, 512, 9) * unit
    with tk.backend(backend):
        assert_torchs(function(input.to(dtype), edges.to(dtype)).long(), edges, input)
    assert len(reached) == loops


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("bucketize", (ZEROS, ZEROS)),
        ("bucketize", (ZEROS, None)),
        ("bucketize", (ZEROS.to(torch.uint32), KEYS.to(torch.uint32))),
        ("searchsorted", (KEYS[0], ZEROS)),
        ("searchsorted", (ZEROS[1:], ZEROS)),
        ("searchsorted", (ZEROS[:, None], ZEROS)),
    ],
)
def test_a_large_wrong_call_raises_torchs_error(name, args):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        getattr(torch, name)(*args)
    with pytest.raises(expected.type) as raised:
        getattr(tk, name)(*args)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("rows", [4, MANY])
def test_columns_put_nan_boundaries_above_every_number_at_any_size(rows):
    input = torch.tensor([0, 2, torch.inf, torch.nan]).repeat(rows // 4)[:, None]
    found = tk.bucketize_columns(input, [torch.tensor([1, torch.nan, torch.nan])])
    assert found[:, 0].tolist() == [0, 1, 1, 3] * (rows // 4)


@pytest.mark.filterwarnings("ignore:.*jit.trace.*deprecated")
def test_a_large_call_under_tracers_and_transforms():
    input, expected = torch.linspace(-1, 5, 2 * MANY).view(2, MANY), partial(torch.bucketize, boundaries=KEYS)
    ours = partial(tk.bucketize, boundaries=KEYS)
    assert_same(torch.vmap(ours)(input), expected(input))
    assert_same(make_fx(lambda x: ours(x))(input)(-input), expected(-input))
    assert_same(torch.jit.trace(lambda x: ours(x), input)(-input), expected(-input))
