import sys

import pytest
from helpers.made_up_results import full_run, row, run, timing
from typer.testing import CliRunner

from tkernels.cli import build_app, main
from tkernels.perf.history.comparison import compare_runs
from tkernels.perf.measuring import program
from tkernels.perf.results import Row


def verdicts(old_rows, new_rows):
    return {
        (
            change.row.name,
            *((change.time_change.variant, change.time_change.clock) if change.time_change else ()),
        ): change.verdict
        for change in compare_runs(run(old_rows), run(new_rows))
    }


@pytest.fixture
def command(tmp_path):
    def compare(old, new, *options):
        old.save(tmp_path / "old.json")
        new.save(tmp_path / "new.json")
        files = [str(tmp_path / "old.json"), str(tmp_path / "new.json")]
        return CliRunner().invoke(build_app(), ["compare", *files, *options])

    return compare


@pytest.mark.parametrize(
    ("old_us", "new_us", "spread", "verdict"),
    [
        (100, 120, 1, "slower"),
        (100, 120, 11, "same"),
        (100, 80, 1, "faster"),
        (100, 80, 11, "same"),
        (100, 102, 0, "same"),
        (100, 104, 0, "slower"),
        (2, 2.9, 0, "same"),
    ],
)
def test_a_change_must_exceed_the_noise(old_us, new_us, spread, verdict):
    found = verdicts([row("a", old_us, 50, spread=spread)], [row("a", new_us, 50, spread=spread)])
    assert found["a", "auto", "device"] == verdict


def test_a_slower_kernel_shows_though_auto_routes_round_it_and_slower_rivals_do_not():
    old, new = (row("a", 50, us, others={"default": us, "paddle": us}) for us in (100, 200))
    assert [key for key, verdict in verdicts([old], [new]).items() if verdict != "same"] == [
        ("a", "default", "device"),
        ("a", "default", "wall"),
    ]


def test_a_slower_host_shows_in_wall_time():
    old, new = (Row(name="a", op="cat", timings={"auto": timing(10, wall=wall)}) for wall in (20, 30))
    assert verdicts([old], [new]) == {("a", "auto", "device"): "same", ("a", "auto", "wall"): "slower"}


def test_rows_whose_times_cannot_be_compared_say_why():
    def failed(name):
        return Row(name=name, op="cat", failure="it hung")

    old = [row("gone", 9, 9), row("shrunk", 9, 9), row("reshaped", 9, 9), row("broke", 9, 9), *map(failed, "xy")]
    new = [row("new", 9, 9), row("shrunk", 90, 9, scale=0.5), row("reshaped", 90, 9, shapes="[2]"), failed("broke")]
    changes = compare_runs(run(old), run([*new, row("x", 9, 9), failed("y")]))
    assert {change.row.name: change.verdict for change in changes} == {
        "new": "added",
        "shrunk": "other shapes",
        "reshaped": "other shapes",
        "broke": "fails",
        "x": "fixed",
        "y": "still fails",
        "gone": "removed",
    }
    assert [change.row.name for change in changes if change.is_regression] == ["broke"]


def test_a_run_equals_itself(command):
    result = command(full_run(), full_run())
    assert (result.exit_code, "No regression" in result.output) == (0, True)


def test_a_regression_exits_1_and_shows_whether_torch_moved_too(command):
    result = command(run([row("a", 100, 200)]), run([row("a", 150, 220)], versions={"torch": "2.12.0"}))
    assert result.exit_code == 1
    assert "a auto, device 100 us 150 us +50.0% 3.0% +10.0% SLOWER" in " ".join(result.output.split())
    assert "Torch slowed too in 1 regression;" in result.output
    assert "torch went from 2.11.0 to 2.12.0" in result.output


@pytest.mark.parametrize(
    ("ours", "torch", "by_default", "relative"),
    [(200, 400, 1, 0), (300, 400, 1, 1), (100, 100, 0, 1), (50, 100, 0, 0), (150, 400, 1, 0)],
)
def test_relative_judges_the_ratio_to_torch_and_the_default_the_time(command, ours, torch, by_default, relative):
    runs = run([row("a", 100, 200)]), run([row("a", ours, torch)])
    assert (command(*runs).exit_code, command(*runs, "--relative").exit_code) == (by_default, relative)


