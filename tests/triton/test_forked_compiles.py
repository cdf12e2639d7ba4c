"""Live tuning compiles in forks of the program, and a compile that hangs or crashes costs only its config."""

import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from library import Clock, over
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor

import tkernels as tk
from tkernels.core.private import pending_compiles, triton_internals
from tkernels.core.processes import fork_process, forking
from tkernels.testing import execute
from tkernels.triton.summary import ServingSummary, Work
from tkernels.triton.watching import watching

pytestmark = [
    pytest.mark.usefixtures("tuning_dir"),
    pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*use of fork"),
]


class Assembler:
    """Notes which process assembles each config, which it knows by its warps. `faults` holds what happens instead."""

    def __init__(self, log):
        self.log, self.faults = log, {}
        log.touch()

    def warps(self, *, here):
        lines = [map(int, line.split()) for line in self.log.read_text().splitlines()]
        return sorted(warps for process, warps in lines if (process == os.getpid()) == here)


@pytest.fixture
def assembler(tmp_path, monkeypatch):
    def make_cubin(backend, source, metadata, options, capability):
        with assembler.log.open("a") as log:
            print(os.getpid(), options.num_warps, file=log)
        if options.num_warps in assembler.faults:
            assert os.getpid() != test_process, "the program has compiled a config that must be kept from it"
            assembler.faults[options.num_warps]()
        return real(backend, source, metadata, options, capability)

    assembler, real, test_process = Assembler(tmp_path / "assembled"), CUDABackend.make_cubin, os.getpid()
    monkeypatch.setattr(CUDABackend, "make_cubin", make_cubin)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(forking, "usable_processes", lambda ranks: 2)
    return assembler


def new_kernel(warps=(1, 2, 4)):
    """A closure with a heuristic. Each config has a block of its own, and the largest is the fastest."""
    step = tl.constexpr(1)

    @triton.heuristics({"EVEN": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0})
    @triton.jit
    def count(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, at * step, mask=EVEN | (at < n))

    clock = Clock()
    configs = [config for each in warps for config in clock.configs(16 * each, num_warps=each)]
    return triton.autotune(configs, [], do_bench=clock)(count)


def launch(kernel, n=100):
    out = torch.zeros(n, dtype=torch.int32)
    kernel[over(n)](out, n)
    assert out.tolist() == list(range(n))
    return kernel.best_config.num_warps


@contextmanager
def tuned(**options):
    with execute(), tk.triton.enabled("tune", **options) as summary:
        yield summary


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def fail():
    raise PTXASError("no registers")


@pytest.mark.parametrize("processes", [1, 2])
def test_each_config_is_compiled_once_in_a_fork_and_is_counted(assembler, monkeypatch, processes):
    monkeypatch.setattr(forking, "usable_processes", lambda ranks: processes)
    summary = ServingSummary()
    with watching(summary, "warn"), tuned(), pytest.warns(RuntimeWarning, match="compiled at run time"):
        assert launch(new_kernel()) == 4
    assert (assembler.warps(here=True), assembler.warps(here=False)) == ([], [1, 2, 4])
    (kernel,) = summary.kernels.values()
    assert (kernel.work.counts[Work.COMPILES], kernel.work.counts[Work.LAUNCHES]) == (3, 1)
    assert kernel.work.counts[Work.COMPILING_US] > 0


def test_two_configs_are_compiled_at_the_same_time(assembler):
    both = multiprocessing.get_context("fork").Barrier(2, timeout=60)
    assembler.faults = {1: both.wait, 2: both.wait}
    with tuned() as summary:
        launch(new_kernel((1, 2)))
    assert [trial.failure for trial in summary.studies[0].trials] == [None, None]


@pytest.mark.parametrize(("fault", "cause"), [(crash, "in the compiler, it crashed: Segm"), (fail, "no registers")])
def test_a_config_that_fails_in_the_compiler_is_never_compiled_by_the_program(assembler, fault, cause):
    assembler.faults[4] = fault
    kernel = new_kernel()
    with tuned() as summary:
        assert launch(kernel) == 2
    (failure,) = [trial.failure for trial in summary.studies[0].trials if trial.failure]
    assert cause in failure

    kernel.do_bench = lambda launch, quantiles: launch() or [1.0] * 3
    with execute(), triton_internals.autotuner_run(triton_internals.STAND_IN, None):
        launch(kernel)  # Triton's own autotuner passes over it too.
    assert (assembler.warps(here=True), assembler.warps(here=False)) == ([], [1, 2, 4])


def test_a_compile_that_hangs_is_killed(assembler, monkeypatch):
    with tuned(storage=str(assembler.log.with_name("first.journal"))):
        launch(new_kernel((1, 2)))  # With these in the cache, the short limit applies only to the one that hangs.
    monkeypatch.setattr(forking, "usable_processes", lambda ranks: 1)
    monkeypatch.setenv("TKERNELS_COMPILE_TIMEOUT", "3")
    assembler.faults[4] = signal.pause
    with tuned() as summary:
        assert launch(new_kernel()) == 2
    assert "in the compiler, it hung: no result after 3 s" in str(summary)
    assert assembler.warps(here=True) == []


