"""`execute` as its users meet it: planted faults in Triton kernels, samples of grids, and the options."""

import gc
import re
import resource
import runpy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tkernels as tk
from tkernels.core.devices import DeviceAssertError
from tkernels.core.private.triton_internals import replaced
from tkernels.testing import SimulationError, assert_same, compile_for, execute, simulate, standin
from tkernels.testing.executor import device, ptx
from tkernels.testing.private import driver_internals


def line_of(marker):
    lines = Path(__file__).read_text().splitlines()
    return f"test_execute.py:{next(at for at, line in enumerate(lines, 1) if line.endswith(f'# {marker}'))}"


@triton.jit(do_not_specialize=["loaded", "stored"])
def double(out_ptr, x_ptr, loaded, stored, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < loaded)  # the load
    tl.device_assert(x >= 0, "x is negative")  # the assert
    tl.store(out_ptr + at, 2 * x, mask=at < stored)  # the store


@pytest.mark.parametrize(("loaded", "stored", "kind"), [(1001, 1000, "load"), (1000, 1001, "store")])
def test_a_stray_access_names_kernel_line_program_and_seed(loaded, stored, kind):
    x = torch.ones(1000)
    expected = rf"double, {line_of(f'the {kind}')}, program \(3, 0, 0\), seed 5: {kind} out of bounds"
    with execute(seed=5), pytest.raises(SimulationError, match=expected):
        double[(4,)](torch.empty_like(x), x, loaded, stored, 256)


def test_an_unwritten_output():
    x = torch.ones(1000)
    with pytest.raises(SimulationError, match=r"double.*no program wrote 3 of the 1000.*997"), execute() as run:
        double[(4,)](run.output(torch.empty_like(x)), x, 1000, 997, 256)


def test_a_device_assert():
    x = torch.ones(1000).index_fill(0, torch.tensor(300), -1)
    expected = rf"{line_of('the assert')}, program \(1, 0, 0\), seed 0: device assert: x is negative"
    with execute(), pytest.raises(DeviceAssertError, match=expected) as raised:
        double[(4,)](torch.empty_like(x), x, 1000, 1000, 256, debug=True)
    assert isinstance(raised.value, SimulationError)


@pytest.mark.parametrize("block", [16, 256])
def test_working_in_place_is_no_race_even_where_warps_repeat_a_load(block):
    for seed in range(8):
        x = torch.arange(1000.0)
        with execute(seed=seed):
            double[(triton.cdiv(1000, block),)](x, x, 1000, 1000, block)
        assert_same(x, 2 * torch.arange(1000.0))


@triton.jit
def falsely_aligned(out_ptr, x_ptr, start):
    at = tl.arange(0, 512)
    tl.store(out_ptr + at, tl.load(x_ptr + tl.multiple_of(start + at, 16)))


def test_a_false_alignment_hint():
    with execute(), pytest.raises(SimulationError, match="misaligned load"):
        falsely_aligned[(1,)](torch.empty(512), torch.ones(600), 3)


