"""Which config a call of another library's kernel gets."""

import gc
import importlib.util
import json
import re
import threading
import weakref
from pathlib import Path

import library
import pytest
import torch
import triton
from library import Clock, over, randn
from triton.runtime import Autotuner

import tkernels as tk
from tkernels.core.private import autotuner_internals
from tkernels.core.private import triton_internals as internals
from tkernels.core.tables.lookup import TableWarning
from tkernels.testing import execute, simulate
from tkernels.triton.summary import Source

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def add(kernel, n, dtype=torch.float32):
    """The block that ran."""
    out, x = torch.ones(n, dtype=dtype), randn(n, dtype=dtype)
    kernel[over(n)](out, x, n)
    assert torch.equal(out, 1 + x)
    while not isinstance(kernel, Autotuner):
        kernel = kernel.fn
    return kernel.best_config.kwargs["BLOCK"]


def tune(kernel, *sizes, **options):
    with simulate(), tk.triton.enabled("tune", **options) as summary:
        for n in sizes:
            add(kernel, n)
    return summary


def calls_of(summary):
    (kernel,) = summary.kernels.values()
    return {source.name: kernel.calls[source] for source in Source if kernel.calls[source]}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_a_key_is_tuned_once_and_then_served_to_its_bucket_and_its_neighbours(tuning_dir):
    clock = Clock()
    kernel = clock.autotune(library.add_into)
    assert str(tune(kernel, 60, 62, 60)).splitlines() == [
        "library.add_into",
        "  keys tuned: 1; configs timed: 3 of 3; gain over its first config: 4.00x on interpreter",
        "  checks of a borrowed config: 1",
        "  calls served: 3 by an entry, 0 by a neighbour, 0 by Triton",
    ]
    (entry,) = json.loads((tuning_dir / "interpreter.table.json").read_text())["entries"]
    assert entry["key"] == {"n": 64, "out": "float32", "x": "float32", "multiples-of-16": "none"}
    stored = files_in(tuning_dir)
    with simulate(), tk.triton.enabled() as summary:
        assert [add(kernel, n) for n in (70, 70, 300)] == [64, 64, 64]
        assert add(kernel, 64, torch.float64) == 16
    assert calls_of(summary) == {"ENTRY": 2, "NEIGHBOUR": 1, "TRITON": 1}
    assert (sorted(clock.timed), files_in(tuning_dir)) == ([16, 32, 64], stored)


def test_an_entry_serves_only_its_own_device_and_the_compiled_kernel_has_its_config():
    kernel = Clock().autotune(library.add_into)
    tune(kernel, 64)
    with tk.triton.enabled("error"), execute(), pytest.raises(RuntimeError, match=r"add_into with n=64 .* stand-in"):
        add(kernel, 64)
    with tk.triton.enabled("tune"), execute():
        add(kernel, 64)
    with execute() as run, tk.triton.enabled("error"):
        add(kernel, 64)
    assert [launch.arguments["BLOCK"] for launch in run.launches] == [64]


def test_triton_is_left_as_it_was_in_whatever_order_blocks_end():
    own, kernel = Autotuner.run, Clock().autotune(library.add_into)
    tune(kernel, 64)
    with simulate():
        tk.triton.enable()
        with tk.triton.enabled("error"):
            pass
        assert add(kernel, 300) == 64
    with simulate():
        assert add(kernel, 64) == 64
        tk.triton.disable()
        assert add(kernel, 64) == 16
    assert (Autotuner.run, kernel.cache) == (own, {})


def test_subclasses_heuristics_and_other_threads_are_served():
    class Counting(Autotuner):
        def run(self, *args, **kwargs):
            self.was_run = True
            return super().run(*args, **kwargs)

    clock, blocks = Clock(), []
    inner = triton.heuristics({"n": lambda arguments: len(arguments["x"])})(library.add_into)
    kernel = Counting(inner, inner.arg_names, clock.configs(16, 64), [], None, None, do_bench=clock)
    out = torch.ones(40)
    with simulate(), tk.triton.enabled("tune"):
        thread = threading.Thread(target=lambda: blocks.append(kernel[over(40)](out, x=torch.ones(40))))
        thread.start()
        thread.join()
    assert (len(blocks), kernel.was_run, clock.launched[-1], out.tolist()) == (1, True, 64, [2] * 40)


def test_pruning_runs_for_each_exact_key_and_one_entry_serves_them_all():
    pruned_for = []

    def dividing(configs, arguments, **_):
        pruned_for.append(arguments["n"])
        return [config for config in configs if (arguments["n"] % config.kwargs["BLOCK"] == 0) != (config == odd)]

    clock = Clock()
    kernel = clock.autotune(library.add_into, (32, 64, 128), prune_configs_by={"early_config_prune": dividing})
    odd = kernel.configs[-1]  # Legal only where it does not divide.
    tune(kernel, 128, 144)
    with simulate(), tk.triton.enabled("error"):
        pruned_for.clear()
        assert [add(kernel, n) for n in (128, 144, 128)] == [64, 128, 64]
    assert pruned_for == [128, 144]
    tune(kernel, 144, 128)
    assert sorted(clock.timed) == [32, 64, 128]


