"""CONTRIBUTING.md's steps, followed to the letter in a copy of the repository."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ecosystem
ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
STEPS = re.findall(r"(Append to|among the imports of|Create)\s`([^`]+)`:\n\n```py\n(.*?)```", GUIDE, re.DOTALL)


def follow_the_steps(copy):
    for name in ("autotune", "docs", "examples", "perf", "shapes", "tests", "tkernels"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", copy)
    for verb, name, code in STEPS:
        text = "" if verb == "Create" else (copy / name).read_text()
        at = [*re.finditer(r"(?m)^from tkernels.*\n", text)][-1].end() if "imports" in verb else len(text)
        (copy / name).write_text(text[:at] + "\n\n" * (verb == "Append to") + code + text[at:])


def test_the_new_op_imports_checks_benchmarks_and_passes_the_tests(tmp_path):
    def python(*args):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        finished = subprocess.run(
            [sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return " ".join(finished.stdout.split())

    assert len(STEPS) == GUIDE.count("```py\n") == 5
    follow_the_steps(tmp_path)
    call = "import torch, tkernels as tk; print(tk.repeat_rows(torch.ones(1, 1), 2).tolist(), tk.__file__)"
    for preamble in ("", "import sys; sys.modules['triton'] = None; "):
        assert python("-c", preamble + call) == f"[[1.0], [1.0]] {tmp_path / 'tkernels' / '__init__.py'}"

    complex_call = "with tk.testing.standin(): print(tk.repeat_rows(torch.tensor([[1j]]), 2).tolist())"
    assert python("-c", f"import torch, tkernels as tk\n{complex_call}") == "[[1j], [1j]]"

    checked, timed = (
        python("-m", "tkernels", *line.split()) for line in re.findall(r"(?m)^tkernels (.* repeat_rows.*)", GUIDE)
    )
    assert re.search(r"repeat_rows .* ok", checked)
    assert "ok in part" not in checked
    assert re.search(r"repeat_rows, 64 KiB result [\d.]+x", timed)

    names_ops = re.compile(r"built_in_ops|registry.values")
    listing = [path for path in tmp_path.glob("tests/**/test_*.py") if names_ops.search(path.read_text())]
    listing = [str(path) for path in listing if path.name != Path(__file__).name]
    # The tests with a case for each op, and those that go through all ops in one.
    chosen = "repeat_rows or every_op or without_triton or every_exported"
    assert " passed" in python("-m", "pytest", "-q", "-k", chosen, *listing, "tests/ops/gathers/test_repeat_rows.py")
