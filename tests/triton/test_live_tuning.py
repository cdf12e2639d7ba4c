"""Tuning on a live program's own arguments: they end as after one launch, and no wrong config wins."""

import gc
import multiprocessing
import os
import warnings
import weakref
from contextlib import contextmanager

import library
import pytest
import torch
import triton
import triton.language as tl
from library import Clock, over, randn
from triton.tools.tensor_descriptor import TensorDescriptor

import tkernels as tk
from tkernels.core.measuring.timers import Samples
from tkernels.core.processes.imports import import_apart
from tkernels.testing import execute, simulate, standin
from tkernels.triton import calls
from tkernels.triton.trials import snapshot, stack_limit
from tkernels.triton.trials.launches import DeviceLost, Trials

pytestmark = [
    pytest.mark.usefixtures("tuning_dir"),
    pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*use of fork"),
]


@contextmanager
def tuned(**options):
    with simulate(), tk.triton.enabled("tune", **options) as summary:
        yield summary


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("options", [{}, {"reset_to_zero": ["out"]}, {"restore_value": ["out"]}])
def test_views_and_aliases_end_as_after_one_launch(options, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 64)
    kernel, base = Clock().autotune(library.add_into, **options), randn(200)
    expected = base.clone()
    expected[3:43] *= 2
    expected[50:150] += base[0]
    with tuned() as summary:
        kernel[over(40)](base[3:43], base[3:43], 40)
        kernel[over(100)](base[50:150], base[:1].repeat(100), 100)
    assert torch.equal(base, expected)
    assert (base._version, len(summary.studies)) == (0, 2)