@pytest.mark.parametrize("block", [execute, simulate])
def test_a_config_that_does_not_compile_for_a_call_gives_way_to_the_next(block):
    clock = Clock()
    kernel = clock.autotune(library.fill_at_most, (16, 32, 64, 128))
    with block(), tk.triton.enabled("tune") as summary:
        for largest in (64, 32, 64):
            kernel[over(64)](out := torch.zeros(64), 64, largest)
            assert (clock.launched[-1], out.sum()) == (largest, 64)
    assert re.search(r"rejected BLOCK=128 .* at n=64: .*too large", str(summary))


def test_the_budget_holds_and_an_edited_list_costs_only_what_is_new():
    clock = Clock()
    assert "configs timed: 2 of 3" in str(tune(clock.autotune(library.add_into), 64, budget=2))
    tune(clock.autotune(library.add_into), 64)
    assert sorted(clock.timed) == [16, 32, 64]
    kernel = clock.autotune(library.add_into, (128, 16, 32))
    assert "configs timed: 1 of 3" in str(tune(kernel, 64))
    assert kernel.best_config.kwargs == {"BLOCK": 128}


def test_a_committed_table_needs_no_journal(tuning_dir):
    clock = Clock()
    tune(clock.autotune(library.add_into), 64)
    (tuning_dir / "studies.journal").unlink()
    clock.timed.clear()
    assert calls_of(tune(clock.autotune(library.add_into), 64)) == {"ENTRY": 1}
    assert not clock.timed


def loaded(path, source):
    path.parent.mkdir()
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return Clock().autotune(module.add_into)


def test_entries_follow_a_kernel_that_moves_and_are_borrowed_when_it_changes(tmp_path):
    source = Path(library.__file__).read_text()
    tune(loaded(tmp_path / "1/first.py", source), 64)
    with simulate(), tk.triton.enabled("error") as summary:
        assert add(loaded(tmp_path / "2/moved.py", f"# A comment.\n{source}"), 64) == 64
    assert "checks" not in str(summary)
    edited = loaded(tmp_path / "3/first.py", source.replace("out + at, tl.load(out", "at + out, tl.load(out"))
    with simulate(), tk.triton.enabled() as summary:
        assert add(edited, 64) == 64
    assert "checks of a borrowed config: 1" in str(summary)
    with simulate(), tk.triton.enabled("error"), pytest.raises(RuntimeError, match="it has no entry"):
        add(edited, 64)


def test_two_autotuners_over_one_function_and_the_kernels_of_a_factory_keep_entries_of_their_own():
    def make(slowest):
        inner = triton.heuristics({"n": lambda arguments: arguments["n"] + 0 * slowest})(library.add_into)
        return Clock(lambda block: 9 if block == slowest else block / 64).autotune(inner, (16, 32))

    narrow, wide = (Clock().autotune(library.add_into, blocks) for blocks in ((16, 32), (16, 32, 64)))
    kernels = [narrow, wide, make(16), make(32)]
    for on_miss in ("tune", "error"):
        with simulate(), tk.triton.enabled(on_miss) as summary:
            for kernel in kernels:
                kernel[over(64)](torch.ones(64), randn(64), n=64)
        assert [kernel.best_config.kwargs["BLOCK"] for kernel in kernels] == [32, 64, 32, 16]
        assert "checks" not in str(summary)