@triton.jit
def reverse_through_memory(out_ptr, scratch_ptr, BARRIER: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(scratch_ptr + at, at + 1)  # the first access
    if BARRIER:
        tl.debug_barrier()
    tl.store(out_ptr + at, tl.load(scratch_ptr + 127 - at))  # the second access


@pytest.mark.parametrize("seed", range(4))
def test_a_race_between_the_warps_of_a_program_names_both_lines(seed):
    out = torch.empty(128, dtype=torch.int32)
    with execute(seed=seed), pytest.raises(SimulationError, match="race in global memory") as raised:
        reverse_through_memory[(1,)](out, torch.zeros_like(out), False)
    assert line_of("the first access") in str(raised.value)
    assert line_of("the second access") in str(raised.value)
    with execute(seed=seed, races=False):
        reverse_through_memory[(1,)](out, torch.zeros_like(out), False)
    assert out.tolist() != list(range(128, 0, -1))
    with execute(seed=seed):
        reverse_through_memory[(1,)](out, torch.zeros_like(out), True)
    assert out.tolist() == list(range(128, 0, -1))


@triton.jit
def add_under_lock(total_ptr, lock_ptr, count_ptr, x_ptr, LOCKS: tl.constexpr, UNLOCKS: tl.constexpr):
    at = tl.arange(0, 256)
    partial = tl.load(x_ptr + tl.program_id(0) * 256 + at)
    if LOCKS:
        while tl.atomic_cas(lock_ptr, 0, 1) == 1:
            pass
    if tl.load(count_ptr) == 0:
        tl.atomic_xchg(count_ptr, 1)
    else:
        partial += tl.load(total_ptr + at)
    tl.store(total_ptr + at, partial)
    tl.debug_barrier()
    if UNLOCKS:
        tl.atomic_xchg(lock_ptr, 0)


def test_a_lock_around_sums_whose_rounding_depends_on_the_order_is_no_race():
    x = torch.rand(100, 256, generator=torch.Generator().manual_seed(0))
    for seed in range(4):
        with execute(seed=seed):
            add_under_lock[(100,)](total := torch.zeros(256), torch.zeros(1).int(), torch.zeros(1).int(), x, True, True)
        torch.testing.assert_close(total, x.sum(0))


def sum_under_lock(locks, unlocks, **options):
    x, total = torch.arange(100 * 256).view(100, 256), torch.zeros(256, dtype=torch.int64)
    with execute(**options):
        add_under_lock[(100,)](total, torch.zeros(1).int(), torch.zeros(1).int(), x, locks, unlocks)
    return total, x.sum(0)


@pytest.mark.parametrize("seed", range(8))
def test_a_lock_is_neither_a_race_nor_a_livelock(seed):
    assert_same(*sum_under_lock(True, True, seed=seed, max_steps=100_000))


def test_a_missing_lock_is_a_race():
    with pytest.raises(SimulationError, match="race in global memory"):
        sum_under_lock(False, False)


def test_races_are_allowed_only_in_the_kernels_that_are_named():
    sum_under_lock(False, False, allow_races=["add_under_lock"])
    for others in (["add"], "add_under_lock_too"):
        with pytest.raises(SimulationError, match="race in global memory"):
            sum_under_lock(False, False, allow_races=others)


def test_the_model_is_that_of_a_plain_stand_in():
    for model in (None, "NVIDIA H100 80GB HBM3"):
        with execute(model=model) as run, standin(model=model) as gpu:
            assert run.model == gpu.model == (model or "stand-in sm_90")


def test_a_lock_that_is_never_released_is_a_livelock():
    with pytest.raises(SimulationError, match=r"add_under_lock, test_execute.py:\d+, .*livelock"):
        sum_under_lock(True, False, max_steps=100_000)


@triton.jit
def total_of(out_ptr, x_ptr):
    tl.store(out_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 512)), 0))


def test_a_barrier_cut_from_a_compiled_reduction_leaves_a_race(monkeypatch):
    def without_barrier(text, *rest):
        return ptx.assemble(re.sub(r"bar(rier)?\.sync[^;]*;", "", text, count=1), *rest)

    monkeypatch.setattr(device, "_assemble", without_barrier)
    for seed in range(4):
        with execute(seed=seed), pytest.raises(SimulationError, match=r"test_execute.py:\d+.*race in shared memory"):
            total_of[(1,)](torch.empty(1), torch.rand(512))


@triton.jit
def sum_of_squares(out_ptr, x_ptr):
    x = tl.load(x_ptr + tl.program_id(0) * 128 + tl.arange(0, 128))
    tl.store(out_ptr + tl.program_id(0), tl.sum(x * x))


def test_lanes_that_round_one_sum_differently_do_not_race():
    x, out = torch.randn(32, 128, generator=torch.Generator().manual_seed(0)), torch.empty(32)
    with execute():
        sum_of_squares[(32,)](out, x)
    torch.testing.assert_close(out, x.square().sum(1))


def test_a_sample_of_a_huge_grid_touches_only_its_own_pages():
    table, index = torch.rand(2, 1024), torch.ones(1, dtype=torch.int32).expand(2**20)
    with execute(programs=lambda launch: []):
        tk.index_select(table, 0, index)  # Compiling touches pages too.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with execute(programs=lambda launch: [launch.grid[0] - 1, (0, 0, 0), 0]) as run:
        out = tk.index_select(table, 0, index)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000
    assert_same(out[-1, -8:], table[1, -8:])
    assert_same(out[0, :8], table[1, :8])
    assert run.launches[0].programs_run == 2


