"""The CI job of the guide to measuring, run in a team's repository. Every call's time is made up."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.ecosystem
GUIDE = Path(__file__).parents[2] / "docs/guides/measuring.md"

COMMAND = f"""#!{sys.executable}
from tkernels.cli import main
from tkernels.core.measuring.timers import Samples
from tkernels.perf.measuring import runner

runner._timer = lambda: lambda calls, rounds: dict.fromkeys(calls, Samples([100.0], [100.0]))
main()
"""
PROGRAM = """import torch
for _ in range({lookups}):
    torch.ones(64, 8).index_select(0, torch.arange(32))
"""


@pytest.mark.parametrize(("lookups", "exit_code", "said"), [(4, 0, "No regression"), (8, 1, "4 calls, and now 8")])
def test_the_job_fails_on_the_teams_own_slowdown(lookups, exit_code, said, tmp_path):
    import yaml  # `make test` collects this module without it.

    def git(*arguments):
        identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True).strip()

    repository = tmp_path / "repository"
    repository.mkdir()
    git("init", "-q")
    for count in (4, lookups):
        (repository / "train.py").write_text(PROGRAM.format(lookups=count))
        git("add", ".")
        git("commit", "-q", "--allow-empty", "-m", "Train")
    head = git("rev-parse", "--short=12", "HEAD")
    (tmp_path / "tkernels").write_text(COMMAND)
    (tmp_path / "tkernels").chmod(0o755)

    (workflow,) = re.findall(r"(?s)```yaml\n(.*?)```", GUIDE.read_text())
    (job,) = yaml.safe_load(workflow)["jobs"].values()
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "BASE": git("rev-parse", "HEAD~"), "RUNNER_TEMP": str(tmp_path)}
    command = ["bash", "-e", "-c", job["steps"][-1]["run"]]
    finished = subprocess.run(command, cwd=repository, env=environment, capture_output=True, text=True)
    assert (finished.returncode, said in finished.stdout) == (exit_code, True), finished.stdout + finished.stderr
    assert f'"commit": "{head}"' in (tmp_path / "head.json").read_text()
