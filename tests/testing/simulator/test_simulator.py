"""The checks can fail: each planted fault is caught, and its mended twin passes."""

import pytest
import torch
import triton
import triton.language as tl

from tkernels.testing import TARGETS, SimulationError, assert_same, compile_for, simulate


@triton.jit
def claim_kernel(slot_ptr, won_ptr, ATOMIC: tl.constexpr):
    lane = tl.arange(0, 1)
    me = tl.program_id(0) + lane
    if ATOMIC:
        holder = tl.atomic_cas(slot_ptr + lane, lane - 1, me)
    else:
        holder = tl.load(slot_ptr + lane)
        tl.store(slot_ptr + lane, me, mask=holder == -1)
    tl.store(won_ptr + me, (holder == -1).to(tl.int32))


@triton.jit
def copy_kernel(out_ptr, in_ptr, count, stride, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < count
    if FAULT == "false hint":
        in_ptr = tl.multiple_of(in_ptr, 16)
    offset = position * stride if FAULT == "32-bit offset" else position.to(tl.int64) * stride
    values = tl.load(in_ptr + offset) if FAULT == "missing mask" else tl.load(in_ptr + offset, mask=live)
    if FAULT == "assert":
        tl.device_assert((values > 0) | ~live, "not positive")
    if FAULT == "gap":
        live &= position != 3
    tl.store(out_ptr + position, values, mask=live)


@triton.jit
def table_kernel(out_ptr, table_ptr):
    source_ptr = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out_ptr + tl.program_id(0), tl.load(source_ptr))


@triton.jit
def spin_kernel(flag_ptr):
    while tl.atomic_add(flag_ptr, 0) == 0:
        pass


def winners(seed, atomic):
    slot, won = torch.tensor([-1], dtype=torch.int32), torch.empty(6, dtype=torch.int32)
    with simulate(seed):
        claim_kernel[(6,)](slot, won, atomic)
    return won.tolist()


def copy(source, fault=None, stride=None):
    with simulate(seed=7) as simulation:
        out = simulation.output(torch.empty(len(source), dtype=source.dtype))
        copy_kernel[lambda meta: (triton.cdiv(len(source), meta["BLOCK"]),)](
            out, source, len(source), stride or source.stride(0), FAULT=fault, BLOCK=8
        )
    return out


def test_load_then_store_loses_the_race_that_cas_wins():
    assert all(sum(winners(seed, atomic=True)) == 1 for seed in range(20))
    assert sum(sum(winners(seed, atomic=False)) > 1 for seed in range(20)) >= 10


def test_a_seed_fixes_the_schedule():
    assert winners(3, atomic=True) == winners(3, atomic=True)
    assert len({tuple(winners(seed, atomic=True)) for seed in range(20)}) > 2


@pytest.mark.parametrize(
    ("fault", "source", "message"),
    [
        ("missing mask", lambda: torch.rand(100)[:13], r"copy_kernel, program \(1, 0, 0\), seed 7: load out of bounds"),
        ("false hint", lambda: torch.rand(14)[1:], "tl.multiple_of claims a multiple of 16"),
        ("32-bit offset", lambda: torch.empty(2**32, dtype=torch.int8)[:: 2**29], "int32 overflow in multiply"),
        ("gap", lambda: torch.rand(13), "no program wrote 1 of the 13 elements of an output, the first at 3"),
        ("assert", lambda: torch.arange(13), r"program \(0, 0, 0\), seed 7: device assert: not positive"),
    ],
)
def test_a_planted_fault_is_caught(fault, source, message):
    tensor = source()
    assert_same(copy(tensor), tensor)
    with pytest.raises(SimulationError, match=message):
        copy(tensor, fault)


def test_the_gaps_of_a_strided_view_are_out_of_bounds():
    with pytest.raises(SimulationError, match="load out of bounds"):
        copy(torch.rand(26)[::2], stride=1)


def test_memory_behind_a_pointer_table_is_checked():
    sources, out = [torch.rand(1), torch.rand(1)], torch.empty(2)
    table = torch.tensor([source.data_ptr() for source in sources])
    with simulate(tensors=sources):
        table_kernel[(2,)](out, table)
    assert_same(out, torch.cat(sources))
    with pytest.raises(SimulationError, match=r"program \(1, 0, 0\)"), simulate(tensors=sources[:1]):
        table_kernel[(2,)](out, table)


def test_a_livelock_is_reported():
    with pytest.raises(SimulationError, match=r"spin_kernel.*livelock"), simulate(max_steps=200):
        spin_kernel[(2,)](torch.zeros(1, dtype=torch.int32))


def test_a_grid_that_no_gpu_takes_is_refused():
    def launch():
        spin_kernel[(1, 65_536)](torch.ones(1, dtype=torch.int32))

    with pytest.raises(SimulationError, match="exceeds a GPU's limits"), simulate():
        launch()
    with pytest.raises(SimulationError, match="exceeds a GPU's limits"):
        compile_for("sm_90", launch)


@pytest.mark.parametrize("target", TARGETS)
def test_compiling_specialises_as_a_launch_does(target):
    def widths(offset):
        out = torch.empty(2048 + offset)[offset:]
        (facts,) = compile_for(target, copy_kernel[(1,)], out, torch.empty(2048), 2048, 1, FAULT=None, BLOCK=2048)
        return set(facts.stores)

    copy(torch.rand(3))  # Simulating must leave Triton able to compile.
    assert (widths(0), widths(1)) == ({128}, {32})


@triton.jit
def greedy_kernel(ptr, ATOMIC_ORDER: tl.constexpr, BLOCK: tl.constexpr):
    values = tl.load(ptr + tl.arange(0, BLOCK))
    tl.store(ptr + tl.arange(0, BLOCK), values - tl.sum(values, 0))
    tl.atomic_add(ptr, 1, sem=ATOMIC_ORDER)


def test_spills_fences_and_shared_memory_are_reported():
    tensor = torch.empty(2**14, dtype=torch.int64)
    (modest,) = compile_for("sm_90", greedy_kernel[(1,)], tensor, "relaxed", 128)
    (greedy,) = compile_for("sm_90", greedy_kernel[(1,)], tensor, "acq_rel", 2**14, num_warps=2)
    assert (modest.spilled_bytes, modest.fences) == (0, 0)
    assert greedy.spilled_bytes > 0
    assert greedy.fences > 0
    assert greedy.registers > modest.registers
    assert modest.shared_bytes > 0


def test_assert_same_tells_apart_what_equality_does_not():
    assert_same(torch.tensor([torch.nan]), torch.tensor([-torch.nan]))
    assert_same(torch.tensor(1.0), torch.tensor(1.001), tolerance=0.01)
    assert_same(torch.tensor(100.0), torch.tensor(100.5), rtol=0.01)
    with pytest.raises(AssertionError, match="differs"):
        assert_same(torch.tensor(0.0), torch.tensor(0.001), 0.01, atol=0)
    for actual, expected in [(0.0, -0.0), (1, 1.0), ([1], [[1]]), (torch.nan, 1.0), ([1j], [2j])]:
        with pytest.raises(AssertionError):
            assert_same(torch.tensor(actual), torch.tensor(expected))
