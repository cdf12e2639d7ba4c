"""`tkernels tune -- COMMAND` and `tkernels run -- COMMAND`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf.reading import read_results

pytestmark = pytest.mark.usefixtures("tuning_dir")

PROGRAMS = Path(__file__).with_name("programs")


def tkernels(*args):
    return CliRunner().invoke(build_app(), list(map(str, args)))


def test_a_command_keeps_its_exit_code():
    for name in ("run", "tune"):
        result = tkernels(name, "--", "sh", "-c", "exit 7")
        assert (result.exit_code, "no kernel" in result.output) == (7, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "--on-miss", "near"], "on_miss must be one of nearest, tune, error"),
        (["run", "--on-compile", "never"], "must be one of allow, warn, error"),
        (["run", "--on-miss", "tune", "--on-compile", "error"], "tuning has to compile"),
        (["tune", "--budget", "0"], "budget must be"),
        (["tune", "--minutes", "0"], "minutes must be"),
        (["tune", "--shapes", "shapes.json"], "go with no command"),
        (["tune", "--storage", __file__], "not an Optuna journal"),
    ],
)
def test_bad_options_are_refused_before_the_command_runs(args, message, tmp_path):
    assert message in str(tkernels(*args, "--", "touch", tmp_path / "ran").exception)
    assert not (tmp_path / "ran").exists()


@pytest.mark.ecosystem
def test_ranks_share_a_budget_and_the_report_shows_their_study(tmp_path):
    ranks = '"$0" "$1" & "$0" "$1" && wait $!'
    command = [sys.executable, "-m", "tkernels", "tune", "--budget", "4", "--out", "studies.json", "--"]
    done = subprocess.run(
        [*command, "sh", "-c", ranks, sys.executable, PROGRAMS / "rank.py"],
        cwd=tmp_path,
        env=os.environ | {"TKERNELS_TUNING_DIR": "tuning", "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    timed, chosen = (re.findall(rf"{verb} (\d+)", done.stdout) for verb in ("timed", "chose"))
    assert (len(set(timed)), chosen) == (4, [max(timed, key=int)] * 2)
    assert "rank.increment\n  keys tuned: 1; configs timed: 4 of 6" in done.stderr
    assert "calls served: 6 by an entry" in done.stderr
    assert (tmp_path / "tuning/interpreter.table.json").exists()
    (study,) = read_results(tmp_path / "studies.json").studies
    assert tkernels("report", tmp_path / "studies.json", "--out", tmp_path / "page.html").exit_code == 0
    assert f"BLOCK={study.best_config['BLOCK']}" in (tmp_path / "page.html").read_text()


@pytest.mark.ecosystem
def test_liger_and_flash_linear_attention_are_tuned_in_one_process_and_served_in_another(capfd):
    def lines_of(*args):
        result = tkernels(*args)
        assert result.exit_code == 0, capfd.readouterr().err
        return capfd.readouterr().out.splitlines(), result.output

    program = [sys.executable, PROGRAMS / "libraries.py"]
    printed, summary = lines_of("tune", "--budget", "3", "--", *program, "64")
    kernels = ["_dyt_fwd_kernel", "l2norm_fwd_kernel", "l2norm_bwd_kernel", "_dyt_bwd_kernel"]
    times = [line.split(" ", 3)[1:] for line in dict.fromkeys(printed) if line.startswith("timed")]
    assert [name for name, _, _ in times] == [name for name in kernels for _ in range(3)]
    fastest = {name: f"ran {name} {config}" for name, ms, config in sorted(times, key=lambda each: -float(each[1]))}
    assert printed[-4:] == [fastest[name] for name in kernels]
    assert summary.count("keys tuned: 1; configs timed: 3 of") == 4
    assert "rejected" not in summary

    served, summary = lines_of("run", "--", *program, "64", "256")
    assert (served[:4], served[-1]) == (printed[-4:], "Optuna is not loaded")
    assert summary.count("calls served: 1 by an entry") == 4
    assert "autotuner runs" not in summary


@pytest.mark.ecosystem
def test_tune_names_both_groups_and_exits_1_where_there_is_no_verdict(tmp_path, monkeypatch, tuning_dir):
    """The grid is one program, so only a block that holds all 100 elements is right."""
    program = (PROGRAMS / "rank.py").read_text().replace('(triton.cdiv(100, meta["BLOCK"]),)', "(1,)")
    program = program.replace("range(4, 10)", "(6, 7)").replace("assert x.tolist() == [*range(3, 103)]", "")
    (tmp_path / "tie.py").write_text(program)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = tkernels("tune", "--", sys.executable, tmp_path / "tie.py")
    assert (result.exit_code, list(tuning_dir.glob("*.table.json"))) == (1, [])
    assert re.search(r"\[BLOCK=128 .*\] and \[BLOCK=64 .*\] differ in x", result.output)
