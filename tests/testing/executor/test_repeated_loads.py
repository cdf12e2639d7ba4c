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


@triton.jit
def rescale(x_ptr, PASSES: tl.constexpr, STORES_EACH: tl.constexpr, SHIFT: tl.constexpr, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * BLOCK
    at = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for step in tl.static_range(PASSES):
        total += tl.load(x_ptr + (at + SHIFT) % BLOCK, mask=at < BLOCK + step * tl.num_programs(0))
        if STORES_EACH or step == PASSES - 1:
            tl.store(x_ptr + at, total, mask=at < BLOCK + step * tl.num_programs(0))


@pytest.mark.parametrize(("passes", "stores_each", "factor"), [(2, False, 2), (5, False, 5), (3, True, 4)])
def test_several_passes_over_a_small_block_are_no_race(passes, stores_each, factor):
    x = torch.arange(1.0, 16 * 32 + 1)
    for seed in SEEDS:
        with execute(seed=seed):
            rescale[(16,)](result := x.clone(), passes, stores_each, 0, 32)
            with pytest.raises(SimulationError, match="race in global memory"):
                rescale[(4,)](x.clone(), passes, stores_each, 32, 128)
        assert torch.equal(result, factor * x)


@triton.jit
def publish(out_ptr, x_ptr, count, RESTORES: tl.constexpr, BARRIER: tl.constexpr):
    tl.store(x_ptr, 1)
    if RESTORES:
        tl.store(x_ptr + count, 0)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out_ptr + tl.arange(0, 128), tl.load(x_ptr + 2 * count))


@pytest.mark.parametrize("restores", [False, True])
def test_a_use_of_what_one_warp_has_just_stored_is_a_race(restores):
    for seed in SEEDS:
        with execute(seed=seed):
            publish[(1,)](torch.zeros(128).int(), torch.zeros(1).int(), 0, restores, True)
            with pytest.raises(SimulationError, match="the result depends on which is first"):
                publish[(1,)](torch.zeros(128).int(), torch.zeros(1).int(), 0, restores, False)


@triton.jit
def signs_of_neighbours(out_ptr, x_ptr):
    at = tl.arange(0, 128)
    tl.store(out_ptr + at, tl.load(x_ptr + (at + 32) % 128) > 0)
    tl.store(x_ptr + at, 2)


def test_a_load_that_is_no_copy_races_even_if_these_values_hide_it():
    for seed in SEEDS:
        with execute(seed=seed), pytest.raises(SimulationError, match="race in global memory"):
            signs_of_neighbours[(1,)](torch.zeros(128).int(), torch.ones(128).int())


@triton.jit
def start_or_add(sum_ptr, started_ptr, out_ptr, FAULT: tl.constexpr):
    at = tl.arange(0, 32)
    total = at + 1
    seen = 0
    if tl.load(started_ptr) == 0:
        tl.atomic_xchg(started_ptr, 1)
    else:
        total += tl.load(sum_ptr + at)
        if FAULT == "use":
            seen = tl.load(sum_ptr)
        elif FAULT == "barrier":
            tl.debug_barrier()
    tl.store(sum_ptr + at, total)
    tl.store(out_ptr + tl.arange(0, 128), seen)


@pytest.mark.parametrize(
    ("fault", "harm"), [("use", "the result depends"), ("barrier", "fails at .*divergent barrier")]
)
def test_a_late_warp_that_takes_another_branch_races_only_if_that_does_harm(fault, harm):
    line = start_or_add.fn.__code__.co_firstlineno + 5
    for seed in SEEDS:
        with execute(seed=seed):
            start_or_add[(1,)](total := torch.zeros(32).int(), torch.zeros(1).int(), torch.zeros(128).int(), None)
            with pytest.raises(SimulationError, match=rf"py:{line + 1}, .*atomic .* load at \S+py:{line} .*{harm}"):
                start_or_add[(1,)](torch.zeros(32).int(), torch.zeros(1).int(), torch.zeros(128).int(), fault)
        assert total.tolist() == list(range(1, 33))


@triton.jit
def follow(out_ptr, index_ptr, zero, BARRIER: tl.constexpr):
    tl.store(index_ptr, 0)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out_ptr + tl.load(index_ptr + zero) + tl.arange(0, 128), 1)


def test_a_fault_that_only_the_old_value_causes_is_blamed_on_the_race():
    messages = []
    for seed in range(32):
        with execute(seed=seed):
            follow[(1,)](torch.zeros(128).int(), torch.tensor([999]), 0, True)
            with pytest.raises(SimulationError, match="out of bounds") as caught:
                follow[(1,)](torch.zeros(128).int(), torch.tensor([999]), 0, False)
        messages.append(str(caught.value))
    # Under some seeds a warp goes out of bounds before the store has run.
    assert any("if the load is first, the launch fails" in message for message in messages)


@triton.jit
def cancelling(out_ptr, ends_ptr, zero, BETWEEN: tl.constexpr, BARRIER: tl.constexpr):
    """The result is the same if all the other warps see the old values, and if they all see the new."""
    at = tl.arange(0, 128)
    head, tail = tl.load(ends_ptr), tl.load(ends_ptr + 1)
    if BARRIER:
        tl.debug_barrier()
    tl.store(ends_ptr, head + 4)
    tl.store(ends_ptr + 1, tail + 4)
    if BARRIER:
        tl.debug_barrier()
    if BETWEEN == "stores":
        tl.store(out_ptr + at, at < tail - head)
    elif BETWEEN == "warps":
        tl.store(out_ptr, tl.sum(tl.where(at < 64, 0, tl.where(at < 96, head, -head))))
    else:
        tl.store(out_ptr + at, tl.load(ends_ptr + zero) - head)


@pytest.mark.parametrize("between", ["stores", "warps", "loads"])
def test_races_that_cancel_are_found_under_every_seed(between):
    for seed in SEEDS:
        with execute(seed=seed):
            cancelling[(1,)](torch.zeros(128).int(), torch.tensor([0, 100]).int(), 0, between, True)
            with pytest.raises(SimulationError, match="the result depends on which is first"):
                cancelling[(1,)](torch.zeros(128).int(), torch.tensor([0, 100]).int(), 0, between, False)
