"""`tkernels bench --shapes`."""

import itertools

import pytest
import torch
from typer.testing import CliRunner

import tkernels as tk
from tkernels.autotune.recording.shapes_file import Recording, Usage, read_recording, write_recording
from tkernels.bridge.registry import built_in_ops
from tkernels.cli import build_app
from tkernels.core import keys
from tkernels.core.measuring.timers import Samples
from tkernels.perf.measuring import program, runner
from tkernels.perf.measuring.bench import BenchSettings
from tkernels.perf.reading import read_results


def tkernels(*args):
    return CliRunner().invoke(build_app(), list(map(str, args)))


@pytest.fixture
def made_up_times(monkeypatch):
    """Our calls take 10, 30, 10, 30... us in turn, and torch's take 40."""
    ours = itertools.cycle([10.0, 30.0])

    def timer(calls, rounds):
        times = {name: [next(ours) if name == "auto" else 40.0] for name in calls}
        return {name: Samples(us, us) for name, us in times.items()}

    monkeypatch.setattr(runner, "_timer", lambda: timer)


def record(path, gathers):
    x, index = torch.ones(64, 32), torch.arange(64)
    with tk.autotune.record(path):
        for _ in range(2):
            torch.cat([x] * 50, 1)
        for _ in range(gathers):
            torch.index_select(x, 0, index)
    return path


def test_the_headline_is_the_time_of_all_calls_and_the_costliest_comes_first(tmp_path, made_up_times):
    result = tkernels("bench", "--shapes", record(tmp_path / "model.json", 5), "--out", tmp_path / "run.json")
    assert "The program's 7 calls of 2 kinds take 170 us in all, against 280 us with torch: 1.65x." in result.output
    run = read_results(tmp_path / "run.json")
    assert (run.kind, run.program) == ("program", "model")
    assert [(row.op, row.calls) for row in run.rows] == [("all", 7), ("index_select", 5), ("cat", 2)]


def test_a_program_that_makes_more_calls_is_slower(tmp_path, made_up_times):
    for name, gathers in (("base", 5), ("head", 9)):
        tkernels(
            "bench", "--shapes", record(tmp_path / f"{name}.json", gathers), "--out", tmp_path / f"{name}-run.json"
        )
    result = tkernels("compare", tmp_path / "base-run.json", tmp_path / "head-run.json")
    assert result.exit_code == 1
    assert "5 calls, and now 9" in result.output


@pytest.mark.parametrize("option", ["--op=cat", "--only=cat"])
def test_a_part_of_the_program_has_no_total(tmp_path, made_up_times, option):
    result = tkernels("bench", "--shapes", record(tmp_path / "model.json", 5), option, "--out", tmp_path / "run.json")
    assert "Only a part of the program was timed" in result.output
    assert [row.op for row in read_results(tmp_path / "run.json").rows] == ["cat"]


@pytest.mark.parametrize(("change", "cause"), [({"key": {"rows": 8}}, "no field"), ({"bytes_moved": 2**60}, "GB")])
def test_a_call_that_cannot_be_made_fails_and_leaves_no_total(tmp_path, made_up_times, change, cause):
    path = record(tmp_path / "model.json", 5)
    first, second = read_recording(path).shapes
    write_recording(path, Recording(shapes=[Usage(**vars(first) | change), second]))
    assert tkernels("bench", "--shapes", path, "--out", tmp_path / "run.json").exit_code == 1
    timed, failed = read_results(tmp_path / "run.json").rows
    assert (timed.failure, cause in failed.failure) == (None, True)


@pytest.mark.parametrize("batch", [5900, 11_500, 11_600])
def test_a_call_is_timed_at_its_recorded_size_and_not_at_its_keys(tmp_path, made_up_times, batch):
    with tk.autotune.record(tmp_path / "model.json"):
        torch.ones(20_000, 32).index_select(0, torch.arange(batch))
    (usage,) = read_recording(tmp_path / "model.json").shapes
    (row,) = program.rows([usage], BenchSettings(quick=True))
    assert row.bytes_moved == pytest.approx(usage.bytes_moved, rel=0.03)


def test_the_recording_is_never_overwritten(tmp_path):
    path = record(tmp_path / "model.json", 1)
    assert "would overwrite" in str(tkernels("bench", "--shapes", path, "--out", path).exception)


@pytest.mark.parametrize("op", built_in_ops(), ids=lambda op: op.name)
def test_every_op_agrees_with_the_torch_that_it_is_timed_against(op, made_up_times):
    usages = [Usage(op=op.name, key=keys.shrink(key, 2**12), calls=1, bytes_moved=0) for key in op.examples]
    rows = list(program.rows(usages, BenchSettings(quick=True)))
    assert [row.failure for row in rows] == [None] * len(usages)
