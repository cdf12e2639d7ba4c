"""`tkernels run --execute -- COMMAND`."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.core.tables import table_files

PROGRAM = Path(__file__).with_name("program_for_a_gpu.py")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=line"]
slow = partial(pytest.param, marks=pytest.mark.ecosystem)


def run(*args):
    return CliRunner().invoke(build_app(), ["run", *map(str, args)])


@pytest.mark.ecosystem
def test_a_suite_for_a_gpu_runs_unchanged_and_its_fault_is_found(capfd):
    suite = Path(__file__).with_name("suite_for_a_gpu.py")
    result = run("--execute", "--target", "sm_80", "--", *PYTEST, suite)
    printed = capfd.readouterr()
    assert "1 failed, 3 passed" in printed.out
    assert "double_kernel, suite_for_a_gpu.py:22, program (1, 0, 0), seed 0: load out of bounds" in printed.out
    assert (result.exit_code, printed.err) == (1, "")
    assert "executed for sm_80: launches: 8; kernels: 1" in result.output


@pytest.mark.ecosystem
def test_a_suite_takes_the_paths_that_it_takes_on_a_gpu(capfd):
    result = run("--execute", "--", *PYTEST, Path(__file__).with_name("suite_of_cuda_features.py"))
    assert "18 passed" in capfd.readouterr().out
    assert result.exit_code == 0
    idle = {line.rpartition("::")[2] for line in result.output.splitlines() if "no kernel: " in line and "::" in line}
    assert idle == {"test_guards", "test_a_tensor_is_where_it_was_put", "test_the_default_device", "test_generators"}


@pytest.mark.parametrize(
    ("options", "calls", "exit_code", "said"),
    [
        ("", "swallowed_race", 1, "FAILED: racing_kernel"),
        slow("--allow-partial --allow-race copy_kernel", "swallowed_race", 1, "FAILED: racing_kernel"),
        slow("--allow-race racing_kernel", "swallowed_race", 0, "launches: 1"),
        slow("", "swallowed_race exit_7", 7, "FAILED: racing_kernel"),
        slow("", "wrong_config", 0, "copy_kernel: ran 1 of 4 configs"),
        slow("--configs all", "copy", 0, "copy_kernel: ran 3 of 4 configs"),
        slow("--configs all", "overrunning_config", 1, "load out of bounds"),
        slow("--configs all", "wrong_config", 1, "FAILED: copy_kernel: its configs give different results"),
        slow("", "copy unexecutable", 3, "left out: copy_kernel: the executor lacks clusters"),
        slow("", "copy swallowed_graph", 3, "left out: CUDA graphs"),
        slow("", "streams_that_wait", 0, "launches: 15"),
        slow("", "wrong_stream_waits", 3, "left out: the order of copy_kernel and copy_kernel"),
        slow("", "torch_reads_too_early", 3, "left out: the order of copy_kernel and torch's cumsum"),
        slow("", "torch_writes_too_late", 3, "left out: the order of torch's fill_ and copy_kernel"),
        slow("", "torch_writes_in_inference_mode", 3, "left out: the order of torch's add_ and copy_kernel"),
        slow("", "copy host_reads_too_early", 3, "left out: the order of torch's to and torch's sum"),
        slow("", "torch_waits", 0, "launches: 2"),
    ],
)
def test_the_exit_code_follows_from_what_happened(options, calls, exit_code, said):
    result = run("--execute", *options.split(), "--", sys.executable, PROGRAM, *calls.split())
    assert said in result.output
    assert result.exit_code == exit_code


@pytest.mark.parametrize(
    ("options", "command", "exit_code"), [([], "true", 3), (["--allow-partial"], "true", 0), ([], "false", 1)]
)
def test_a_run_without_a_kernel_is_not_whole(options, command, exit_code):
    result = run("--execute", *options, "--", command)
    assert "left out: every kernel" in result.output
    assert result.exit_code == exit_code


def test_under_pytest_idle_tests_are_counted_and_one_that_cannot_be_executed_is_skipped(capfd):
    result = run("--execute", "--", *PYTEST, PROGRAM)
    assert "2 passed, 1 skipped" in capfd.readouterr().out
    assert "tests that launched no kernel: 1 of 2; skipped: 1" in result.output
    assert "program_for_a_gpu.py::test_idle" in result.output
    assert result.exit_code == 3


@pytest.mark.ecosystem
def test_the_stored_config_of_a_gpu_is_the_one_that_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TKERNELS_TUNING_DIR", str(tmp_path))
    assert run("--execute", "--on-miss", "tune", "--", sys.executable, PROGRAM, "copy").exit_code == 0
    (tuned,) = table_files.table_paths(tmp_path)
    (entry,) = table_files.read_table(tuned)
    tuned.unlink()
    config = {**entry.config, "BLOCK": 256}
    stored = replace(entry, device="Some GPU", config=config)
    table_files.merge_into(table_files.table_path(tmp_path, "Some GPU"), [stored])

    command = ["--trust", "--", sys.executable, PROGRAM, "overrunning_config"]
    assert run("--execute", *command).exit_code == 0
    result = run("--execute", "--gpu", "Some GPU", *command)
    assert "load out of bounds" in result.output
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--execute", "--target", "sm_100"], "not for sm_100"),
        (["--execute", "--gpu", "No such GPU"], "no table is for the GPU"),
        (["--execute", "--configs", "some"], "one or all"),
        (["--target", "sm_80"], "--execute"),
        (["--allow-partial"], "--execute"),
    ],
)
def test_bad_options_are_refused_before_the_command_runs(args, message, tmp_path):
    assert message in str(run(*args, "--", "touch", tmp_path / "ran").exception)
    assert not (tmp_path / "ran").exists()
