"""Races between programs that atomics could hide. Each is found under every seed, and its right twin passes."""

import pytest
import torch
import triton
import triton.language as tl

from tkernels.testing import SimulationError, execute

SEEDS = range(4)


def ints(size):
    return torch.zeros(size, dtype=torch.int32)


@triton.jit
def wait_for(flag_ptr, value):
    while tl.atomic_add(flag_ptr, 0, sem="acquire") < value:
        pass


@triton.jit
def count_and_add(total_ptr, counter_ptr, RACY: tl.constexpr):
    tl.atomic_add(counter_ptr, 1)
    if tl.program_id(0) % 150 == 0:  # These two are rarely in flight together.
        if RACY:
            tl.store(total_ptr, tl.load(total_ptr) + 1)
        else:
            tl.atomic_add(total_ptr, 1)
    tl.atomic_add(counter_ptr, 1)


def unrelated_counter(racy):
    total = ints(1)
    count_and_add[(300,)](total, ints(1), racy, num_warps=1)
    assert total == 2


@triton.jit
def add_under_lock(sums_ptr, locks_ptr, counts_ptr, GROUPS: tl.constexpr):
    """The way in which a layer norm's backward pass sums its weight's gradient."""
    group = tl.program_id(0) % GROUPS
    lock_ptr = locks_ptr + group
    row_ptrs = sums_ptr + group * 128 + tl.arange(0, 128)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    part = tl.full((128,), 1, tl.int32)
    if tl.load(counts_ptr + group) == 0:
        tl.atomic_xchg(counts_ptr + group, 1)
    else:
        part += tl.load(row_ptrs)
    tl.store(row_ptrs, part)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@triton.jit
def add_to_row(sums_ptr, locks_ptr, stray, BARRIER: tl.constexpr):
    row = tl.program_id(0) % 50
    lock_ptr = locks_ptr + tl.where(tl.program_id(0) == stray, (row + 1) % 50, row)
    row_ptrs = sums_ptr + row * 128 + tl.arange(0, 128)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(row_ptrs, tl.load(row_ptrs) + 1)
    if BARRIER:
        tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


def wrong_lock(racy):
    sums = ints(50 * 128)
    add_to_row[(100,)](sums, ints(50), 7 if racy else -1, True)
    assert (sums == 2).all()


def unlocking_without_a_barrier(racy):
    add_to_row[(51,)](ints(50 * 128), ints(50), -1, not racy)


@triton.jit
def send(out_ptr, data_ptr, flags_ptr, EARLY: tl.constexpr, SCOPE: tl.constexpr):
    if tl.program_id(0) == 0:
        if EARLY:
            tl.atomic_xchg(flags_ptr, 1, scope=SCOPE)
        tl.store(data_ptr, 7)
        tl.atomic_xchg(flags_ptr + EARLY, 1, scope=SCOPE)
    else:
        wait_for(flags_ptr, 1)
        while tl.load(flags_ptr + EARLY, volatile=True) == 0:  # This delays the load, but orders nothing.
            pass
        tl.atomic_add(flags_ptr + 2, 1)
        tl.store(out_ptr + tl.program_id(0), tl.load(data_ptr))


def flag_before_the_data(racy):
    send[(2,)](ints(2), ints(1), ints(3), int(racy), "gpu", num_warps=1)


def flag_for_one_program_only(racy):
    send[(2,)](ints(2), ints(1), ints(3), 0, "cta" if racy else "gpu", num_warps=1)


@triton.jit
def sum_in_last(out_ptr, parts_ptr, counters_ptr, late, ATOMIC: tl.constexpr):
    """The last program to count itself in reads all the parts. The part of the program `late` comes after its count."""
    program, count = tl.program_id(0), tl.num_programs(0)
    part_ptr = parts_ptr if ATOMIC else parts_ptr + program
    arrived = 0
    if program == late:
        arrived = tl.atomic_add(counters_ptr, 1)
    if ATOMIC:
        tl.atomic_add(part_ptr, 1, sem="relaxed")
    else:
        tl.store(part_ptr, 1)
    tl.atomic_add(counters_ptr + 1, 1)
    if program != late:
        arrived = tl.atomic_add(counters_ptr, 1)
    if arrived == count - 1:
        total = 0
        for at in range(count):
            total += tl.load(parts_ptr + at)
        tl.store(out_ptr, total)
        tl.store(counters_ptr, 0)