def test_relative_shows_the_change_against_torch_and_counts_its_noise(command):
    old, new = run([row("a", 100, 200)]), run([row("a", 300, 400)])
    assert "100 us 300 us +50.0% 4.2% +100.0% SLOWER" in " ".join(command(old, new, "--relative").output.split())
    new.rows[0].timings["torch"] = timing(400, spread=240)
    assert command(old, new, "--relative").exit_code == 0


def test_relative_judges_a_host_row_by_the_bare_launch_and_a_row_with_no_rival_by_its_time_and_still_reports_failures():
    def rows(us):
        host = Row(name="host", op="cat", group="host", timings={"auto": timing(us), "bare": timing(us / 2)})
        return [host, Row(name="alone", op="cat", timings={"auto": timing(us)})]

    old, new = run([*rows(20), row("a", 9, 9)]), run([*rows(40), Row(name="a", op="cat", failure="it hung")])
    assert [change.verdict for change in compare_runs(old, new, relative=True)] == ["same", "slower", "slower", "fails"]


@pytest.mark.parametrize(("planted", "status"), [(1, 0), (1.5, 1)])
def test_a_slower_machine_is_one_line_and_hides_no_slowdown(command, planted, status):
    old = run([row(str(at), 100, 200) for at in range(20)])
    new = run([row(str(at), 130 * (planted if at == 7 else 1), 260) for at in range(20)])
    result = command(old, new)
    assert (result.exit_code, result.output.count("SLOWER")) == (status, 2 * status)  # On both clocks.
    assert result.output.count("The machine was 30% slower") == 1


def program_run(*rows):
    return run([program.total_of(rows), *rows], "CPU", kind="program")


@pytest.mark.parametrize("options", [(), ("--relative",)])
def test_a_users_slower_reference_is_not_put_down_to_the_machine(command, options):
    def own(us):
        return program_run(*(row(str(at), us, us, calls=1, is_users_op=True, route="torch") for at in range(6)))

    assert command(own(100), own(350), *options).exit_code == 1


@pytest.mark.parametrize(
    ("change", "status"),
    [({}, 0), ({"name": "the next key"}, 0), ({"calls": 3}, 1), ({"bytes_moved": 2 * 10**8}, 1)],
    ids=str,
)
def test_a_programs_call_that_slowed_with_torch_counts_only_if_there_is_more_of_it(command, change, status):
    old = program_run(row("a", 400, 500, calls=1), row("b", 100, 100, calls=1))
    new = program_run(row(auto=800, torch=1000, **{"name": "a", "calls": 1} | change), row("b", 100, 100, calls=1))
    assert command(old, new).exit_code == status


def test_the_scatter_of_the_other_rows_counts_as_noise_up_to_a_quarter(command):
    def scattered(last):
        return run([row(str(at), us, 200) for at, us in enumerate([*[94, 106] * 5, last])], "CPU")

    steady = run([row(str(at), 100, 200) for at in range(11)], "CPU")
    assert (command(steady, scattered(115)).exit_code, command(steady, scattered(130)).exit_code) == (0, 1)


def test_names_steer_neither_rich_nor_the_terminal(command):
    names = run([row("[bold]a[/red]", 9, 9), row("\x1b[2Jb", 9, 9)])
    output = command(names, names).output
    assert ("[bold]a[/red]" in output, "\x1b" in output) == (True, False)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (run([row("a", 9, 9)], device="Other GPU", is_gpu=True), "different devices"),
        (run([row("a", 9, 9)], threads=8), "different numbers of threads, 1 and 8"),
        (run(), "no timed row"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(command, other, cause):
    refusal = str(command(run([row("a", 9, 9)], threads=1), other).exception)
    assert all(part in refusal for part in ("old.json", "new.json", cause))


def test_a_broken_file_gets_one_line_and_not_the_status_of_a_regression(tmp_path, monkeypatch, capsys):
    full_run().save(tmp_path / "old.json")
    (tmp_path / "new.json").write_bytes((tmp_path / "old.json").read_bytes()[:500])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tkernels", "compare", "old.json", "new.json"])
    with pytest.raises(SystemExit, match="2"):
        main()
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert printed.err.startswith("tkernels: new.json: not valid JSON")