@pytest.mark.filterwarnings("error")
def test_a_pruner_may_make_configs_of_its_own():
    def fitted(configs, arguments, **_):
        return clock.configs(*(triton.next_power_of_2(arguments["n"]) // parts for parts in (1, 2)))

    clock = Clock()
    kernel = clock.autotune(library.add_into, (2, 4), prune_configs_by={"early_config_prune": fitted})
    tune(kernel, 64, 256)
    with simulate(), tk.triton.enabled("error"):
        assert [add(kernel, n) for n in (64, 256)] == [64, 256]


@pytest.mark.parametrize("wraps_first", [False, True])
def test_a_librarys_wrapper_of_run_sees_every_call_and_outlasts_the_block(wraps_first, monkeypatch):
    def wrap():
        inner = Autotuner.run
        monkeypatch.setattr(Autotuner, "run", lambda *args, **kwargs: seen.append(1) or inner(*args, **kwargs))
        return Autotuner.run

    seen, kernel = [], Clock().autotune(library.add_into)
    monkeypatch.setattr(Autotuner, "run", Autotuner.run)
    tune(kernel, 64)
    wrapper = wrap() if wraps_first else None
    for _ in range(2):
        with simulate(), tk.triton.enabled("error"):
            wrapper = wrapper or wrap()
            assert [add(kernel, 64), add(kernel, 64)] == [64, 64]
        assert Autotuner.run is wrapper
    assert len(seen) == 4


def test_a_pruner_may_need_what_a_wrapper_of_run_adds(monkeypatch):
    inner, clock = Autotuner.run, Clock()
    monkeypatch.setattr(Autotuner, "run", lambda *args, **kwargs: inner(*args, **kwargs, n=64))
    kernel = clock.autotune(
        library.add_into, prune_configs_by={"early_config_prune": lambda configs, _, n, **__: configs}
    )
    with simulate(), internals.autotuner_run(internals.STAND_IN, None), tk.triton.enabled():  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match="preparing the call raised TypeError"):
            kernel[over(64)](torch.zeros(64), randn(64))
    assert clock.launched[-1] == 64


def test_a_config_that_the_program_has_removed_is_not_served_again():
    clock = Clock()
    kernel = clock.autotune(library.add_into)
    tune(kernel, 64)
    with simulate(), tk.triton.enabled():
        assert add(kernel, 64) == 64
        kernel.configs = clock.configs(16, 32)
        assert add(kernel, 64) == 32


def test_a_tuner_that_the_program_drops_is_freed():
    kernel = Clock().autotune(library.add_into)
    with simulate(), tk.triton.enabled("tune"):
        add(kernel, 64)
        reference = weakref.ref(kernel)
        del kernel
        gc.collect()
        assert reference() is None


def test_a_warmup_under_heuristics_compiles_the_stored_config_and_times_nothing():
    clock = Clock()
    kernel = triton.heuristics({"n": lambda arguments: 64})(clock.autotune(library.add_into))
    with execute() as run, internals.autotuner_run(internals.STAND_IN, None):
        with tk.triton.enabled("tune"):
            kernel[over(64)](torch.ones(64), randn(64))
        clock.timed.clear()
        run.launches.clear()
        with tk.triton.enabled("error"):
            compiled = kernel.warmup(torch.float32, torch.float32, grid=(1,))
    assert (list(compiled.src.constants.values()), clock.timed, run.launches) == ([64], set(), [])


@pytest.mark.parametrize(("on_miss", "block"), [("nearest", 16), ("tune", 64)])
def test_a_corrupt_table_costs_one_warning_and_is_left_alone(tuning_dir, on_miss, block):
    tuning_dir.mkdir()
    (table := tuning_dir / "interpreter.table.json").write_text("<<<<<<< HEAD")
    kernel = Clock().autotune(library.add_into)
    with simulate(), tk.triton.enabled(on_miss), pytest.warns(TableWarning, match="merge conflict") as caught:
        assert [add(kernel, n) for n in (64, 256)] == [block, block]
    assert (len(caught), table.read_text()) == (1, "<<<<<<< HEAD")


def test_what_triton_has_chosen_already_is_recognised():
    clock, x = Clock(), torch.ones(64)
    kernel, arguments = clock.autotune(library.add_into), {"out": x, "x": x, "n": 64, "grid": None}
    with simulate(), internals.autotuner_run(internals.STAND_IN, None), tk.triton.enabled() as summary:
        assert not autotuner_internals.has_cached_choice(kernel, arguments)
        kernel[over(64)](x, x, 64)
    assert autotuner_internals.has_cached_choice(kernel, arguments)
    assert (clock.timed, calls_of(summary)) == ({16, 32, 64}, {"TRITON": 1})


def test_with_neither_a_gpu_nor_a_do_bench_nothing_is_tuned(tuning_dir):
    kernel = triton.autotune(Clock().configs(16, 32), ["n"])(library.add_into)
    with pytest.warns(RuntimeWarning, match="no GPU, and the kernel has no do_bench") as caught:
        summary = tune(kernel, 64, 256)
    assert (len(caught), calls_of(summary), tuning_dir.exists()) == (1, {"TRITON": 2}, False)


@pytest.mark.parametrize(
    "options", [{"on_miss": "near"}, {"budget": 0}, {"budget": 2.5}, {"seed": -1}, {"trust": "no"}]
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tk.triton.enable(**options)


@pytest.mark.ecosystem
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_kernel_in_a_custom_op_is_tuned_and_served_under_torch_compile():
    kernel = Clock().autotune(library.add_into)

    @torch.library.custom_op("tkernels_tests::add_into", mutates_args=["out"])
    def add_into(out: torch.Tensor, x: torch.Tensor) -> None:
        kernel[over(64)](out, x, 64)

    compiled, out = (
        torch.compile(lambda out: add_into(out, out.cos()), backend="eager", fullgraph=True),
        torch.zeros(64),
    )
    with execute(), tk.triton.enabled("tune") as summary:
        compiled(out)
    assert (out.tolist(), calls_of(summary)) == ([1] * 64, {"ENTRY": 1})
