"""Unwritten memory shows in a result, even through instructions that drop other NaNs."""

import pytest
import torch
import triton
import triton.language as tl

from tkernels.core.measuring.agreement import poison
from tkernels.testing import execute

SIZE, WRITTEN = 128, 100
# For each use of `x`, what it gives if only the numbers 1 to WRITTEN count.
RESULTS = {"max": 100, "min": 1, "absmax": 201, "narrowed": 100, "clamp": 1, "where": 100, "argmax": 99}


@triton.jit
def reduce(out_ptr, x_ptr, count, USE: tl.constexpr):
    at = tl.arange(0, 128)
    x = tl.where(at < count, tl.load(x_ptr + at), 1.0)
    if USE == "max":
        result = tl.max(x)
    elif USE == "min":
        result = tl.min(x)
    elif USE == "absmax":
        result = tl.max(tl.abs(-2 * x.to(tl.float32) - 1))
    elif USE == "narrowed":
        result = tl.max(x.to(tl.float16).to(tl.float64))
    elif USE == "clamp":
        result = tl.max(tl.clamp(x.to(tl.float32), 0.0, 1.0))
    elif USE == "where":
        result = tl.max(tl.where(x > 0, x, 0))
    else:
        result = tl.argmax(x, 0)
    tl.store(out_ptr, result)


def reduced(x, count, use):
    x[:WRITTEN] = torch.arange(1, WRITTEN + 1)
    reduce[(1,)](out := torch.zeros(1), x, count, use)
    return out.item()


CASES = [(use, torch.float32) for use in RESULTS]
CASES += [(use, dtype) for use in ("min", "absmax") for dtype in (torch.float16, torch.bfloat16)]


@pytest.mark.parametrize(("use", "dtype"), CASES, ids=str)
def test_unwritten_memory_shows_unless_it_is_discarded(use, dtype):
    with execute():
        for x in (torch.empty(SIZE, dtype=dtype), poison(torch.zeros(SIZE, dtype=dtype))):
            assert reduced(x, WRITTEN, use) == RESULTS[use]
            result = reduced(x, SIZE, use)
            assert result >= WRITTEN if use == "argmax" else result != result


@pytest.mark.parametrize(("use", "dtype"), [case for case in CASES if case[0] != "argmax"], ids=str)
def test_other_nans_are_still_dropped(use, dtype):
    with execute():
        assert reduced(torch.full((SIZE,), torch.nan, dtype=dtype), SIZE, use) == RESULTS[use]


@triton.jit
def atomic_extremes(least_ptr, most_ptr, x):
    tl.atomic_min(least_ptr, x)
    tl.atomic_max(most_ptr, x)


@pytest.mark.parametrize("x", [3.0, -3.0])
def test_an_atomic_extreme_needs_a_start_value(x):
    with execute():
        atomic_extremes[(2,)](least := torch.empty(1), most := torch.empty(1), x)
        assert torch.cat([least, most]).isnan().all()
        atomic_extremes[(2,)](least.fill_(9), most.fill_(-9), x)
        assert least.item() == most.item() == x