@pytest.mark.parametrize("block", [execute, simulate])
def test_what_another_thread_writes_beside_the_views_stays(block):
    """The kernel's output and input are columns of two buffers, and a loader fills the other columns."""

    def do_bench(launch, quantiles):
        outs[:, 1] += 1
        xs[:, 1] += 1
        loads.append(launch())
        return 1.0

    @triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], [], do_bench=do_bench)
    @triton.jit
    def add_column(out, x, BLOCK: tl.constexpr):
        at = 2 * (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
        tl.store(out + at, tl.load(out + at) + tl.load(x + at))

    outs, xs, loads = torch.zeros(64, 2), torch.stack([randn(64), torch.zeros(64)], 1), []
    with block(), tk.triton.enabled("tune"):
        add_column[over(64)](outs[:, 0], xs[:, 0])
    assert torch.equal(outs[:, 0], randn(64))
    assert outs[:, 1].tolist() == xs[:, 1].tolist() == [len(loads)] * 64


def test_only_what_is_written_is_copied_and_overlapping_views_once(monkeypatch):
    def bytes_copied(tensors):
        pieces = snapshot.Snapshot(dict(enumerate(tensors))).chunks
        return sum(
            {each.saved.untyped_storage().data_ptr(): each.saved.untyped_storage().nbytes() for each in pieces}.values()
        )

    whole = torch.zeros(8, 96)
    for views in (whole.chunk(3, 1), (whole, whole.t()), (whole[:6], whole[2:]), (whole[:, :64], whole[:, 32:])):
        assert bytes_copied(views) == whole.nbytes
    assert bytes_copied([whole[0, :1].expand(999)]) == 4

    copied, add = set(), snapshot.Snapshot.add
    monkeypatch.setattr(snapshot.Snapshot, "add", lambda self, tensors: copied.update(tensors) or add(self, tensors))
    with execute(), tk.triton.enabled("tune"):
        Clock().autotune(library.add_into)[over(64)](randn(64), randn(64), 64)
    assert copied == {"out"}


def test_what_a_configs_hook_writes_is_put_back_too():
    def count(arguments):
        arguments["x"][-1] += 1

    configs = [triton.Config({"BLOCK": block}, pre_hook=count) for block in (16, 32)]
    kernel = triton.autotune(configs, ["n"], do_bench=lambda launch, quantiles: launch() or 1.0)(library.add_into)
    out, x = torch.zeros(9), torch.arange(10.0)
    with execute(), tk.triton.enabled("tune"):
        kernel[over(9)](out, x, 9)
    assert x.tolist() == [*range(9), 10]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_an_accumulator_is_added_to_once_and_rounding_rejects_nothing(dtype):
    x, out = randn(90, dtype=dtype), torch.full((1,), 5, dtype=dtype)
    with torch.inference_mode(), tuned():
        Clock().autotune(library.total)[over(90)](out, x, 90)
    torch.testing.assert_close(out[0], 5 + x.sum(), atol=0.05, rtol=0)


def test_an_index_that_the_kernel_advances_is_put_back_before_every_launch():
    clock, queue, length = Clock(), torch.zeros(40, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with tuned() as summary, pytest.warns(RuntimeWarning, match="not compared.* queue differs between two launches"):
        clock.autotune(library.append)[over(40)](queue, length, 40)
    assert (sorted(queue.tolist()), length.item(), clock.launched[-1]) == ([*range(40)], 40, 64)
    assert "rejected" not in str(summary)


def test_an_authors_hooks_go_around_each_trial():
    seen = []
    hooks = {
        "pre_hook": lambda arguments, reset_only=False: seen.append("reset" if reset_only else "before"),
        "post_hook": lambda arguments, exception: seen.append("after"),
    }
    clock = Clock()
    with tuned():
        clock.autotune(library.add_into, **hooks)[over(9)](randn(9), randn(9), 9)
    assert seen[:-1] == ["before", "after"] * (len(seen) // 2) != []
    assert seen[-1] == "reset"


def test_with_no_memory_for_the_copies_it_says_so_and_leaves_the_call_to_triton(monkeypatch):
    def refuse(tensor):
        raise torch.OutOfMemoryError("out of memory")

    clock, out = Clock(), torch.ones(9)
    monkeypatch.setattr(torch.Tensor, "clone", refuse)
    with tuned() as summary, pytest.warns(RuntimeWarning, match="Triton's own .* no memory for copies"):
        clock.autotune(library.add_into)[over(9)](out, torch.ones(9), 9)
    assert (out.tolist(), clock.timed) == ([2] * 9, set())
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


def test_a_config_that_twice_kills_the_process_is_left_out_of_the_next_run():
    def run(clock):
        with tuned() as summary:
            clock.autotune(library.add_into, (16, 64))[over(9)](randn(9), randn(9), 9)
        return summary

    killer = Clock(lambda block: os._exit(9) if block == 16 else 1)
    for _ in range(2):
        process = multiprocessing.get_context("fork").Process(target=run, args=[killer])
        process.start()
        process.join()
        assert process.exitcode == 9
    summary = run(clock := Clock())
    assert (set(clock.launched), "its process died" in str(summary)) == ({64}, True)


def test_a_device_fault_names_its_config_and_blames_no_other(monkeypatch):
    def synchronize(trials):
        if 16 in clock.timed:
            raise DeviceLost("the GPU is unusable (an illegal memory access)")

    monkeypatch.setattr(Trials, "_wait", synchronize)
    for _ in range(2):
        clock = Clock()
        with pytest.raises(RuntimeError, match=r"the trial of BLOCK=16 .* is unusable .* run again"), tuned():
            clock.autotune(library.add_into)[over(9)](randn(9), randn(9), 9)
    clock = Clock()
    with tuned():
        clock.autotune(library.add_into)[over(9)](randn(9), randn(9), 9)
    assert clock.timed == {32, 64}


def test_a_key_whose_best_config_lacked_disk_is_tuned_again():
    def made_up_ms(block):
        if block == 64:
            raise RuntimeError("ptxas: No space left on device")
        return 1 / block

    for clock, best in ((Clock(made_up_ms), 32), (Clock(), 64)):
        with tuned():
            clock.autotune(library.add_into)[over(9)](randn(9), randn(9), 9)
        assert clock.launched[-1] == best


def test_a_do_bench_gets_true_times_a_race_and_every_launch_but_the_programs(monkeypatch):
    """A launch takes BLOCK microseconds and a copy 100. BLOCK=32 is lucky in its trial."""

    def spend(us):
        now["us"] += us

    def do_bench(launch, quantiles):
        now.update(us=0, is_inside=True)
        launch()
        now["is_inside"] = False
        is_lucky = kernel.best_config.kwargs["BLOCK"] == 32 and now.pop("luck", False)
        return [(now["us"] - 31 * is_lucky) / 1e3] * 3

    def launch(recorded):
        outside.extend([] if now["is_inside"] else [recorded.arguments["BLOCK"]])
        spend(recorded.arguments["BLOCK"])
        run_launch(recorded)

    now, outside, copy = {"luck": True}, [], torch.Tensor.copy_
    configs = [triton.Config({"BLOCK": block}) for block in (64, 32, 16)]
    kernel = triton.autotune(configs, ["n"], do_bench=do_bench)(library.add_into)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: spend(100) or copy(*args))
    with execute() as run, tk.triton.enabled("tune") as summary:
        run_launch, run.launch = run.launch, launch
        kernel[over(64)](randn(64), randn(64), 64)
    (study,) = summary.studies
    assert sorted(trial.cost for trial in study.trials) == [1, 16, 64]
    assert (study.best_config["BLOCK"], study.best_cost, study.default_cost, outside) == (16, 16, 64, [16])


@pytest.mark.parametrize(("rival_ms", "spread_ms", "winner"), [(0.99, 0, 16), (0.9, 0, 32), (0.9, 0.1, 16)])
def test_the_first_config_stays_unless_another_beats_the_noise(rival_ms, spread_ms, winner):
    def do_bench(launch, quantiles):
        launch()
        ms = {16: 1.0, 32: rival_ms}[kernel.best_config.kwargs["BLOCK"]]
        return [ms, ms - spread_ms, ms + spread_ms]

    kernel = triton.autotune(Clock().configs(16, 32), ["n"], do_bench=do_bench)(library.add_into)
    with tuned():
        kernel[over(9)](randn(9), randn(9), 9)
    assert kernel.best_config.kwargs["BLOCK"] == winner


def test_the_stack_that_a_losing_config_grew_is_given_back(monkeypatch):
    class Driver:
        limit = 1024

        def cuCtxGetLimit(self, size, which):
            size._obj.value = self.limit

        def cuCtxSetLimit(self, which, size):
            self.limit = size.value

    def spill(arguments):
        driver.limit = 16_384 if arguments["BLOCK"] == 16 else driver.limit
        limits.add(driver.limit)

    driver, limits, clock = Driver(), set(), Clock()
    monkeypatch.setattr(stack_limit, "_driver", lambda: driver)
    kernel = clock.autotune(library.add_into, pre_hook=lambda arguments, reset_only=False: spill(arguments))
    for on_miss, n in (("tune", 64), ("nearest", 100)):
        limits.clear()
        with simulate(), tk.triton.enabled(on_miss):
            kernel[over(n)](randn(n), randn(n), n)
        assert (max(limits), driver.limit) == (16_384, 1024)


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


@triton.jit
def products(out, x, n, BLOCK: tl.constexpr):
    """With a large block and many stages it needs more shared memory than there is."""
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(n):
        total = tl.dot(tl.load(x + step * BLOCK * BLOCK + at), tl.load(x + (step + 7) * BLOCK * BLOCK + at), total)
    tl.store(out + at, total)


@pytest.mark.parametrize("kind", ["a failing do_bench", "a static assert", "too much shared memory", "no verdict"])
def test_the_tensors_and_their_copies_are_freed_with_no_help_from_the_collector(monkeypatch, kind):
    def made_up_ms(block):
        if block == 32 and kind == "a failing do_bench":
            raise RuntimeError("a config that fails")
        return block

    def watched(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def call():
        clock, out = Clock(made_up_ms), watched(torch.zeros(2**14))
        if kind == "too much shared memory":
            configs = [*clock.configs(16), *clock.configs(128, num_stages=8)]
            triton.autotune(configs, ["n"], do_bench=clock)(products)[(1,)](out, torch.zeros(2**21).half(), 16)
        elif kind == "a static assert":
            clock.autotune(library.fill_at_most)[over(64)](out, 64, 32)
        else:
            clock.autotune(library.double_one_block)[(1,)](out, watched(randn(64)), 64)

    storages = []
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: watched(torch.clone(tensor)))
    gc.disable()
    try:
        with execute() if kind == "no verdict" else standin(records=False) as gpu, tk.triton.enabled("tune"):
            with warnings.catch_warnings(action="ignore"):
                call()
            gpu.launches.clear()
            assert len(storages) > 1
            assert [each for each in storages if each() is not None] == []
    finally:
        gc.enable()


def test_a_module_that_keeps_an_exception_from_its_import_keeps_no_callers_tensor(tmp_path, monkeypatch):
    def call():
        tensor = torch.zeros(1)
        import_apart("keeps_an_error")
        return weakref.ref(tensor)

    (tmp_path / "keeps_an_error.py").write_text("try:\n    1 / 0\nexcept Exception as error:\n    kept = error\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert call()() is None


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
    out, x = torch.zeros(2**20, device="cuda"), randn(2**20).cuda()
    with tk.triton.enabled("tune") as summary:
        kernel[over(2**20)](out, x, 2**20)
    with tk.triton.enabled(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[over(2**20)](out, x, 2**20)
    graph.replay()
    (study,) = summary.studies
    assert (study.device, torch.equal(out, 2 * x)) == (torch.cuda.get_device_name(), True)
