"""Slowdowns over many runs, as `tkernels compare FOLDER` reports them."""

import random
from dataclasses import replace

import pytest
from helpers.made_up_results import demo_run, row, run, runs_with, timing
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf.history.runs import number_runs
from tkernels.perf.history.trends import slowdowns_in, trends_of
from tkernels.perf.results import Row

DRIFT = [100 * 1.025**step for step in range(10)]


def found_in(results):
    runs = number_runs(results)
    return [
        (
            each.before.run.number,
            each.after.run.number,
            "drift" if each.is_drift else "step",
            round(each.change.growth, 2),
        )
        for each in slowdowns_in(trends_of(runs, runs[-1]))
    ]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([100, 100, 161, 161, 161], (2, 3, "step", 0.61)),
        ([100, *[161] * 20], (1, 2, "step", 0.61)),
        ([100, 161, 161, 130], (1, 2, "step", 0.3)),
        ([100, 161, 400, 161], (1, 2, "step", 0.61)),
        ([100, 102, 104, 106, 200], (4, 5, "step", 1.0)),
        ([100, 60, 60, 100, 100], (3, 4, "step", 0.67)),
        ([200, 100, 161, 161], (2, 3, "step", 0.61)),
        ([100, 100, 60, 100], (3, 4, "step", 0.67)),
        ([100, 161, (161, 90)], (1, 2, "step", 0.61)),
        ([100, (161, 90), (161, 90), 161], (1, 4, "step", 0.61)),
        ([(100, 80), 100, 100, 161], (3, 4, "step", 0.61)),
        (DRIFT, (1, 10, "drift", 0.25)),
        ([100 * 1.05**step for step in range(10)], (1, 10, "drift", 0.55)),
        ([100, 161, 161, 101], None),
        ([100, 161, (99, 90)], None),
        ([100, 100, 60, 100, 100], None),
        ([160, 100, 100], None),
        ([100, (161, 90)], None),
        (DRIFT[::-1], None),
    ],
    ids=str,
)
def test_a_slowdown_lasts_until_the_time_is_back_at_its_level(times, expected):
    assert found_in(runs_with(times)) == ([expected] if expected else [])


def test_a_drift_shows_in_wall_time_too():
    assert found_in(runs_with(DRIFT, device="CPU")) == [(1, 10, "drift", 0.25)]


def test_jitter_does_not_add_up_to_a_slowdown():
    draw = random.Random(0)
    alarms = [found_in(runs_with([draw.gauss(100, 2.5) for _ in range(28)], device="CPU")) for _ in range(50)]
    assert not any(alarms)


def test_device_times_are_not_set_against_those_of_a_call_that_waits():
    runs = runs_with([10, 50, 50])
    runs[0].rows[1].timings["auto"] = timing(10, wall=50)
    for each in runs[1:]:
        each.rows[1].timings["auto"] = replace(timing(50), head_started_us=10)
    assert found_in(runs) == []


@pytest.fixture
def compare(tmp_path):
    def on_folder(runs, *options):
        for at, each in enumerate(runs):
            each.save(tmp_path / f"{99 - at}.json")  # Dates give the order, not names.
        return CliRunner().invoke(build_app(), ["compare", str(tmp_path), *options])

    return on_folder


@pytest.mark.parametrize(
    ("times", "status", "printed"),
    [
        (
            [100, 100, 161, 161, 161],
            1,
            "b gather auto, device 100 us 161 us +61.0% 3.0% +0.0% run 2 (c0ffee2) to",
        ),
        (DRIFT, 1, "run 1 (c0ffee1) to run 10 (c0ffee10) DRIFTED 1 regression (2 rows over 10 runs)."),
        ([100, 161, 100], 0, "No regression (2 rows over 3 runs)."),
    ],
    ids=["step", "drift", "recovered"],
)
def test_a_folder_fails_while_a_slowdown_lasts(compare, tmp_path, times, status, printed):
    (tmp_path / "gpu.table.json").write_text("{}")
    result = compare([*runs_with(times), demo_run(20), run(device="CPU", rows=[row("a", 1, 1)])])
    assert (result.exit_code, printed in " ".join(result.output.split())) == (status, True), result.output
    assert result.output.count("Not judged") == 2


def test_a_folder_judges_the_kernels_and_the_quick_runs_after_a_benchmark(compare):
    quick = [
        run([row("a", 9, 9, others={"default": us})], day=day, notes=["A quick run"])
        for day, us in ((3, 10), (4, 20), (5, 20))
    ]
    result = compare([*runs_with([100, 100]), *quick])
    assert (result.exit_code, "default, device" in result.output) == (1, True)


@pytest.mark.parametrize(("torch", "status"), [(800, 0), (400, 1)])
def test_a_folder_is_judged_against_torch_on_request(compare, torch, status):
    runs = [run([row("a", *times)], day=day) for day, times in enumerate([(100, 400), *[(200, torch)] * 2], 1)]
    assert (compare(runs).exit_code, compare(runs, "--relative").exit_code) == (1, status)


@pytest.mark.parametrize(("failing", "status"), [((2, 3), 1), ((2,), 0), ((1, 2, 3), 0)])
def test_a_failure_lasts_until_it_is_mended(compare, failing, status):
    runs = runs_with([100] * 3)
    for day in failing:
        runs[day - 1].rows[1] = Row(name="b", op="gather", failure="it hung")
    result = compare(runs)
    assert (result.exit_code, "b FAILS in run 3" in result.output) == (status, bool(status))


def test_a_folder_with_nothing_to_compare_does_not_pass(compare, tmp_path):
    assert "holds no results file" in str(compare([]).exception)
    assert "no two runs of one device" in str(compare([*runs_with([100]), demo_run(2)]).exception)
    for arguments in ([tmp_path / "99.json"], [tmp_path, tmp_path / "99.json"]):
        assert "two results files, or one folder" in str(
            CliRunner().invoke(build_app(), ["compare", *map(str, arguments)]).exception
        )
