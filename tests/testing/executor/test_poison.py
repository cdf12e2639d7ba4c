"""A result that depends on unwritten memory is poisoned, whatever lies between the two. No other result is."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.core.measuring.agreement import poison, same_bits
from tkernels.testing import SimulationError, execute

SIZE, WRITTEN = 128, 100
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
OTHERS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int16, torch.int32, torch.int64)
# For each use of `x`, what it gives if all of `x` is 1.
RESULTS = {
    "max": 1,
    "min": 1,
    "clamp": 128,
    "where": 128,
    "argmin": 0,
    "to int": 1,
    "sin": 0.8414710,
    "tanh": 97.48405,
    "branch": 1,
    "mask": 0,
}


@triton.jit
def reduce(out_ptr, x_ptr, count, USE: tl.constexpr):
    at = tl.arange(0, 128)
    x = tl.where(at < count, tl.load(x_ptr + at).to(tl.float32), 1.0)
    if USE == "max":
        tl.store(out_ptr, tl.max(x))
    elif USE == "min":
        tl.store(out_ptr, tl.min(x))
    elif USE == "clamp":
        tl.store(out_ptr, tl.sum(tl.clamp(x, 0.0, 1.0)))
    elif USE == "where":
        tl.store(out_ptr, tl.sum(tl.where(x < 1, 0.0, 1.0)))
    elif USE == "argmin":
        tl.store(out_ptr, tl.argmin(x, 0))
    elif USE == "to int":
        tl.store(out_ptr, tl.max(x.to(tl.int32)))
    elif USE == "sin":
        tl.store(out_ptr, tl.max(tl.sin(x)))
    elif USE == "tanh":
        tl.store(out_ptr, tl.sum(libdevice.tanh(x)))
    elif USE == "mask":
        tl.store(out_ptr, 5, tl.max(x) > 1)
    elif tl.min(x) > 0:
        tl.store(out_ptr, 1)


def reduced(x, count, use):
    reduce[(1,)](out := torch.zeros(1), x, count, use)
    return out.item()


def partly_written(dtype, written=WRITTEN):
    x = torch.empty(SIZE, dtype=dtype)
    x[:written] = torch.ones(written).to(dtype)
    return x


CASES = [(use, torch.float32) for use in RESULTS] + [("min", dtype) for dtype in FLOATS + OTHERS]


@pytest.mark.parametrize("races", [True, False])
@pytest.mark.parametrize(("use", "dtype"), CASES, ids=str)
def test_unwritten_memory_shows_unless_it_is_discarded(use, dtype, races):
    with execute(races=races):
        x = partly_written(dtype)
        before = x.clone()
        assert reduced(x, WRITTEN, use) == pytest.approx(RESULTS[use])
        assert reduced(x, SIZE, use) == pytest.approx(torch.nan, nan_ok=True)
    assert same_bits(x, before)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("place", [6, 7])
def test_one_unwritten_element_shows(dtype, place):
    with execute():
        x = torch.ones(SIZE, dtype=dtype)
        poison(x[place : place + 1])
        assert reduced(x, SIZE, "min") == pytest.approx(torch.nan, nan_ok=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_other_nans_are_still_dropped_beside_poison(dtype):
    with execute():
        x = partly_written(dtype)
        x[:50] = torch.nan
        assert reduced(x, WRITTEN, "max") == 1


def test_an_int16_that_looks_like_poison_is_a_number():
    x = torch.tensor([0x7FFD, 0], dtype=torch.int16).repeat(SIZE // 2)
    with execute():
        assert reduced(x, SIZE, "max") == 0x7FFD


@triton.jit
def rectify(out_ptr, x_ptr):
    at = tl.arange(0, 128)
    tl.store(out_ptr + at, tl.maximum(tl.load(x_ptr + at), 0.0))


def test_poison_passes_from_launch_to_launch_and_spares_its_neighbours():
    with execute():
        rectify[(1,)](middle := torch.zeros(SIZE, dtype=torch.float16), partly_written(torch.float32))
        rectify[(1,)](out := torch.zeros(SIZE), middle)
    assert (out[:WRITTEN] == 1).all()
    assert out[WRITTEN:].isnan().all()


@triton.jit
def count_valid(counts_ptr, bins_ptr, CHECKS_SIGN: tl.constexpr):
    bin = tl.load(bins_ptr + tl.program_id(0))
    tl.atomic_add(counts_ptr + bin, 1, (bin < 4) & ((bin >= 0) | (not CHECKS_SIGN)))
    if bin > 4:
        tl.atomic_add(counts_ptr + 4, 1)


def test_an_unwritten_index_may_be_negative():
    cause = "out of bounds .* if the unwritten memory that is read at test_poison.py:.* holds negative numbers"
    with execute(), pytest.raises(SimulationError, match=cause):
        count_valid[(8,)](torch.zeros(5).int(), torch.empty(8, dtype=torch.int32), False)


def test_unwritten_memory_may_decide_which_atomics_happen():
    counts = torch.zeros(6).int()
    with execute(max_steps=100_000):
        count_valid[(8,)](counts, torch.empty(8, dtype=torch.int32), True)
    assert counts[[0, 1, 4, 5]].tolist() == [0x7FFD7FFD] * 3 + [0]


def test_a_bool_cannot_be_poisoned_and_so_fails_the_launch():
    with execute():
        reduce[(1,)](torch.zeros(1, dtype=torch.bool), partly_written(torch.float32), WRITTEN, "branch")
        with pytest.raises(SimulationError, match="a bool that the launch writes depends on it"):
            reduce[(1,)](torch.zeros(1, dtype=torch.bool), partly_written(torch.float32), SIZE, "branch")


@triton.jit
def sum_under_lock(out_ptr, lock_ptr, TRUSTS_ORDER: tl.constexpr):
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    earlier = tl.atomic_add(lock_ptr + 1, 1)
    total = 1.0
    if (tl.program_id(0) if TRUSTS_ORDER else earlier) > 0:
        total += tl.load(out_ptr)
    tl.store(out_ptr, total)
    tl.atomic_xchg(lock_ptr, 0)


def test_what_only_another_order_of_programs_reads_unwritten_is_poisoned():
    for seed in range(8):
        with execute(seed=seed):
            sum_under_lock[(2,)](right := torch.empty(1), torch.zeros(2).int(), False, num_warps=1)
            sum_under_lock[(2,)](wrong := torch.empty(1), torch.zeros(2).int(), True, num_warps=1)
        assert right.item() == 2
        assert wrong.item() != 2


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
