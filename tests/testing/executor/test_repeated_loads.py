"""Every warp loads a scalar, and one overwrites it. That is a race only if the other warps use what they loaded."""

import pytest
import torch
import triton
import triton.language as tl

from tkernels.testing import SimulationError, execute

SEEDS = range(6)


@triton.jit
def advance(out_ptr, count_ptr, USE: tl.constexpr, BARRIER: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(count_ptr + 1, tl.load(count_ptr + 1) + 1)  # This one is always harmless.
    count = tl.load(count_ptr)
    if USE == "value":
        tl.store(out_ptr + at, count + 1)
    elif USE == "address":
        tl.store(out_ptr + count * 128 + at, 1)
    elif USE == "mask":
        tl.store(out_ptr + at, 1, mask=count == 0)
    elif USE == "atomic":
        tl.atomic_add(out_ptr + at, count + 1)
    elif USE == "branch":  # noqa: SIM102
        if count == 0:
            tl.store(out_ptr + at, 1)
    if BARRIER:
        tl.debug_barrier()
    tl.store(count_ptr, count + 1)


@pytest.mark.parametrize("use", ["value", "address", "mask", "atomic", "branch"])
def test_a_use_by_other_warps_is_a_race_under_every_seed(use):
    last_line = advance.fn.__code__.co_firstlineno + 18
    for seed in SEEDS:
        with execute(seed=seed):
            with pytest.raises(SimulationError, match=rf"py:{last_line}, .*race in global memory.*debug_barrier"):
                advance[(1,)](torch.zeros(256).int(), torch.zeros(2).int(), use, False)
            advance[(1,)](out := torch.zeros(256).int(), counts := torch.zeros(2).int(), use, True)
        assert (out.tolist(), counts.tolist()) == ([1] * 128 + [0] * 128, [1, 1])


@triton.jit
def keep_largest(best_ptr, x_ptr):
    x = tl.load(x_ptr + tl.program_id(0))
    if x > tl.load(best_ptr + tl.program_id(0)):
        tl.store(best_ptr + tl.program_id(0), x)


def test_a_branch_that_other_warps_take_to_no_effect_is_no_race():
    for seed in SEEDS:
        with execute(seed=seed):
            keep_largest[(20,)](best := torch.full((20,), 9.0), torch.arange(20.0))
        assert best.tolist() == torch.arange(20.0).clamp(min=9).tolist()


@triton.jit
def tick(count_ptr, calls_ptr):
    tl.atomic_add(calls_ptr, 1, sem="relaxed")
    count = tl.load(count_ptr)
    tl.store(count_ptr, count + 1)
    tl.device_print("tick", 7)


def test_the_rerun_leaves_no_trace(capfd):
    seen = []
    for races in (False, True):
        with execute(races=races) as run:
            tick[(1,)](count := torch.zeros(1).int(), calls := torch.zeros(1).int())
        seen.append((count.item(), calls.item(), run.launches[0].counts, capfd.readouterr().out.count("tick")))
    assert seen[0] == seen[1]
    assert seen[1][:2] == (1, 1)
    assert seen[1][3] > 0
