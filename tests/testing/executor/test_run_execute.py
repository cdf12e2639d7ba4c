"""`tkernels run --execute -- COMMAND`."""

import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tkernels.cli import build_app


def run(*args):
    return CliRunner().invoke(build_app(), ["run", *map(str, args)])


@pytest.mark.ecosystem
def test_a_suite_for_a_gpu_runs_unchanged_and_its_fault_is_found(capfd):
    suite = Path(__file__).with_name("suite_for_a_gpu.py")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=line", suite]
    result = run("--execute", "--target", "sm_80", "--", *command)
    printed = capfd.readouterr()
    assert "1 failed, 3 passed" in printed.out
    assert "double_kernel, suite_for_a_gpu.py:22, program (1, 0, 0), seed 0: load out of bounds" in printed.out
    assert (result.exit_code, printed.err) == (1, "")
    assert "executed for sm_80: launches: 8; kernels: 1" in result.output


@pytest.mark.parametrize(
    ("args", "message"), [(["--execute", "--target", "sm_100"], "not for sm_100"), (["--target", "sm_80"], "--execute")]
)
def test_bad_options_are_refused_before_the_command_runs(args, message, tmp_path):
    assert message in str(run(*args, "--", "touch", tmp_path / "ran").exception)
    assert not (tmp_path / "ran").exists()
