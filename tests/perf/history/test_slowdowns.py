"""Slowdowns over many runs, as `tkernels compare FOLDER` reports them."""

import random
import subprocess
from dataclasses import replace

import pytest
from helpers.made_up_results import GPU, demo_run, row, run, runs_with, timing
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf.history.commits import CommitOrder
from tkernels.perf.history.runs import number_runs
from tkernels.perf.history.trends import SeriesHistory
from tkernels.perf.results import Row
from tkernels.perf.workloads.catalogue import WORKLOADS

DRIFT = [100 * 1.025**step for step in range(10)]


def found_in(results, relative=False):
    runs = number_runs(results, CommitOrder([]))
    return [
        (
            each.before.run.number,
            each.after.run.number,
            "drift" if each.is_drift else "step",
            round(each.change.growth, 2),
        )
        for each in SeriesHistory(runs, runs[-1], relative=relative).slowdowns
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
        ([230, 120, 230, 230], (2, 3, "step", 0.92)),
        ([100, 100, 60, 100, 100, 100], (3, 4, "step", 0.67)),
        ([100, 95, 95, 100], (3, 4, "step", 0.05)),
        ([100, 150, 150, 240], (1, 4, "step", 1.4)),
        ([100, 161, (161, 90)], (1, 2, "step", 0.61)),
        ([100, (161, 90), (161, 90), 161], (1, 4, "step", 0.61)),
        ([(100, 80), 100, 100, 161], (3, 4, "step", 0.61)),
        (DRIFT, (1, 10, "drift", 0.25)),
        ([100 * 1.05**step for step in range(10)], (1, 10, "drift", 0.55)),
        ([100, 161, 161, 101], None),
        ([100, 161, (99, 90)], None),
        ([100, 100, 95, 100, 100], None),
        ([100, 100, 100, 75, 100], None),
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


def noisy_history(seed, *, planted):
    """Runs whose times scatter by up to 4%, whatever their spreads say. `planted` slows one row from some run on."""
    draw = random.Random(seed)
    device, scatter = draw.choice([("CPU", 0.025), ("CPU", 0.04), (GPU, 0.005), (GPU, 0.015)])
    count = draw.randint(6, 20)
    start, factor = draw.randrange(1, count), draw.uniform(1.6, 3)
    runs = []
    for day in range(count):
        rows = []
        for at in range(8):
            ours, torch = (1000 * draw.lognormvariate(0, scatter) for _ in range(2))
            ours *= factor if planted and at == 3 and day >= start else 1
            rows.append(row(str(at), ours, torch, spread=1000 * scatter * draw.uniform(0.3, 2)))
        runs.append(run(rows, device, day=day + 1))
    return runs


@pytest.mark.parametrize("relative", [False, True])
def test_at_most_one_history_of_pure_noise_in_a_hundred_fails(relative):
    assert sum(bool(found_in(noisy_history(seed, planted=False), relative)) for seed in range(400)) <= 4


@pytest.mark.parametrize("relative", [False, True])
def test_no_lasting_slowdown_is_missed(relative):
    assert all(found_in(noisy_history(seed, planted=True), relative) for seed in range(200))


def test_five_measured_runs_of_unchanged_code_pass_against_torch():
    ours = [(46.249, 0.961), (45.888, 3.524), (46.369, 1.323), (47.1, 1.493), (48.963, 4.426)]
    torch = [(25.087, 0.912), (23.034, 0.111), (22.323, 0.17), (23.165, 2.564), (23.865, 1.942)]
    rows = [
        Row(name="a", op="cat", timings={"auto": timing(*a), "torch": timing(*b)})
        for a, b in zip(ours, torch, strict=True)
    ]
    assert found_in([run([each], "CPU", day) for day, each in enumerate(rows, start=1)], relative=True) == []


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
        run([row("a", 9, 9, others={"default": us})], day=day, kind="quick run")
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


def printed_by(result):
    return " ".join(result.output.split())


def test_both_of_two_steps_are_named(compare):
    steps = "run 2 (c0ffee2) to run 3 (c0ffee3), and run 4 (c0ffee4) to run 5 (c0ffee5) SLOWER"
    assert steps in printed_by(compare(runs_with([100, 100, 150, 150, 240])))


@pytest.mark.parametrize("kind", ["benchmark", "quick run"])
def test_a_run_of_another_op_hides_no_slowdown(compare, kind):
    times = [("bucketize", 100), ("bucketize", 300), ("gather", 100), ("gather", 100)]
    runs = [run([row(op, us, 400, op)], day=day, kind=kind) for day, (op, us) in enumerate(times, start=1)]
    result = compare(runs)
    assert (result.exit_code, "bucketize bucketize auto" in printed_by(result)) == (1, True)


def test_nor_does_a_run_of_another_kind_or_at_another_size(compare):
    quick = runs_with([100, 300], kind="quick run")
    assert compare([*quick, run([row("b", 100, 400, "gather")], day=3)]).exit_code == 1
    assert compare([*quick, run([row("b", 9, 9, "gather", scale=0.5)], day=3, kind="quick run")]).exit_code == 1


def test_a_whole_benchmark_retires_a_workload_that_is_gone(compare):
    whole = [row(workload.name, 9, 9, workload.op) for workload in WORKLOADS]
    runs = [run([*whole, row("gone", us, 400, "gather")], day=day) for day, us in ((1, 100), (2, 300))]
    assert (compare(runs).exit_code, compare([*runs, run(whole, day=3)]).exit_code) == (1, 0)


def test_more_threads_are_another_series(compare):
    one_thread = runs_with([100, 300], device="CPU", threads=1)
    result = compare([*one_thread, run([row("b", 60, 80, "gather")], "CPU", day=3, threads=8)])
    assert result.exit_code == 1
    assert "CPU, benchmark, 8 threads Not judged" in printed_by(result)


@pytest.mark.parametrize("speeds", [[1, 1, 1.3], [1, 0.7, 1], [1.3, 1, 1]])
def test_the_machines_speed_is_no_slowdown_and_hides_none(compare, speeds):
    def runs(planted):
        return [
            run(
                [row(str(at), 100 * speed * (planted if (at, day) == (0, 3) else 1), 200 * speed) for at in range(9)],
                day=day,
            )
            for day, speed in enumerate(speeds, start=1)
        ]

    assert compare(runs(1)).exit_code == 0
    assert compare(runs(1)).output.count("The machine was") == (speeds[0] != speeds[-1])
    assert "1 regression" in compare(runs(1.3)).output


@pytest.fixture
def git(tmp_path):
    """Runs git in the folder of the runs, which it makes a repository."""

    def run_git(*arguments):
        identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
        return subprocess.check_output(["git", "-C", tmp_path, *identity, *arguments], text=True).strip()

    run_git("init", "-q")
    return run_git


@pytest.mark.parametrize(("on_main", "status"), [(200, 1), (50, 0)])
def test_a_run_of_another_branch_neither_hides_a_slowdown_nor_is_one(compare, git, on_main, status):
    def commit(message):
        git("commit", "-q", "--allow-empty", "-m", message)
        return git("rev-parse", "--short=12", "HEAD")

    base, main = commit("Base"), commit("Main")
    git("checkout", "-q", base)
    branch = commit("Branch")
    runs = [
        replace(each, commit=name)
        for each, name in zip(runs_with([100, on_main, 100]), (base, main, branch), strict=True)
    ]
    assert compare(runs).exit_code == 0
    git("checkout", "-q", main)
    result = compare(runs)
    assert (result.exit_code, "since it is on another branch" in result.output) == (status, True)


def test_timing_an_old_commit_again_clears_no_slowdown(compare):
    runs = runs_with([100, 100, 300, 100])
    runs[3].commit = runs[1].commit
    assert compare(runs).exit_code == 1


@pytest.mark.parametrize(
    ("order", "times", "status"), [((0, 2, 1), (100, 300, 100), 1), ((2, 0, 1), (100, 300, 300), 0)]
)
def test_git_gives_the_order_of_commits_that_were_timed_out_of_it(compare, git, order, times, status):
    commits = []
    for _ in order:
        git("commit", "-q", "--allow-empty", "-m", "A change")
        commits.append(git("rev-parse", "--short=12", "HEAD"))
    runs = [replace(each, commit=commits[at]) for each, at in zip(runs_with(times), order, strict=True)]
    assert compare(runs).exit_code == status
