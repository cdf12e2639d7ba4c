"""The demo as a user gets it: installed, and run far from the checkout, beside modules named like its folders."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tkernels.perf.reading import read_results

pytestmark = pytest.mark.ecosystem

CHECKOUT = Path(__file__).parents[3]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TKERNELS_COMMIT")}


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if name and (CHECKOUT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *command, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_demo_runs_beside_a_users_own_modules(repository, tmp_path, source):
    site, home = tmp_path / "site", tmp_path / "home"
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=repository)
        (requirement,) = tmp_path.glob("*.whl")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement, cwd=tmp_path)
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == ["bin", "tkernels"]

    home.mkdir()
    for name in ("shapes", "perf", "autotune"):
        (home / f"{name}.py").write_text(f"raise SystemExit('the user\\'s {name}.py was imported')\n")
    # `python -m` puts the folder first on the path; the script does not.
    command = [sys.executable, "-m", "tkernels"] if source == "wheel" else [site / "bin" / "tkernels"]
    output = run(*command, "demo", "--out", "demo", cwd=home, PYTHONPATH=str(site))

    results = read_results(home / "demo" / "results.json")
    assert results.commit is None, "the checkout ran, not the installed copy"
    assert "Triton calls equal torch bit for bit" in output
    assert len(results.rows) == 5
    assert results.studies
    assert "Les Miserables" in (home / "demo" / "dashboard.html").read_text(encoding="utf-8")
