"""Tuning on a live program's own arguments: they end as after one launch, and no wrong config wins."""

import gc
import multiprocessing
import os
import weakref
from contextlib import contextmanager

import pytest
import torch
import triton
import triton.language as tl
from foreign import library
from foreign.library import Clock, over
from triton.tools.tensor_descriptor import TensorDescriptor

import tkernels as tk
from tkernels.core.space import listed_space
from tkernels.core.timers import Samples
from tkernels.testing import simulate, standin
from tkernels.triton import calls, snapshot, tuning, voting

pytestmark = [
    pytest.mark.usefixtures("tuning_dir"),
    pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*use of fork"),
]


@contextmanager
def tuned(**options):
    with simulate(), tk.triton.enabled("tune", **options) as summary:
        yield summary


def randn(n, dtype=torch.float32):
    return torch.randn(n, generator=torch.Generator().manual_seed(n)).to(dtype)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("options", [{}, {"reset_to_zero": ["out"]}, {"restore_value": ["out"]}])
def test_views_and_aliases_end_as_after_one_launch(options, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(snapshot, "_WHOLE_STORAGE_BYTES", 0)
        monkeypatch.setattr(snapshot, "_PIECE_BYTES", 64)
    kernel, base = Clock().autotune(library.add_into, **options), randn(200)
    expected = base.clone()
    expected[3:43] *= 2
    expected[50:150] += base[0]
    with tuned() as summary:
        kernel[over(40)](base[3:43], base[3:43], 40)
        kernel[over(100)](base[50:150], base[:1].repeat(100), 100)
    assert torch.equal(base, expected)
    assert (base._version, len(summary.studies)) == (0, 2)


def test_memory_beyond_a_view_is_put_back_too():
    base = torch.ones(40)
    with simulate(tensors=[base]), tk.triton.enabled("tune"):
        Clock().autotune(library.add_into)[over(40)](base[:1], torch.ones(40), 40)
    assert base.tolist() == [2] * 40


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_an_accumulator_is_added_to_once_and_rounding_rejects_nothing(dtype):
    x, out = randn(90, dtype), torch.full((1,), 5, dtype=dtype)
    with torch.inference_mode(), tuned():
        Clock().autotune(library.total)[over(90)](out, x, 90)
    torch.testing.assert_close(out[0], 5 + x.sum(), atol=0.05, rtol=0)


def test_an_index_that_the_kernel_advances_is_put_back_before_every_launch():
    clock, queue, length = Clock(), torch.zeros(40, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with tuned() as summary, pytest.warns(RuntimeWarning, match="not compared, as one config .*: queue$"):
        clock.autotune(library.append)[over(40)](queue, length, 40)
    assert (sorted(queue.tolist()), length.item(), clock.launched[-1]) == ([*range(40)], 40, 64)
    assert "rejected" not in str(summary)


@pytest.mark.parametrize("holds_the_answer", [False, True])
@pytest.mark.parametrize("blocks", [(32, 64, 128), (64, 128, 32)])
def test_a_fast_config_that_skips_work_never_wins_and_is_reported(blocks, holds_the_answer):
    clock, x = Clock(lambda block: block), randn(40)
    kernel, out = clock.autotune(library.double_one_block, blocks), 2 * x * holds_the_answer
    with tuned() as summary, pytest.warns(RuntimeWarning, match="never win: BLOCK=32"):
        kernel[(1,)](out, x, 40)
    assert torch.equal(out, 2 * x)
    assert torch.equal(x, randn(40))
    assert "a wrong result: out differs from that of most other configs" in str(summary)
    kernel.configs = clock.configs(32, 128)
    with simulate(), tk.triton.enabled("error"):
        kernel[(1,)](out, x, 40)
    assert clock.launched[-1] == 128


def test_of_two_configs_that_disagree_the_first_is_kept():
    clock = Clock(lambda block: block)
    with tuned(), pytest.warns(RuntimeWarning, match="none has a majority; BLOCK=64"):
        clock.autotune(library.double_one_block, (64, 32))[(1,)](torch.zeros(40), randn(40), 40)
    assert clock.launched[-1] == 64


def test_partial_sums_agree_by_their_total():
    clock, out = Clock(), torch.zeros(4)
    with tuned():
        clock.autotune(library.partial_totals, reset_to_zero=["out"])[over(64)](out, randn(64), 64)
    assert (clock.launched[-1], out.count_nonzero()) == (64, 1)


def test_configs_that_the_search_crowded_around_do_not_outvote_the_rest():
    space = listed_space({"BLOCK": block} for block in range(10))
    assert voting.weights([{"BLOCK": block} for block in (0, 1, 2, 5, 9)], space) == [1, 1, 2, 3.5, 2.5]


def test_an_authors_hooks_go_around_each_trial():
    seen = []
    hooks = {
        "pre_hook": lambda arguments, reset_only=False: seen.append("reset" if reset_only else "before"),
        "post_hook": lambda arguments, exception: seen.append("after"),
    }
    clock = Clock()
    with tuned():
        clock.autotune(library.add_into, **hooks)[over(9)](randn(9), randn(9), 9)
    assert seen.count("before") == seen.count("after") == len(clock.launched) - 1
    assert seen[-1] == "reset"


def test_with_no_memory_for_the_copies_it_says_so_and_leaves_the_call_to_triton(monkeypatch):
    def refuse(tensor):
        raise torch.OutOfMemoryError("out of memory")

    clock, out = Clock(), torch.ones(9)
    monkeypatch.setattr(torch.Tensor, "clone", refuse)
    with tuned() as summary, pytest.warns(RuntimeWarning, match="Triton's own .* no memory for copies"):
        clock.autotune(library.add_into)[over(9)](out, torch.ones(9), 9)
    assert (out.tolist(), clock.timed) == ([2] * 9, [])
    assert "1 by Triton" in str(summary)


def test_an_interrupt_leaves_the_arguments_as_they_were_and_blames_no_config():
    def interrupt(block):
        raise KeyboardInterrupt

    clock, out = Clock(), torch.ones(9)
    with pytest.raises(KeyboardInterrupt), tuned():
        Clock(interrupt).autotune(library.add_into)[over(9)](out, torch.ones(9), 9)
    with tuned():
        clock.autotune(library.add_into)[over(9)](out, torch.ones(9), 9)
    assert (out.tolist(), sorted(clock.timed)) == ([2] * 9, [16, 32, 64])


def test_a_config_that_kills_the_process_is_left_out_of_the_next_run():
    def run(clock):
        with tuned() as summary:
            clock.autotune(library.add_into)[over(9)](randn(9), randn(9), 9)
        return summary

    killer = Clock(lambda block: os._exit(9) if block == 16 else 1)
    process = multiprocessing.get_context("fork").Process(target=run, args=[killer])
    process.start()
    process.join()
    summary = run(clock := Clock())
    assert (process.exitcode, 16 in clock.launched, clock.launched[-1]) == (9, False, 64)
    assert "its process died" in str(summary)


def test_a_device_fault_names_its_config_and_blames_no_other(monkeypatch):
    def wait(trials):
        if 16 in clock.launched:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(tuning._Trials, "_wait", wait)
    clock = Clock()
    with pytest.raises(RuntimeError, match=r"BLOCK=16 .* left the GPU unusable .* run again"), tuned():
        clock.autotune(library.add_into)[over(9)](randn(9), randn(9), 9)
    clock = Clock()
    with tuned():
        clock.autotune(library.add_into)[over(9)](randn(9), randn(9), 9)
    assert sorted(clock.timed) == [32, 64]


def test_without_a_do_bench_the_devices_timer_times_and_then_races_the_best():
    clock, raced = Clock(), []

    def timer(rivals, rounds, reset):
        raced.append(len(rivals))
        samples = {}
        for name, call in rivals.items():
            reset()
            call()
            samples[name] = Samples([640 / clock.launched[-1]] * rounds)
        return samples

    kernel = triton.autotune(clock.configs(16, 32, 64), ["n"])(library.add_into)
    with standin(timer=timer), tk.triton.enabled("tune") as summary:
        kernel[over(64)](randn(64), randn(64), 64)
    (study,) = summary.studies
    assert (study.best_config["BLOCK"], study.best_cost, study.default_cost, raced[-1]) == (64, 10, 40, 3)


def test_the_tensors_and_their_copies_are_freed_with_no_help_from_the_collector(monkeypatch):
    def made_up_ms(block):
        if block == 32:
            raise RuntimeError("a config that fails")
        return block

    def clone(tensor):
        references.append(weakref.ref(copy := torch.clone(tensor)))
        return copy

    kernel, out = Clock(made_up_ms).autotune(library.add_into), randn(64)
    references = [weakref.ref(out)]
    monkeypatch.setattr(torch.Tensor, "clone", clone)
    gc.disable()
    try:
        with standin(records=False), tk.triton.enabled("tune"):
            kernel[over(64)](out, randn(64), 64)
            del out
            assert len(references) > 2
            assert [each for each in references if each() is not None] == []
    finally:
        gc.enable()


def test_tensors_inside_tuples_and_descriptors_are_found():
    first, second, third = torch.zeros(3, 16, 16)
    given = (first, (7, TensorDescriptor.from_tensor(second, [16, 16])), triton.reinterpret(third, tl.int32))
    found = {name: tensor.data_ptr() for name, tensor in calls.pointers("x", given)}
    assert found == {"x[0]": first.data_ptr(), "x[1][1]": second.data_ptr(), "x[2]": third.data_ptr()}


def test_the_search_leaves_no_trace_in_a_checkpointed_backward_pass():
    """Enough configs for the search's model, which must not draw from torch's generator or save tensors."""
    clock = Clock()
    configs = [config for warps in (1, 2, 4, 8) for config in clock.configs(16, 32, 64, 128, num_warps=warps)]
    forward, backward = (triton.autotune(configs, key, do_bench=clock)(library.add_into) for key in (["n"], []))

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            forward[over(9)](out := x.clone(), x, 9)
            return out

        @staticmethod
        def backward(ctx, gradient):
            backward[over(9)](out := gradient.clone(), gradient, 9)
            return out

    x, state = randn(9).requires_grad_(), torch.get_rng_state()
    with tuned(budget=12) as summary:
        torch.utils.checkpoint.checkpoint(lambda x: Double.apply(x).sin(), x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    assert torch.equal(torch.get_rng_state(), state)
    assert "keys tuned: 2; configs timed: 24 of 32" in str(summary)


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_is_tuned_and_then_captured_with_no_timing():
    kernel = triton.autotune(Clock().configs(128, 1024), ["n"])(library.add_into)
    out, x = torch.zeros(2**20, device="cuda"), torch.ones(2**20, device="cuda")
    with tk.triton.enabled("tune") as summary:
        kernel[over(2**20)](out, x, 2**20)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel[over(2**18)](out, x, 2**18)
    graph.replay()
    (study,) = summary.studies
    assert (study.device, out.sum().item()) == (torch.cuda.get_device_name(), 2**20 + 2**18)