def last_program_sums(racy, count=200, atomic=False):
    out = ints(1)
    sum_in_last[(count,)](out, ints(count), ints(2), 7 if racy else -1, atomic, num_warps=1)
    assert out == count


def last_program_reads_an_atomic_sum(racy):
    last_program_sums(racy, atomic=True)


@triton.jit
def overwrite_after_readers(out_ptr, x_ptr, counters_ptr, forgotten):
    ticket, readers = tl.atomic_add(counters_ptr, 1, sem="relaxed"), tl.num_programs(0) - 1
    if ticket < readers:
        tl.store(out_ptr + ticket, tl.load(x_ptr))
        tl.atomic_add(counters_ptr + tl.where(ticket == forgotten, 2, 1), 1)
    else:
        wait_for(counters_ptr + 1, readers - (forgotten >= 0).to(tl.int32))
        tl.store(x_ptr, 5)


def forgotten_reader(racy):
    overwrite_after_readers[(60,)](ints(60), ints(1), ints(3), 20 if racy else -1, num_warps=1)


@triton.jit
def split_sum(out_ptr, flags_ptr, WAITS: tl.constexpr):
    """The first program stores its part and the others add theirs, as in split-K and stream-K."""
    out_ptrs = out_ptr + tl.arange(0, 128)
    if tl.atomic_add(flags_ptr, 1, sem="relaxed") == 0:
        tl.store(out_ptrs, 1)
        tl.atomic_add(out_ptrs, 1, sem="relaxed")
        tl.debug_barrier()
        tl.atomic_xchg(flags_ptr + 1, 1)
    else:
        if WAITS:
            wait_for(flags_ptr + 1, 1)
        else:
            while tl.atomic_add(flags_ptr + 1, 0, sem="relaxed") == 0:
                pass
        tl.atomic_add(out_ptrs, 1, sem="relaxed")


def split_k_with_a_plain_store(racy):
    out = ints(128)
    split_sum[(12,)](out, ints(2), not racy)
    assert (out == 13).all()