def test_a_sample_may_be_the_whole_grid_but_not_more():
    x = torch.ones(1024)
    with execute(programs=lambda launch: None) as run:
        double[(8,)](torch.empty_like(x), x, 1024, 1024, 128)
        double[(0,)](torch.empty_like(x), x, 1024, 1024, 128)
    assert [(launch.programs_run, launch.counts.sectors) for launch in run.launches] == [(8, 256), (0, 0)]
    assert run.launches[0].facts.registers > 0
    with execute(programs=lambda launch: [4]), pytest.raises(ValueError, match=r"\(4, 0, 0\) is outside the grid"):
        double[(4,)](torch.empty_like(x), x, 1024, 1024, 256)


def test_the_third_call_is_a_replay_and_is_checked_as_the_first():
    table = torch.rand(50, 8)
    with execute() as run:
        for index in torch.randint(50, (3, 16)):
            assert_same(tk.index_select(table, 0, index), table[index])
        with (
            pytest.raises(SimulationError, match=r"no program wrote"),
            replaced(run, "launch", run.launches.append),
        ):
            tk.index_select(table, 0, index)
    passes_tensors = [any(isinstance(arg, torch.Tensor) for arg in launch.args) for launch in run.launches[:3]]
    assert passes_tensors == [True, True, False]


def test_the_tools_nest():
    x = torch.ones(1000)
    with simulate() as simulation, execute() as outer:
        with execute("sm_80") as inner:
            double[(4,)](torch.empty_like(x), x, 1000, 1000, 256)
        double[(4,)](torch.empty_like(x), x, 1000, 1000, 256)
        with standin():
            double[(4,)](untouched := torch.zeros_like(x), x, 1000, 1000, 256)
    assert [launch.target for launch in (*simulation.launches, *inner.launches, *outer.launches)] == ["sm_80", "sm_90"]
    assert not untouched.any()


@pytest.mark.parametrize(("target", "error"), [("sm_100", NotImplementedError), ("h100", ValueError)])
def test_other_targets_are_refused(target, error):
    with pytest.raises(error, match=f"sm_80.*sm_90.*{target}"), execute(target):
        pass


@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64, 128, 256)], key=["count"])
@triton.heuristics({"WHOLE": lambda args: args["count"] % args["BLOCK"] == 0})
@triton.jit
def tuned_fill(out_ptr, count, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    tl.static_assert(BLOCK > 32)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, at, mask=None if WHOLE else at < count)


def test_an_autotuned_kernel_takes_its_first_viable_config_and_keeps_no_choice():
    fill = tuned_fill[lambda args: (triton.cdiv(100, args["BLOCK"]),)]
    with execute() as run:
        fill(out := run.output(torch.empty(100, dtype=torch.int32)), 100)
    with standin() as gpu:
        fill(out, 100)
    assert out.tolist() == list(range(100))
    assert [launch.arguments["BLOCK"] for launch in (*run.launches, *gpu.launches)] == [64, 64]
    assert [facts.name for facts in compile_for("sm_90", fill, out, 100)] == ["tuned_fill"]
    assert (tuned_fill.cache, len(tuned_fill.configs)) == ({}, 4)


def test_no_made_up_handle_outlives_the_stand_in():
    class RealDriver:
        utils = property(lambda self: self)
        unload_module = (unloaded := []).append

    kernel = triton.jit(total_of.fn)
    with standin():
        compiled = kernel[(1,)](torch.empty(1), torch.empty(512))
    assert (compiled.module, compiled.function) == (None, None)
    with standin() as gpu:
        compiled[(1, 1, 1)](torch.empty(1), torch.empty(512))
    assert len(gpu.launches) == 1
    with driver_internals.active_driver(RealDriver()):
        kernel.device_caches.clear()
        del compiled, gpu
        gc.collect()
    assert RealDriver.unloaded == []


def test_the_manuals_example_runs(tmp_path, capsys):
    page = (Path(__file__).parents[3] / "docs/guides/checking.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out.startswith(re.search(r"print\(error\)  # (.*) \(thread", page)[1])