def test_a_config_that_has_crashed_in_another_process_is_not_compiled_either(assembler, tuning_dir):
    assembler.faults[4] = crash
    storage = str(assembler.log.with_name("shared.journal"))
    for kernel in (new_kernel(), new_kernel()):
        for table in tuning_dir.glob("*.json"):
            table.unlink()
        with tuned(storage=storage):
            launch(kernel)
    with execute(), pytest.raises(PTXASError, match="it crashed"):
        kernel.fn[(1,)](torch.zeros(100, dtype=torch.int32), 100, BLOCK=64, num_warps=4, num_ctas=1, num_stages=3)
    assert (assembler.warps(here=True), assembler.warps(here=False)) == ([], [1, 2, 4])


def test_a_witness_that_crashes_is_replaced(assembler):
    assembler.faults[8] = crash
    with tuned(budget=1):
        assert launch(new_kernel((1, 2, 8))) == 1
    assert (assembler.warps(here=True), assembler.warps(here=False)) == ([], [1, 2, 8])


def test_a_warm_cache_needs_no_fork_and_nor_does_serving(assembler, monkeypatch, tuning_dir):
    with tuned():
        launch(new_kernel((1, 2)))
    monkeypatch.setattr(os, "fork", pytest.fail)
    with execute(), tk.triton.enabled():
        launch(new_kernel((1, 2)), 64)
    assert assembler.warps(here=True) == [1, 2]
    with tuned():
        launch(new_kernel((1, 2)), 64)


@pytest.mark.parametrize("forks", [0, 1])
def test_tuning_goes_on_when_no_more_processes_can_be_started(assembler, monkeypatch, forks):
    def fork():
        if next(allowed, None) is None:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return real_fork()

    real_fork, allowed = os.fork, iter(range(forks))
    monkeypatch.setattr(os, "fork", fork)
    with tuned():
        assert launch(new_kernel((1, 2))) == 2
    assert (assembler.warps(here=not forks), assembler.warps(here=bool(forks))) == ([1, 2], [])


def test_no_config_is_blamed_for_a_fork_that_dies_as_it_starts(assembler, monkeypatch):
    monkeypatch.setattr(fork_process, "_part_from_program", sys.exit)
    with tuned():
        assert launch(new_kernel((1, 2))) == 2
    assert assembler.warps(here=True) == [1, 2]


def test_a_hook_sets_each_configs_descriptor_and_a_fork_asks_nothing_of_the_driver(assembler, monkeypatch):
    def set_block(arguments):
        arguments["source"].block_shape = [arguments["BLOCK"]]

    def current_target():
        assert os.getpid() == test_process
        return target

    configs = [triton.Config({"BLOCK": 32 * warps}, num_warps=warps, pre_hook=set_block) for warps in (1, 2)]

    @triton.autotune(configs, [], do_bench=lambda launch, quantiles: launch() or 1.0)
    @triton.jit
    def copy(out, source, BLOCK: tl.constexpr):
        tl.static_assert(tl.target_info.is_cuda())
        start = tl.program_id(0) * BLOCK
        tl.store(out + start + tl.arange(0, BLOCK), source.load([start]))

    out, x, test_process = torch.zeros(128), torch.arange(128.0), os.getpid()
    with tuned():
        target = triton.runtime.driver.active.get_current_target()
        monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", current_target)
        copy[over(128)](out, TensorDescriptor.from_tensor(x, [4]))
    assert torch.equal(out, x)
    assert (assembler.warps(here=True), assembler.warps(here=False)) == ([], [1, 2])


def test_the_forks_keep_no_tensor_and_leave_no_process(assembler):
    forked, real_stop = [], forking.Fork.stop
    out = torch.zeros(100, dtype=torch.int32)
    reference = weakref.ref(out)
    gc.disable()
    try:
        with tuned(), triton_internals.replaced(forking.Fork, "stop", lambda f: forked.append(f._pid) or real_stop(f)):
            new_kernel((1, 2))[over(100)](out, 100)
            triton.runtime.driver.active.device.launches.clear()
            del out
            assert reference() is None
    finally:
        gc.enable()
    assert len(forked) == 2
    assert not any(map(is_alive, forked))


def test_another_threads_compile_is_noticed_before_a_fork(assembler):
    def make_ir(*args):
        has_begun.set()
        may_end.wait()
        raise LookupError

    def compile_slowly():
        with pytest.raises(LookupError):
            pending._compile(make_ir)

    kernel, has_begun, may_end = new_kernel(), threading.Event(), threading.Event()
    with execute():
        pending = pending_compiles.pending_compile(kernel, kernel.configs[0], (torch.zeros(9), 9), {"grid": (1,)})
    thread = threading.Thread(target=compile_slowly)
    thread.start()
    has_begun.wait()
    was_compiling = pending_compiles.is_another_thread_compiling()
    may_end.set()
    thread.join()
    assert (was_compiling, pending_compiles.is_another_thread_compiling()) == (True, False)


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("TKERNELS_COMPILE_TIMEOUT", text)
    with pytest.raises(ValueError, match="TKERNELS_COMPILE_TIMEOUT must be from 0"):
        tk.triton.enable("tune")


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.ecosystem
def test_a_fork_runs_none_of_the_programs_handlers_and_dies_with_it(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "LOCAL_WORLD_SIZE": "1024"}  # One fork at a time.
    command = [sys.executable, str(Path(__file__).with_name("programs") / "trainer.py")]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as program:
        try:
            first_fork, _ = map(int, program.stdout.readline().split())
            os.kill(first_fork, signal.SIGTERM)
            assert len([int(process) for process in program.stdout.readline().split()]) == 2
        finally:
            program.kill()
        # The pipe closes only when both forks and both of their assemblers have ended.
        assert program.communicate(timeout=60)[0] == ""
