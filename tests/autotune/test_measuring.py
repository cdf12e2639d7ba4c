"""The measuring path from end to end, in real workers. The GPU is simulated and its times are made up."""

import json
import os
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers.pages import unpacked_html
from helpers.sample_ops import MODEL, add_one, pretend_gpu
from typer.testing import CliRunner

import tkernels as tk
from tkernels import ops
from tkernels.autotune.measuring import compilers, trials
from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.measuring.racing import is_faster
from tkernels.autotune.measuring.timing import verdict_of
from tkernels.autotune.measuring.workers import Worker
from tkernels.bridge.registry import registry, reload_tables
from tkernels.cli import build_app
from tkernels.core.measuring.noise import Time
from tkernels.core.measuring.timers import Samples
from tkernels.core.tables import table_files
from tkernels.perf.measuring import bench, runner
from tkernels.perf.results import Results
from tkernels.testing import standin

BEST, DEFAULT = {"BLOCK": 256, "num_warps": 4}, {"BLOCK": 64, "num_warps": 4}


def tuned_on_pretend_gpu(folder, sizes, script, cores, **options):
    (folder / "script.json").write_text(json.dumps(script))
    with pytest.MonkeyPatch.context() as patch, pretend_gpu() as gpu:
        patch.setenv("PRETEND_GPU", str(folder))
        patch.setenv("TKERNELS_TUNING_DIR", str(folder))
        patch.setitem(registry, add_one.name, add_one)
        patch.setattr(compilers, "usable_cores", lambda: cores)
        reload_tables()
        before = tk.explain(add_one, torch.arange(sizes[0], dtype=torch.int32))
        studies = list(tk.autotune.tune([(add_one, {"n": size}) for size in sizes], **options))
        log = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
        launched = {}
        for size in filter(lambda size: size > 0, sizes):
            gpu.launches.clear()
            x = torch.arange(size, dtype=torch.int32)
            assert torch.equal(add_one(x), x + 1)
            launched[size] = [launch.arguments["BLOCK"] for launch in gpu.launches]
    reload_tables()
    entries = table_files.read_table(table_files.table_path(folder, MODEL))
    return SimpleNamespace(before=before, studies=studies, log=log, launched=launched, entries=entries)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A key that Triton wins, one with no inputs, one that torch wins on the device and one that it wins overall."""
    script = {"torch": {"16": (8, 60), "8": (50, 15)}}
    return tuned_on_pretend_gpu(tmp_path_factory.mktemp("sound"), [32, -1, 16, 8], script, cores=3, budget=8)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    faults = {16: "skips", 32: "hangs", 256: "spoils", 512: "crashes", 1024: "faults", 2048: "raises"}
    call = Worker.call

    def patient_unless_it_hangs(worker, timeout, function, *args):
        """So that no outcome depends on how busy the machine is."""
        hangs = function is trials.measure and faults.get(args[0]["BLOCK"]) == "hangs"
        return call(worker, timeout if hangs else 600, function, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "call", patient_unless_it_hangs)
        return tuned_on_pretend_gpu(tmp_path_factory.mktemp("faulty"), [32], {"faults": faults}, 1, budget=8, timeout=1)


def events(run, name):
    return [event for event in run.log if event["event"] == name]


def test_a_tuned_entry_changes_the_config_of_the_next_launch(sound):
    assert sound.before.config == DEFAULT
    assert sound.launched[32] == [BEST["BLOCK"]]


def test_the_entry_holds_the_final_times(sound):
    entry = next(entry for entry in sound.entries if entry.key == {"n": 32})
    assert (entry.kind, entry.device, entry.config, entry.winner) == ("measured", MODEL, BEST, "triton")
    assert (entry.tuned_us, entry.default_us, entry.torch_us) == (10, 14, 50)


def test_torch_takes_the_calls_that_it_wins_in_device_or_wall_time(sound):
    assert [study.winner for study in sound.studies[2:]] == ["torch", "torch"]
    assert sound.launched[16] == sound.launched[8] == []


def test_a_key_that_fails_is_reported_and_the_rest_go_on(sound):
    assert [study.failure is None for study in sound.studies] == [True, False, True, True]
    assert "RuntimeError" in sound.studies[1].failure
    assert sorted(entry.key["n"] for entry in sound.entries) == [8, 16, 32]


def test_the_default_and_the_nearest_tuned_config_go_first(sound):
    assert [trial.config for trial in sound.studies[2].trials[:2]] == [DEFAULT, BEST]


def test_one_worker_serves_every_key_and_both_ends_of_its_bucket(sound):
    assert list(dict.fromkeys(event["n"] for event in events(sound, "inputs")))[:3] == [32, 23, 45]
    assert len({event["pid"] for event in events(sound, "inputs") + events(sound, "timed")} - {os.getpid()}) == 1


def test_another_process_compiles_ahead(sound):
    compiling = {event["pid"] for event in events(sound, "launcher") if event["device"] == "stand-in sm_90"}
    assert compiling
    assert events(sound, "timed")[0]["pid"] not in compiling


def test_slow_configs_are_cut_and_the_finalists_race_the_default_and_torch(sound):
    timed = events(sound, "timed")

    def blocks(rounds):
        return {event["config"] and event["config"]["BLOCK"] for event in timed if event["rounds"] == rounds}

    assert 16 in blocks(trials.FIRST_ROUNDS) - blocks(trials.FURTHER_ROUNDS)
    assert blocks(trials.FINAL_ROUNDS) == {128, 256, 512, DEFAULT["BLOCK"], None}


@pytest.mark.parametrize(
    ("block", "failure"),
    [
        (16, "a wrong result: the result differs in 1 of 32 elements"),
        (32, "it hung: no result after 1 s"),
        (256, "a wrong result: the argument x is not in mutates=, but after the call it differs in 31"),
        (512, "it crashed: Killed"),
        (1024, "a device fault: RuntimeError: an illegal memory access"),
        (2048, "RuntimeError: an illegal memory access"),
    ],
)
def test_a_misbehaving_config_costs_one_trial_and_is_never_timed(faulty, block, failure):
    (trial,) = [trial for trial in faulty.studies[0].trials if trial.config["BLOCK"] == block]
    assert trial.cost is None
    assert trial.failure.startswith(failure)
    assert block not in [event["config"]["BLOCK"] for event in events(faulty, "timed") if event["config"]]


def test_the_best_sound_config_wins_and_only_lost_workers_are_replaced(faulty):
    assert faulty.launched[32] == [128]
    workers = {event["pid"] for event in events(faulty, "inputs")}
    assert len(workers) == 4
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(("torch_wall_us", "winner"), [(35, "torch"), (45, "triton")])
def test_the_verdict_counts_the_wrapper_and_a_length_that_is_new(torch_wall_us, winner, monkeypatch):
    """The kernel takes 10 us, the wrapper 10 more, and planning a call that no replay serves another 20."""
    op, spent = ops.index_select, []

    def charging(function, us):
        return lambda *args, **kwargs: spent.append(us) or function(*args, **kwargs)

    def timer(calls, rounds):
        samples = {trials.TORCH: Samples([20] * rounds, [torch_wall_us] * rounds), "config": Samples([10] * rounds)}
        for _ in range(rounds):
            spent.clear()
            calls["config"]()
            samples["config"].wall_us.append(10 + sum(spent))
        return samples

    args = (torch.ones(64, 8), 0, torch.arange(32), False)
    config = op.default_for(op.key(*args)) | {"num_warps": 2}
    monkeypatch.setattr(trials, "_prepared", None)
    with standin(timer=timer) as gpu:
        monkeypatch.setattr(op, "inputs", lambda *_: args)
        trials.prepare(OpSource.of(op, ()), op.key(*args), torch.device("cpu"), seed=0)
        monkeypatch.setattr(type(op), "apply", charging(type(op).apply, 10))
        monkeypatch.setattr(op, "meta", charging(op.meta, 20))
        samples = trials.race({"config": config})
    assert [launch.arguments["num_warps"] for launch in gpu.launches] == [2] * trials.FINAL_ROUNDS
    assert verdict_of(samples, {"config": config}, config).winner == winner


@pytest.mark.ecosystem
def test_measured_studies_and_their_benchmark_reach_the_dashboard(tmp_path, tuning_dir, monkeypatch):
    (tmp_path / "script.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRETEND_GPU", str(tmp_path))
    monkeypatch.setitem(registry, add_one.name, add_one)
    monkeypatch.setattr(add_one, "examples", [{"n": 32}])
    monkeypatch.setattr(compilers, "usable_cores", lambda: 1)
    machine = replace(Results.for_this_machine(), device=MODEL, is_gpu=True)
    monkeypatch.setattr(Results, "for_this_machine", lambda **_: replace(machine, studies=[]))

    def tkernels(command):
        result = CliRunner().invoke(build_app(), command, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    with pretend_gpu() as gpu:
        monkeypatch.setattr(runner, "this_gpu", lambda: gpu)
        monkeypatch.setattr(runner, "copy_bandwidth", lambda: 1000.0)
        monkeypatch.setattr(runner, "add_bound", lambda *_: None)
        monkeypatch.setattr(bench.BenchSettings, "device", torch.device("cpu"))
        tkernels("tune --op add_one --budget 8 --out runs/studies.json")
        tkernels("bench --op add_one --out runs/bench.json")
    tkernels("report runs")
    tuning = re.search(r'(?s)data-section="tuning".*?</section>', unpacked_html(tmp_path / "dashboard.html"))[0]
    assert f"8 trials, timed on {MODEL}" in tuning
    assert tuning.count(">1.40\N{MULTIPLICATION SIGN}<") == 2  # In the benchmark and in the study, 14 us over 10.
    assert "10.0 µs, chosen" in tuning


def test_noise_is_no_difference():
    noise = random.Random(0)

    def times(median, deviation):
        return Time.of([noise.gauss(median, deviation) for _ in range(40)])

    assert is_faster(times(95, 1), times(100, 1))
    assert not is_faster(times(100, 1), times(95, 1))
    assert not is_faster(times(99, 0.01), times(100, 0.01))
    assert sum(is_faster(times(100, 20), times(100, 20)) for _ in range(200)) < 12


def test_a_tie_goes_to_the_default_and_to_triton():
    samples = {name: Samples([us] * 9, [us] * 9) for name, us in [("best", 99), ("default", 100), (trials.TORCH, 99)]}
    verdict = verdict_of(samples, {"best": BEST, "default": DEFAULT}, DEFAULT)
    assert (verdict.best_config, verdict.winner) == (DEFAULT, "triton")


@pytest.mark.gpu
def test_tunes_on_a_real_gpu(tuning_dir):
    key = ops.index_select.examples[0]
    (study,) = tk.autotune.tune([(ops.index_select, key)], budget=4)
    assert (study.failure, study.kind, study.device) == (None, "measured", torch.cuda.get_device_name())
    assert [trial.failure for trial in study.trials] == [None] * 4
    assert 0 < study.best_cost <= study.default_cost
    input, dim, index, _ = ops.index_select.inputs(key, torch.device("cuda"), 0)
    decision = tk.explain(tk.index_select, input, dim, index)
    assert (decision.source, decision.route) == ("measured", study.winner)