@triton.jit
def add_and_store(out_ptr, flag_ptr, SEM: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.atomic_add(out_ptr, 1)
        tl.atomic_xchg(flag_ptr, 1)
    else:
        while tl.atomic_add(flag_ptr, 0, sem=SEM) == 0:
            pass
        tl.store(out_ptr, 1)


def storing_what_an_atomic_added(racy):
    add_and_store[(2,)](ints(1), ints(1), "relaxed" if racy else "acquire", num_warps=1)


@triton.jit
def scan(prefixes_ptr, parts_ptr, states_ptr, ticket_ptr, SEM: tl.constexpr):
    """A prefix sum by decoupled look-back. A state of 1 announces a part, and one of 2 a prefix."""
    tile = tl.atomic_add(ticket_ptr, 1, sem="relaxed")
    tl.store(parts_ptr + tile, 1)
    tl.atomic_xchg(states_ptr + tile, 1, sem="release")
    total, at = 1, tile - 1
    while at >= 0:
        state = tl.atomic_add(states_ptr + at, 0, sem=SEM)
        if state > 0:
            total += tl.load(tl.where(state == 2, prefixes_ptr, parts_ptr) + at)
            at = tl.where(state == 2, -1, at - 1)
    tl.store(prefixes_ptr + tile, total)
    tl.atomic_xchg(states_ptr + tile, 2, sem="release")


def look_back(racy, count=100):
    prefixes = ints(count)
    scan[(count,)](prefixes, ints(count), ints(count), ints(1), "relaxed" if racy else "acquire", num_warps=1)
    assert prefixes.tolist() == list(range(1, count + 1))


@triton.jit
def relay(out_ptr, data_ptr, flags_ptr, ticket_ptr, broken):
    """Each program hears only from the one before it. It reads what the first wrote, and the last reads everything."""
    place, count = tl.atomic_add(ticket_ptr, 1, sem="relaxed"), tl.num_programs(0)
    tl.store(data_ptr + place, 1)
    if place == broken:
        while tl.load(flags_ptr + place - 1, volatile=True) == 0:
            pass
    elif place > 0:
        wait_for(flags_ptr + place - 1, 1)
    tl.atomic_xchg(flags_ptr + place, 1)
    if place != broken:
        total = 0
        for at in range(tl.where(place == count - 1, count, 1)):
            total += tl.load(data_ptr + at)
        tl.store(out_ptr + place, total)


def broken_relay(racy, count=40):
    out = ints(count)
    relay[(count,)](out, ints(count), ints(count), ints(1), 20 if racy else -1, num_warps=1)
    assert out[-1] == count


@triton.jit
def poll_then_acquire(out_ptr, data_ptr, flags_ptr, acquired):
    if tl.program_id(0) == 0:
        tl.store(data_ptr, 7)
        tl.atomic_xchg(flags_ptr + 2, 1)
        tl.atomic_xchg(flags_ptr, 1)
    else:
        while tl.load(flags_ptr, volatile=True) == 0:
            pass
        tl.atomic_add(flags_ptr + acquired, 0)
        tl.store(out_ptr, tl.load(data_ptr))


def acquiring_another_flag_than_the_polled_one(racy):
    poll_then_acquire[(2,)](ints(1), ints(1), ints(3), 2 if racy else 0, num_warps=1)


@triton.jit
def log_and_pass_on(out_ptr, data_ptr, log_ptr, WAITS: tl.constexpr):
    """Both programs take the log's lock. The reader dawdles, so that the writer nearly always has it first."""
    if tl.program_id(0) == 0:
        tl.store(data_ptr, 7)
    else:
        for _ in range(2000):
            tl.load(log_ptr + 2, volatile=True)
    while tl.atomic_cas(log_ptr, 0, 1) == 1:
        pass
    tl.atomic_add(log_ptr + 1, 1)
    tl.atomic_xchg(log_ptr, 0)
    if tl.program_id(0) == 1:
        if WAITS:
            wait_for(log_ptr + 1, 2)
        tl.store(out_ptr, tl.load(data_ptr))


def unrelated_lock(racy):
    log_and_pass_on[(2,)](ints(1), ints(1), ints(3), not racy, num_warps=1)


CASES = [
    unrelated_lock,
    unrelated_counter,
    wrong_lock,
    unlocking_without_a_barrier,
    flag_before_the_data,
    flag_for_one_program_only,
    last_program_sums,
    last_program_reads_an_atomic_sum,
    forgotten_reader,
    split_k_with_a_plain_store,
    storing_what_an_atomic_added,
    look_back,
    broken_relay,
    acquiring_another_flag_than_the_polled_one,
]


@pytest.mark.parametrize("case", CASES)
def test_a_race_is_found(case):
    for seed in SEEDS:
        with execute(seed=seed), pytest.raises(SimulationError, match="race in global memory"):
            case(racy=True)


@pytest.mark.parametrize("case", CASES)
def test_its_twin_passes(case):
    for seed in SEEDS:
        with execute(seed=seed):
            case(racy=False)


def test_a_layer_norm_may_sum_under_locks():
    for seed in SEEDS:
        sums = ints(4 * 128)
        with execute(seed=seed):
            add_under_lock[(40,)](sums, ints(4), ints(4), 4)
        assert (sums == 10).all()


@pytest.mark.ecosystem
@pytest.mark.parametrize("case", [last_program_sums, look_back, broken_relay])
def test_a_large_grid_is_ordered(case):
    """A search that is quadratic in the programs would take many minutes here."""
    with execute():
        case(racy=False, count=100_000)
