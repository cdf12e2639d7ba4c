"""The CI job of the guide to checking, run in a small library. Its tests are spread over xdist's workers."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.ecosystem
ROOT = Path(__file__).parents[2]


def command_of_the_job():
    """The last step. Those before it only install."""
    import yaml  # `make test` collects this module without it.

    (workflow,) = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/guides/checking.md").read_text())
    (job,) = yaml.safe_load(workflow)["jobs"].values()
    return job["steps"][-1]["run"]


@pytest.mark.parametrize(
    ("function", "exit_code", "counted", "said"),
    [
        ("copy", 0, "1 of 3; skipped: 0", "launches: 2; kernels: 1"),
        ("swallowed_race", 1, "1 of 3; skipped: 0", "FAILED: racing_kernel"),
        ("unexecutable", 3, "1 of 2; skipped: 1", "left out: copy_kernel"),
    ],
    ids=["right", "race", "left_out"],
)
def test_the_job_exits_by_what_its_workers_found(function, exit_code, counted, said, tmp_path):
    tests = tmp_path / "tests"
    tests.mkdir()
    shutil.copy(ROOT / "tests/testing/executor/program_for_a_gpu.py", tests / "library.py")
    (tests / "test_library.py").write_text(
        f"from library import {function}, test_idle, test_launching\ndef test_last(): {function}()\n"
    )

    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    command = ["bash", "-e", "-c", command_of_the_job()]
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert finished.returncode == exit_code, finished.stdout + finished.stderr
    assert "2 workers" in finished.stdout
    assert f"tests that launched no kernel: {counted}" in finished.stderr
    assert "no kernel: tests/test_library.py::test_idle" in finished.stderr
    assert said in finished.stderr
